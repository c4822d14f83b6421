import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from timm.layers import SwiGLUPacked
from timm.models import VisionTransformer

from micl.backbones.dinov2 import PATCH, DinoV2Encoder
from micl.backbones.integer.int16_simd import LANES
from micl.backbones.integer.kernels import apply_gelu
from micl.backbones.integer.matmul import (
    PANEL_WIDTH,
    allocate_aligned,
    allocate_panels,
    multiply_panels,
    quantize_panel,
)

CPU = torch.device("cpu")


def quantize_matrix(matrix):
    panels = allocate_panels(len(matrix) // PANEL_WIDTH, matrix.shape[1])
    for index, rows in enumerate(np.split(matrix, len(panels.words))):
        quantize_panel(rows.T.copy(), panels, index)
    return panels


def make_extreme_matrix(rng, count, depth):
    """Returns vectors of widely varying norm.

    Parallel ones test the int32 range, and one-hot ones int16's.
    """
    matrix = rng.standard_t(2, (count, depth)) * 10 ** rng.uniform(-6, 6, (count, 1))
    matrix[:4] = [[0], [1], [-1], [0]]
    matrix[3, :4] = 1, 0, 1, 0
    matrix[4:12] = np.concatenate([np.eye(4, depth), -np.eye(4, depth)])
    return matrix.astype(np.float32)


@pytest.mark.parametrize(("depth", "panels"), [(8, 1), (64, 2), (376, 3), (4096, 1)])
def test_product_matches_float64_within_the_quantization_error(depth, panels):
    rng = np.random.default_rng(depth)
    left = make_extreme_matrix(rng, 2 * PANEL_WIDTH, depth)
    right = make_extreme_matrix(rng, panels * PANEL_WIDTH, depth)
    norms = [np.linalg.norm(matrix.astype(float), axis=1) for matrix in (right, left)]
    out = np.empty((panels, len(left), PANEL_WIDTH), np.float32)
    multiply_panels(quantize_matrix(left), np.zeros(len(left), np.float32), quantize_matrix(right), out)
    errors = abs(np.concatenate(out.transpose(0, 2, 1)) - right.astype(float) @ left.T)
    # The rounding error is at most half a step, and a step is at most 1 / 16,383 of the vector's norm.
    assert (errors <= np.outer(*norms) * depth**0.5 / 16_383).all()
    assert np.median(errors[12:, 12:] / np.outer(*norms)[12:, 12:]) < 3e-5


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")
def test_llvm_multiplies_pairs_in_one_instruction():
    """Otherwise the results are still correct, but int16 is slower than float32."""
    panels = quantize_matrix(np.ones((PANEL_WIDTH, 8), np.float32))
    compiled = numba.njit(multiply_panels.py_func)
    compiled(
        panels, np.zeros(PANEL_WIDTH, np.float32), panels, np.empty((1, PANEL_WIDTH, PANEL_WIDTH), np.float32)
    )
    (code,) = compiled.inspect_asm().values()
    assert ("vpmaddwd" in code or "vpdpwssd" in code) and "vpmulld" not in code


@pytest.mark.skipif(LANES == 8, reason="all other tests already run 8 lanes on this CPU")
def test_kernels_pass_with_avx2_vector_width():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    code = "import pytest, micl.backbones.integer.int16_simd as w; assert w.LANES == 8; exit(pytest.main())"
    subprocess.run([sys.executable, "-c", code, __file__], env=os.environ | avx2, check=True)


def test_buffers_are_aligned_to_the_vector_size():
    buffers = [allocate_aligned(2, depth) for depth in range(1, 40)]
    assert [buffer.shape for buffer in buffers] == [(2, depth, PANEL_WIDTH) for depth in range(1, 40)]
    assert {buffer.ctypes.data % (4 * LANES) for buffer in buffers} == {0}


def test_gelu_is_within_its_documented_tolerance():
    values = torch.cat([torch.linspace(-12, 12, 99_996), torch.tensor([-1e4, -100, 0, 100])])
    actual = values.clone()
    apply_gelu(actual.numpy())
    torch.testing.assert_close(actual, torch.nn.functional.gelu(values), rtol=0, atol=3e-5)


def make_small_encoder(grid_size, layers, **options):
    torch.manual_seed(grid_size)
    shape = {"embed_dim": 64, "depth": 3, "num_heads": 2, "reg_tokens": 7, "init_values": 1} | options
    vit = VisionTransformer(grid_size * PATCH, PATCH, **shape)
    vit.pretrained_cfg = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)}
    # Initial biases of 0 and gains of 1 would hide swapped parameters.
    for parameter in vit.parameters():
        parameter.data += torch.randn_like(parameter) * 0.15
    pixels = torch.randint(256, (2, 3, grid_size * PATCH, grid_size * PATCH), dtype=torch.uint8)
    return DinoV2Encoder(vit, layers).eval().requires_grad_(False), pixels


@pytest.mark.parametrize(("grid_size", "layers"), [(1, (1,)), (3, (2, 3)), (5, (1, 3)), (8, (3,))])
def test_int16_tokens_are_close_to_float32_tokens(grid_size, layers):
    encoder, pixels = make_small_encoder(grid_size, layers)
    expected = encoder(pixels)
    actual = encoder.place(CPU, torch.int16)(pixels)
    assert 0 < ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 1e-3
    assert torch.equal(encoder.place(CPU, torch.float32)(pixels), expected)


def test_tokens_are_independent_of_thread_count_and_batch(monkeypatch):
    encoder, pixels = make_small_encoder(9, (2, 3))
    encoder.place(CPU, torch.int16)
    expected = encoder(pixels)[1, :, :-1]
    for thread_count in (1, 3, 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda thread_count=thread_count: thread_count)
        assert torch.equal(encoder(pixels[1:])[0, :, :-1], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"mlp_layer": SwiGLUPacked},
        {"qk_norm": True},
        {"num_heads": 8},
        {"act_layer": "relu"},
        {"mlp_ratio": 1.1},
    ],
)
def test_unsupported_blocks_fall_back_to_float32(options):
    encoder, pixels = make_small_encoder(3, (3,), **options)
    expected = encoder(pixels)
    assert torch.equal(encoder.place(CPU, torch.int16)(pixels), expected)


def test_float_prediction_does_not_import_numba():
    modules = "micl.commands.predict, micl.models.frozen_detector, micl.backbones.dinov2"
    code = f"import sys, {modules}; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
