import numpy as np
import pytest
from sklearn.cluster import ward_tree
from sklearn.feature_extraction.image import grid_to_graph

from micl.proposals.patch_tree import compute_tree_boxes


@pytest.mark.parametrize("seed", range(3))
def test_boxes_equal_those_of_scikit_learn_ward_tree(seed):
    features = np.random.default_rng(seed).normal(size=(6, 7, 5)).astype(np.float32)
    nodes = [(x, y, x + 1, y + 1) for y in range(6) for x in range(7)]
    for a, b in ward_tree(features.reshape(42, 5), connectivity=grid_to_graph(6, 7))[0]:
        nodes.append((*np.minimum(nodes[a], nodes[b])[:2], *np.maximum(nodes[a], nodes[b])[2:]))
    boxes = compute_tree_boxes(features, 1000)
    assert sorted(map(tuple, boxes.tolist())) == sorted(nodes)
    assert boxes[0].tolist() == [0, 0, 7, 6]
