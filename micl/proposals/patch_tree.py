"""Candidate boxes from features alone: the nodes of a Ward tree over neighboring patches."""

from functools import partial

import numpy as np

from micl.ops.jit import compile_kernel


def compute_tree_boxes(features: np.ndarray, count: int) -> np.ndarray:
    """Returns the (count, 4) boxes, in cells, of the regions of `features` (H, W, D) that merge last."""
    height, width, _ = features.shape
    cells = np.arange(height * width).reshape(height, width)
    first = np.concatenate([cells[:, :-1].ravel(), cells[:-1].ravel()])
    second = np.concatenate([cells[:, 1:].ravel(), cells[1:].ravel()])
    y, x = np.divmod(cells.ravel(), width)
    boxes = np.stack([x, y, x + 1, y + 1], 1).astype(np.float32)
    return _merge_regions(features.reshape(height * width, -1).copy(), boxes, first, second)[::-1][
        :count
    ].copy()


@partial(compile_kernel, reassociate=True)
def _compute_ward_cost(means: np.ndarray, sizes: np.ndarray, a: int, b: int) -> float:
    distance = np.float32(0)
    for k in range(means.shape[1]):
        distance += (means[a, k] - means[b, k]) ** 2
    return distance * sizes[a] * sizes[b] / (sizes[a] + sizes[b])


@compile_kernel
def _merge_regions(means: np.ndarray, boxes: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the boxes of both regions of each merge, in order, then the root's box."""
    sizes = np.ones(len(means), np.float32)
    costs = np.array(
        [_compute_ward_cost(means, sizes, first[edge], second[edge]) for edge in range(len(first))]
    )
    visited_step = np.full(len(means), -1)
    nodes = np.empty((2 * len(means) - 1, 4), np.float32)
    edge_count, target = len(first), 0
    for merge in range(len(means) - 1):
        best = costs[:edge_count].argmin()
        target, source = first[best], second[best]
        fraction = sizes[source] / (sizes[target] + sizes[source])
        sizes[target] += sizes[source]
        for k in range(means.shape[1]):
            means[target, k] += fraction * (means[source, k] - means[target, k])
        for k in range(4):
            a, b = boxes[target, k], boxes[source, k]
            nodes[2 * merge, k], nodes[2 * merge + 1, k] = a, b
            boxes[target, k] = min(a, b) if k < 2 else max(a, b)
        visited_step[target] = visited_step[source] = merge
        for edge in range(edge_count - 1, -1, -1):
            a, b = first[edge], second[edge]
            if a != target and a != source and b != target and b != source:
                continue
            other = b if a == target or a == source else a  # noqa: SIM109
            if visited_step[other] == merge:
                edge_count -= 1
                first[edge], second[edge], costs[edge] = (
                    first[edge_count],
                    second[edge_count],
                    costs[edge_count],
                )
            else:
                visited_step[other] = merge
                first[edge], second[edge], costs[edge] = (
                    target,
                    other,
                    _compute_ward_cost(means, sizes, target, other),
                )
    for k in range(4):
        nodes[-1, k] = boxes[target, k]
    return nodes
