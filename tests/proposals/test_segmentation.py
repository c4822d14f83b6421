import numpy as np
import pytest

from micl.proposals.segmentation import STEPS_PER_LEVEL, segment_image


def segment_reference(planes, scale, min_size):
    """Felzenszwalb and Huttenlocher's Algorithm 1, relabeling the whole image at each merge."""
    height, width = planes.shape[1:]
    edges = [
        (
            int(np.linalg.norm(planes[:, y, x] - planes[:, v, u].astype(float)) * STEPS_PER_LEVEL + 0.5),
            (y, x),
            (v, u),
        )
        for y, x in np.ndindex(height, width)
        for v, u in ((y, x + 1), (y + 1, x))
        if v < height and u < width
    ]
    edges.sort(key=lambda edge: edge[0])
    labels, internal = np.arange(height * width).reshape(height, width), np.zeros(height * width)
    for weight, p, q in edges:
        a, b = labels[p], labels[q]
        if a != b and all(
            weight <= internal[c] + scale * STEPS_PER_LEVEL / (labels == c).sum() for c in (a, b)
        ):
            labels[labels == b], internal[a] = a, weight
    for _, p, q in edges:
        if min((labels == labels[p]).sum(), (labels == labels[q]).sum()) < min_size:
            labels[labels == labels[q]] = labels[p]
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.ravel()))}
    labels = np.vectorize(numbers.get)(labels)
    return labels, sorted(
        {tuple(sorted((labels[p], labels[q]))) for _, p, q in edges if labels[p] != labels[q]}
    )


@pytest.mark.parametrize("seed", range(12))
def test_segments_and_neighbors_equal_the_reference(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.choice([1, 3]), *rng.integers(1, 24, 2))
    planes = rng.integers(rng.choice([40, 256]), size=shape, dtype=np.uint8)
    scale, min_size = int(rng.integers(10, 150)), int(rng.integers(1, 8))
    labels, pairs = segment_reference(planes, scale, min_size)
    actual = segment_image(planes, scale, min_size)
    assert np.array_equal(actual.labels, labels)
    assert actual.segment_count == labels.max() + 1
    assert list(map(tuple, actual.pairs)) == pairs


def test_black_beside_white_gives_two_adjacent_segments():
    planes = np.zeros((3, 10, 10), np.uint8)
    planes[:, :, 5:] = 255
    assert segment_image(planes, 100, 1).pairs.tolist() == [[0, 1]]
