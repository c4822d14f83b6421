import numpy as np
import pytest
from PIL import Image

from micl.boosting.features import accumulate_scores, compute_features, initialize_scores, sample_features
from micl.boosting.integrals import IntegralImages, OctaveImages, compute_finest_scale
from micl.boosting.stumps import Stumps

WINDOW = (16, 24)
FEATURES = sample_features(300, WINDOW, np.random.default_rng(0))


def make_noise_image(width, height, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width), dtype=np.uint8)


def make_octaves(pixels, max_pixels=10**6):
    return OctaveImages(Image.fromarray(pixels), max_pixels)


def compute_window_levels(pixels, box):
    return compute_features(
        make_octaves(pixels).build_window_integrals(np.array([box], float), WINDOW),
        np.zeros(1, np.int64),
        FEATURES,
    )[0]


def make_random_stumps(count=40):
    rng = np.random.default_rng(1)
    thresholds = rng.integers(20, 45, count, dtype=np.uint8)
    return Stumps(rng.integers(300, size=count), thresholds, rng.normal(0, 0.3, count).astype("f"), -3)


def compute_reference_levels(gray):
    """Returns Eq. 12 for each of FEATURES, on a window `gray` with a one-pixel margin."""
    gray = gray.astype(float)
    dx, dy = gray[1:-1, 2:] - gray[1:-1, :-2], gray[2:, 1:-1] - gray[:-2, 1:-1]
    magnitude, orientation = np.hypot(dx, dy).round(), (np.degrees(np.arctan2(dy, dx)) + 11.25) % 180 // 22.5
    levels = []
    for bin_index, x1, y1, x2, y2 in FEATURES * [1, 4, 4, 4, 4]:
        rectangle = np.s_[y1:y2, x1:x2]
        levels.append(
            np.ceil(
                255 * (magnitude * (orientation == bin_index))[rectangle].sum() / magnitude[rectangle].sum()
            )
        )
    return levels


def test_features_match_a_per_pixel_reference_of_equation_12():
    pixels = make_noise_image(60, 50)
    assert compute_window_levels(pixels, [7, 9, 23, 33]).tolist() == compute_reference_levels(
        pixels[8:34, 6:24]
    )


def test_box_with_swapped_x_coordinates_is_flipped_horizontally():
    pixels = make_noise_image(60, 50)
    assert compute_window_levels(pixels, [23, 9, 7, 33]).tolist() == compute_reference_levels(
        pixels[8:34, 6:24][:, ::-1]
    )


def test_uniform_window_has_zero_features():
    assert not compute_window_levels(np.full((50, 60), 99, np.uint8), [7, 9, 39, 48]).any()


def test_sampled_features_are_uniform_over_rectangles():
    features = sample_features(30_000, (8, 12), np.random.default_rng(0))
    rectangles, counts = np.unique(features[:, 1:], axis=0, return_counts=True)
    assert len(rectangles) == 3 * 6 and (rectangles[:, 2:] > rectangles[:, :2]).all()
    assert counts.max() < 1.2 * counts.min() and set(features[:, 0]) == set(range(8))


@pytest.mark.parametrize("size", [(150, 110), (16, 24), (300, 25)])
def test_scan_gives_each_window_the_score_of_its_features(size):
    pyramid, stumps = make_octaves(make_noise_image(*size)).build_pyramid(WINDOW, 4), make_random_stumps()
    scores = initialize_scores(pyramid, WINDOW, stumps.intercept)
    accumulate_scores(pyramid, WINDOW, FEATURES, stumps, scores)
    positions = np.flatnonzero(np.isfinite(scores))
    assert len(positions) == ((pyramid.grids[:, 1] - 6) * (pyramid.grids[:, 2] - 4)).sum() > 0
    np.testing.assert_allclose(
        scores[positions], stumps(compute_features(pyramid, positions, FEATURES)), atol=1e-5
    )


@pytest.mark.parametrize("max_pixels", [10**6, 5000])
def test_pyramid_window_has_the_features_of_the_same_training_window(max_pixels):
    octave_images = make_octaves(make_noise_image(150, 110), max_pixels)
    pyramid = octave_images.build_pyramid(WINDOW, 3, phase=0.3)
    positions = np.flatnonzero(np.isfinite(initialize_scores(pyramid, WINDOW, 0)))[::7]
    boxes = pyramid.get_boxes(positions, WINDOW)
    assert boxes.min() >= -1e-3 and (boxes[:, 2:] <= [150.001, 110.001]).all()
    windows = octave_images.build_window_integrals(boxes, WINDOW)
    difference = compute_features(windows, windows.grids[:, 0].copy(), FEATURES) - compute_features(
        pyramid, positions, FEATURES
    ).astype(int)
    assert abs(difference).mean() < 0.5


@pytest.mark.parametrize(
    ("size", "expected"),
    [((50, 50), 1), ((400, 400), 4), ((400, 100), 2**0.5), ((100, 1600), 2**0.5), ((6400, 100), 8**0.5)],
)
def test_long_image_keeps_the_scale_of_a_2_to_1_crop_up_to_the_area_limit(size, expected):
    assert compute_finest_scale(size, 10_000) == pytest.approx(expected)


def test_integral_image_overflow_does_not_change_features():
    pyramid = make_octaves(make_noise_image(60, 50)).build_pyramid(WINDOW, 1)
    shifted = IntegralImages(pyramid.planes + np.int32(2**31 - 5000), pyramid.grids, pyramid.regions)
    positions = np.flatnonzero(np.isfinite(initialize_scores(pyramid, WINDOW, 0)))
    np.testing.assert_array_equal(
        compute_features(shifted, positions, FEATURES), compute_features(pyramid, positions, FEATURES)
    )
