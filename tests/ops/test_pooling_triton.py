"""The Triton kernels run in Triton's interpreter on the CPU, and compiled where there is a GPU."""

import runpy

import pytest
import torch
from torchvision.ops import roi_pool

from micl.ops.pooling import roi_max_pool

triton = pytest.importorskip("triton")


def make_inputs(shape, roi_count, dtype=torch.float32):
    """Rounded features create ties, and corners at half cells test the rounding mode."""
    torch.manual_seed(0)
    corners = ((torch.rand(roi_count, 2, 2) * 1.4 - 0.2) * 2 * max(shape[2:])).round() / 2
    rois = torch.cat([torch.randint(shape[0], (roi_count, 1)), corners.sort(1).values.flatten(1)], 1)
    rois[:1, 1:] = rois[:1, [3, 4, 1, 2]]
    return (2 * torch.randn(shape)).round().to(dtype), rois


def run_forward_backward(pool, features, *arguments):
    features = features.clone().requires_grad_()
    pooled = pool(features, *arguments)
    gradient = torch.randint(-2, 3, pooled.shape, generator=torch.Generator().manual_seed(1)).to(pooled)
    return pooled, *torch.autograd.grad(pooled, features, gradient)


def assert_matches_torchvision(actual, features, rois, size, scale=1):
    expected = run_forward_backward(roi_pool, features.float(), rois, size, scale)
    expected = [tensor.to(features.dtype) for tensor in expected]
    torch.testing.assert_close([tensor.cpu() for tensor in actual], expected, atol=0, rtol=0)


def load_kernels():
    return runpy.run_module("micl.ops.pooling_triton")


@pytest.mark.parametrize(
    ("shape", "roi_count", "size", "dtype"),
    [
        ((2, 5, 9, 12), 12, 3, torch.float32),
        ((1, 520, 8, 8), 2, 7, torch.float16),
        ((1, 2, 3, 3), 0, 2, torch.float32),
    ],
)
def test_interpreted_kernels_match_torchvision(monkeypatch, shape, roi_count, size, dtype):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pool, (features, rois) = load_kernels()["TritonRoIMaxPool"].apply, make_inputs(shape, roi_count, dtype)
    assert_matches_torchvision(run_forward_backward(pool, features, rois, size), features, rois, size)


@pytest.mark.slow
def test_kernels_compile_for_hopper_without_a_gpu():
    from triton.backends.compiler import GPUTarget

    kernels = load_kernels()
    types = {"features": "*bf16", "output": "*bf16", "grad_output": "*bf16", "rois": "*fp32"}
    types |= {"argmax": "*i32", "grad_features": "*fp32"}
    for name, constants in (
        ("_forward_kernel", {"size": 7, "block": 512}),
        ("_forward_kernel", {"size": 7, "block": 512, "argmax": None}),
        ("_backward_kernel", {"block": 512}),
    ):
        signature = {
            argument: "constexpr" if argument in constants else types.get(argument, "i32")
            for argument in kernels[name].arg_names
        }
        source = triton.compiler.ASTSource(kernels[name], signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "size", "scale"), [((2, 512, 38, 50), 7, 1), ((3, 70, 13, 9), 3, 0.5), ((1, 1, 1, 1), 1, 1)]
)
def test_cuda_matches_torchvision_on_the_cpu(shape, size, scale, dtype):
    features, rois = make_inputs(shape, 300, dtype)
    actual = run_forward_backward(roi_max_pool, features.cuda(), rois.cuda(), size, scale)
    assert_matches_torchvision(actual, features, rois, size, scale)
    assert torch.equal(roi_max_pool(features.cuda(), rois.cuda(), size, scale), actual[0])
