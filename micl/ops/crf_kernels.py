"""CPU kernels for `micl.ops.crf`: the permutohedral filter and the mean-field loop, one image at a time.

Classes map to SIMD lanes, and each step processes the cells tile by tile, so marginals have the layout
(tiles, blocks, TILE_SIZE, LANES).
"""

import numpy as np
from numpy.typing import NDArray

from micl.ops.jit import compile_kernel
from micl.ops.lattice import RADIX
from micl.ops.simd import LANES, exp, lane_maximum, lane_sum, load, maximum, store

TILE_SIZE = 256
MIN_ACTIVE_PROBABILITY = 0.02
"""A class below this probability in every cell is inactive: its negligible messages are not computed."""
MIN_LOG_PROBABILITY = -50.0
"""Log probabilities are clamped here to avoid denormal numbers, which are slow to multiply."""
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Lattice = tuple[NDArray, NDArray, NDArray]
"""Each point's vertices (N, D + 1), their weights (N, D + 1), and each vertex's neighbors (D + 1, V + 1, 2).

A vertex is identified by the offset of its first lane. Offset 0 is a sentinel for missing vertices, and stays
zero.
"""


@compile_kernel
def run_mean_field(
    start: int,
    stop: int,
    probabilities: NDArray,
    points: NDArray,
    weight: float,
    gaussian: Lattice,
    self_weight: float,
    step_count: int,
) -> None:
    """Updates images `start` to `stop` of `probabilities` (B, K, N) in place.

    Each image has a bilateral filter over its `points` (B, D, N), times `weight`. All share the `gaussian`
    filter, which may have no points. `self_weight` is the weight of a cell's message to itself.
    """
    _, class_count, cell_count = probabilities.shape
    for image_index in range(start, stop):
        image_probs = probabilities[image_index]
        is_active = np.empty(class_count, np.bool_)
        for k in range(class_count):
            count = 0
            for cell in range(cell_count):
                count += image_probs[k, cell] >= MIN_ACTIVE_PROBABILITY
            is_active[k] = count > 0
        # Inactive classes are summed in lane 0, which is split among them proportionally at the end.
        lanes = np.cumsum(is_active) * is_active
        tile_count, block_count = -(-cell_count // TILE_SIZE), lanes.max() // LANES + 1
        marginals = np.zeros((tile_count, block_count, TILE_SIZE, LANES), np.float32)
        unary = np.full(marginals.shape, -np.inf, np.float32)
        inactive_mass = np.full(cell_count, 1e-30, np.float32)
        for k in range(class_count):
            if is_active[k]:
                block, lane = divmod(lanes[k], LANES)
                for cell in range(cell_count):
                    marginals[cell // TILE_SIZE, block, cell % TILE_SIZE, lane] = image_probs[k, cell]
                    unary[cell // TILE_SIZE, block, cell % TILE_SIZE, lane] = np.log(image_probs[k, cell])
            else:
                for cell in range(cell_count):
                    inactive_mass[cell] += image_probs[k, cell]
        for cell in range(cell_count):
            unary[cell // TILE_SIZE, 0, cell % TILE_SIZE, 0] = np.log(inactive_mass[cell])

        bilateral = build_lattice(points[image_index], weight)
        _iterate(unary, marginals, bilateral, gaussian, self_weight, step_count)

        for cell in range(cell_count):
            inactive_mass[cell] = marginals[cell // TILE_SIZE, 0, cell % TILE_SIZE, 0] / inactive_mass[cell]
        for k in range(class_count):
            if is_active[k]:
                block, lane = divmod(lanes[k], LANES)
                for cell in range(cell_count):
                    image_probs[k, cell] = marginals[cell // TILE_SIZE, block, cell % TILE_SIZE, lane]
            else:
                for cell in range(cell_count):
                    image_probs[k, cell] *= inactive_mass[cell]


@compile_kernel
def _iterate(
    unary: NDArray,
    marginals: NDArray,
    bilateral: Lattice,
    gaussian: Lattice,
    self_weight: float,
    step_count: int,
) -> None:
    """Updates `marginals` in place. Each pass slices the previous pass's messages and splats the next."""
    tile_count, block_count, _, _ = unary.shape
    energy = np.empty((block_count, TILE_SIZE, LANES), np.float32)
    bilateral_grids = _allocate_grids(bilateral, block_count)
    gaussian_grids = _allocate_grids(gaussian, block_count)
    for step in range(step_count + 1):
        next_bilateral_grids = _allocate_grids(bilateral, block_count)
        next_gaussian_grids = _allocate_grids(gaussian, block_count)
        for tile in range(tile_count):
            tile_unary, tile_marginals = unary[tile], marginals[tile]
            if step:
                for offset in range(0, energy.size, LANES):
                    self_message = load(tile_marginals, offset) * self_weight
                    store(energy, offset, load(tile_unary, offset) + self_message)
                _slice(bilateral, tile, bilateral_grids, energy)
                _slice(gaussian, tile, gaussian_grids, energy)
                _softmax(energy, tile_marginals)
            if step < step_count:
                for cell in range(TILE_SIZE):
                    tile_marginals[0, cell, 0] = 0
                _splat(bilateral, tile, tile_marginals, next_bilateral_grids)
                _splat(gaussian, tile, tile_marginals, next_gaussian_grids)
        if step < step_count:
            bilateral_grids = _blur(bilateral, next_bilateral_grids)
            gaussian_grids = _blur(gaussian, next_gaussian_grids)


@compile_kernel
def _softmax(energy: NDArray, marginals: NDArray) -> None:
    """Writes the softmax of one tile's `energy` to `marginals`, and overwrites `energy`.

    Three short loops let the CPU pipeline consecutive cells, which one long loop does not.
    """
    block_count, stride = len(energy), TILE_SIZE * LANES
    for offset in range(0, stride, LANES):
        max_energy = load(energy, offset)
        for block in range(1, block_count):
            max_energy = maximum(max_energy, load(energy, offset + block * stride))
        max_energy = lane_maximum(max_energy)
        for block in range(block_count):
            index = offset + block * stride
            store(energy, index, maximum(MIN_LOG_PROBABILITY, load(energy, index) - max_energy))
    for offset in range(0, energy.size, LANES):
        store(energy, offset, exp(load(energy, offset)))
    for offset in range(0, stride, LANES):
        total = load(energy, offset)
        for block in range(1, block_count):
            total = total + load(energy, offset + block * stride)
        total = lane_sum(total)
        for block in range(block_count):
            store(marginals, offset + block * stride, load(energy, offset + block * stride) / total)


@compile_kernel
def _allocate_grids(lattice: Lattice, block_count: int) -> NDArray:
    return np.zeros((block_count, lattice[2].shape[1], LANES), np.float32)


@compile_kernel
def _splat(lattice: Lattice, tile: int, values: NDArray, grids: NDArray) -> None:
    """Adds a tile's `values` (blocks, TILE_SIZE, LANES) to the simplex vertices of its points in `grids`."""
    vertices, weights = lattice[0][tile * TILE_SIZE :], lattice[1][tile * TILE_SIZE :]
    for block in range(len(grids)):
        grid = grids[block]
        for point in range(min(len(vertices), TILE_SIZE)):
            value = load(values, (block * TILE_SIZE + point) * LANES)
            for corner in range(vertices.shape[1]):
                offset = vertices[point, corner]
                store(grid, offset, load(grid, offset) + value * weights[point, corner])


@compile_kernel
def _blur(lattice: Lattice, grids: NDArray) -> NDArray:
    """Returns `grids` blurred along every lattice axis. The input is overwritten."""
    scratch = np.empty_like(grids)
    for neighbors in lattice[2]:
        for block in range(len(grids)):
            grid, blurred = grids[block], scratch[block]
            for vertex in range(len(grid)):
                neighbor_sum = load(grid, neighbors[vertex, 0]) + load(grid, neighbors[vertex, 1])
                store(blurred, vertex * LANES, load(grid, vertex * LANES) + neighbor_sum * 0.5)
        grids, scratch = scratch, grids
    return grids


@compile_kernel
def _slice(lattice: Lattice, tile: int, grids: NDArray, sums: NDArray) -> None:
    """Adds the interpolated `grids` to a tile's `sums`: the transpose of `_splat`."""
    vertices, weights = lattice[0][tile * TILE_SIZE :], lattice[1][tile * TILE_SIZE :]
    for block in range(len(grids)):
        grid = grids[block]
        for point in range(min(len(vertices), TILE_SIZE)):
            offset = (block * TILE_SIZE + point) * LANES
            total = load(sums, offset)
            for corner in range(vertices.shape[1]):
                total = total + load(grid, vertices[point, corner]) * weights[point, corner]
            store(sums, offset, total)


@compile_kernel
def build_lattice(points: NDArray, weight: float) -> Lattice:
    """Returns the filter over lattice `points` (D, N), symmetrically normalized, times `weight`."""
    dimensions, point_count = points.shape
    strides = np.ones(dimensions + 1, np.uint64)
    for axis in range(1, dimensions):
        strides[axis] = strides[axis - 1] * np.uint64(RADIX)
    # Keys remain linear in the coordinates, and their high bits become a hash.
    strides *= HASH_MULTIPLIER
    strides[dimensions] = strides[:dimensions].sum()

    vertices = np.empty((point_count, dimensions + 1), np.uint32)
    weights = np.empty((point_count, dimensions + 1), np.float32)
    # A coarse grid may need one vertex per corner, whereas full-resolution pixels share most vertices.
    capacity = min(vertices.size, 2**15) + dimensions + 2
    while True:
        keys = np.empty(capacity, np.uint64)
        bits = int(np.log2(capacity)) + 3
        table, shift = np.zeros(2**bits, np.uint32), np.uint64(64 - bits)
        vertex_count = _insert_simplices(points, strides, keys, table, shift, vertices, weights)
        if vertex_count:
            break
        capacity *= 4

    neighbors = np.zeros((dimensions + 1, vertex_count, 2), np.uint32)
    for axis in range(dimensions + 1):
        for vertex in range(1, vertex_count):
            neighbor = table[_find_slot(keys[vertex] + strides[axis], keys, table, shift)]
            neighbors[axis, vertex, 0] = neighbor * LANES
            neighbors[axis, neighbor, 1] = vertex * LANES
        neighbors[axis, 0, 1] = 0

    lattice = vertices, weights, neighbors
    grids, sums = _allocate_grids(lattice, 1), np.ones((1, TILE_SIZE, LANES), np.float32)
    for tile in range(-(-point_count // TILE_SIZE)):
        _splat(lattice, tile, sums, grids)
    grids = _blur(lattice, grids)
    for tile in range(-(-point_count // TILE_SIZE)):
        sums.fill(0)
        _slice(lattice, tile, grids, sums)
        for point in range(tile * TILE_SIZE, min(tile * TILE_SIZE + TILE_SIZE, point_count)):
            scale = np.sqrt(np.float32(weight) / sums[0, point % TILE_SIZE, 0])
            for corner in range(dimensions + 1):
                weights[point, corner] *= scale
    return lattice


@compile_kernel
def _insert_simplices(
    points: NDArray,
    strides: NDArray,
    keys: NDArray,
    table: NDArray,
    shift: np.uint64,
    vertices: NDArray,
    weights: NDArray,
) -> int:
    """Inserts each point's simplex into the hash table. Returns the vertex count, or 0 if `keys` is full."""
    dimensions, point_count = points.shape
    fractions = points - np.floor(points)
    # Ranking by pairwise comparisons is branch-free and vectorizes over the points.
    ranks = np.zeros((dimensions, point_count), np.uint8)
    for first in range(dimensions):
        for second in range(first):
            for point in range(point_count):
                is_greater = np.uint8(fractions[first, point] > fractions[second, point])
                ranks[second, point] += is_greater
                ranks[first, point] += 1 - is_greater
    sorted_fractions = np.zeros(dimensions + 1, np.float32)
    sorted_strides = np.zeros(dimensions + 1, np.uint64)
    vertex_count = 1
    for point in range(point_count):
        if vertex_count + dimensions >= len(keys):
            return 0
        key, previous_fraction = np.uint64(0), np.float32(1)
        for axis in range(dimensions):
            key += np.uint64(np.int64(np.floor(points[axis, point]))) * strides[axis]
            sorted_fractions[ranks[axis, point]] = fractions[axis, point]
            sorted_strides[ranks[axis, point]] = strides[axis]
        for corner in range(dimensions + 1):
            slot = _find_slot(key, keys, table, shift)
            if not table[slot]:
                table[slot], keys[vertex_count] = vertex_count, key
                vertex_count += 1
            vertices[point, corner] = table[slot] * LANES
            weights[point, corner] = previous_fraction - sorted_fractions[corner]
            key, previous_fraction = key + sorted_strides[corner], sorted_fractions[corner]
    return vertex_count


@compile_kernel
def _find_slot(key: np.uint64, keys: NDArray, table: NDArray, shift: np.uint64) -> np.uint64:
    """Returns the slot of `table` that holds `key`, or the empty slot for it (linear probing)."""
    slot = key >> shift
    while table[slot] and keys[table[slot]] != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
    return slot
