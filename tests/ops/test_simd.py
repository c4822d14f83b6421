import numba
import numpy as np
import pytest

from micl.ops.simd import exp, lane_maximum, lane_sum, make_vector_constructors, maximum, store

pytestmark = pytest.mark.parametrize("lanes", [8, 16])


def test_arithmetic_and_reductions_match_numpy(lanes):
    broadcast, load, load_broadcast = make_vector_constructors(lanes)

    @numba.njit
    def run_operations(values, result):
        first, second = load(values, 0), load(values, lanes)
        store(result, 0, (2 - first) * second / (second + 0.5))
        store(result, lanes, maximum(first, 0.5))
        store(result, 2 * lanes, lane_sum(first) - lane_maximum(second))
        store(result, 3 * lanes, load_broadcast(values, 1) * broadcast(3))

    values, result = np.random.default_rng(0).random((2, lanes), np.float32), np.empty((4, lanes), np.float32)
    run_operations(values, result)
    first, second = values
    expected = (2 - first) * second / (second + 0.5), first.clip(0.5), [first.sum() - second.max()] * lanes
    np.testing.assert_allclose(result, [*expected, [3 * first[1]] * lanes], rtol=1e-6)


def test_exp_is_within_its_documented_tolerance_and_range(lanes):
    load = make_vector_constructors(lanes).load

    @numba.njit
    def exponentiate(values):
        for offset in range(0, len(values), lanes):
            store(values, offset, exp(load(values, offset)))
        return values

    values = np.linspace(-87, 87, 5000 * lanes, dtype=np.float32)
    np.testing.assert_allclose(exponentiate(values.copy()), np.exp(values.astype(float)), rtol=1e-5)
