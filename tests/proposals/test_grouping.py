import numpy as np
import pytest

from micl.proposals.grouping import build_hierarchy
from micl.proposals.regions import COLOR_BINS, GRADIENT_BINS, SAMPLE_STRIDE, TEXTURE_BINS, describe_regions
from micl.proposals.search import STRATEGIES
from micl.proposals.segmentation import segment_image


def segment_noise(seed):
    planes = np.random.default_rng(seed).integers(256, size=(3, 24, 31), dtype=np.uint8)
    return planes, segment_image(planes, 150, 9)


def test_regions_have_the_sizes_boxes_and_histograms_of_their_pixels():
    planes, segments = segment_noise(0)
    regions = describe_regions(segments, planes)
    padded = np.pad(planes.astype(int), ((0, 0), (1, 1), (1, 1)), mode="edge")
    assert segments.segment_count > 10
    for label in range(segments.segment_count):
        y, x = np.nonzero(segments.labels == label)
        assert regions.sizes[label] == len(y)
        assert regions.boxes[label].tolist() == [x.min(), y.min(), x.max() + 1, y.max() + 1]
        y, x = y[::SAMPLE_STRIDE] + 1, x[::SAMPLE_STRIDE] + 1
        color = np.ravel([np.histogram(plane[y, x], COLOR_BINS, (0, 256))[0] for plane in padded])
        gradients = [
            plane[y + dy, x + dx] - plane[y - dy, x - dx]
            for plane in padded
            for dy, dx in ((0, 1), (1, 1), (1, 0), (1, -1))
        ]
        texture = np.ravel(
            [np.bincount(GRADIENT_BINS[255 + row], minlength=TEXTURE_BINS) for row in gradients]
        )
        assert np.allclose(regions.color[label], color / color.sum())
        assert np.allclose(regions.texture[label], texture / texture.sum())


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(3))
def test_each_merge_joins_the_most_similar_neighbors(strategy, seed):
    planes, segments = segment_noise(seed)
    regions = describe_regions(segments, planes)
    node_boxes = build_hierarchy(regions, segments.pairs, strategy)
    assert np.array_equal(node_boxes[: segments.segment_count], regions.boxes)
    nodes = list(zip(*regions, strict=True))
    pairs = set(map(tuple, segments.pairs))

    def merge_nodes(pair):
        (m, a, *first), (n, b, *second) = (nodes[index] for index in pair)
        mixed = [(m * p + n * q) / (m + n) for p, q in zip(first, second, strict=True)]
        return m + n, np.r_[np.minimum(a, b)[:2], np.maximum(a, b)[2:]], *mixed

    def compute_similarity(pair):
        size, box, *_ = merge_nodes(pair)
        color, texture = (np.minimum(*(nodes[index][field] for index in pair)).sum() for field in (2, 3))
        extent = strategy.size * size + strategy.fill * (np.prod(box[2:] - box[:2]) - size)
        return strategy.color * color + strategy.texture * texture - np.sqrt(extent / planes[0].size)

    for box in node_boxes[segments.segment_count :]:
        best_pair = max(
            (pair for pair in pairs if np.array_equal(merge_nodes(pair)[1], box)), key=compute_similarity
        )
        assert (
            compute_similarity(best_pair) > max(map(compute_similarity, pairs)) - 2e-3
        )  # The kernel compares in fixed point.
        pairs = {
            tuple(sorted(len(nodes) if end in best_pair else end for end in pair))
            for pair in pairs - {best_pair}
        }
        nodes.append(merge_nodes(best_pair))
    assert not pairs
