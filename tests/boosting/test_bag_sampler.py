import numpy as np

from micl.boosting.bag_sampler import BagSampler, match_aspect_ratio

IMAGE_SIZE = (300, 200)


def test_bag_holds_eligible_proposals_and_is_filled_with_jittered_copies():
    eligible = [[0, 0, 40, 80], [100, 50, 149, 130], [250, 90, 300, 200]]
    proposals = np.array([[0, 0, 80, 80], [0, 0, 10, 20], [0, 0, 29, 80], *eligible], float)
    arguments = np.array([32, 64]), IMAGE_SIZE, np.random.default_rng(0)
    bag = BagSampler(windows=30).sample_bag(proposals, *arguments)
    assert sorted(bag[:3].tolist()) == eligible and len(np.unique(bag, axis=0)) == 30
    assert bag.min() >= 0 and (bag[:, 2:] <= IMAGE_SIZE).all()
    assert abs(bag - np.tile(bag[:3], (10, 1))).max() < 20
    assert BagSampler().sample_bag(proposals[:3], *arguments) is None


def test_rebuilt_bag_keeps_the_top_half_and_jitters_the_most_confident_window():
    boxes = np.array([[10 * n, 20, 10 * n + 50, 70] for n in range(20)], float)
    bag = BagSampler().resample_bag(boxes, np.arange(20), IMAGE_SIZE, np.random.default_rng(0))
    np.testing.assert_array_equal(bag[:10], boxes[:9:-1])
    assert 0 < abs(bag[10:] - boxes[-1]).max() < 8


def test_seed_box_gets_the_window_aspect_ratio_and_stays_inside_the_image():
    boxes = np.array([[100, 60, 180, 100], [0, 0, 300, 200]], float)
    np.testing.assert_allclose(
        match_aspect_ratio(boxes, (32, 64), IMAGE_SIZE), [[120, 40, 160, 120], [100, 0, 200, 200]]
    )
