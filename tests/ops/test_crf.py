from dataclasses import replace

import pytest
import torch
from skimage import data
from torch.nn.functional import interpolate

from micl.errors import InputError
from micl.ops.crf import DenseCRF

SEC = DenseCRF(10, 10, 80 / 12, 13, 3, 3 / 12)
SMOOTH = replace(SEC, gaussian_xy=1.5)


def make_inputs(shape=(27, 33), class_count=21, active_count=4):
    """Returns log probabilities and pixels for two images. The class regions are unrelated to image edges."""
    images = [torch.from_numpy(image).permute(2, 0, 1)[None] for image in (data.coffee(), data.astronaut())]
    pixels = torch.cat([interpolate(image.float(), shape, mode="area") for image in images])
    logits = 2 * torch.randn(2, class_count, 5, 5, generator=torch.Generator().manual_seed(0))
    logits[:, active_count:] -= 11
    return interpolate(logits, shape, mode="bicubic").log_softmax(1), pixels


def run_exact_mean_field(crf, log_probs, pixels):
    """Algorithm 1 of Krähenbühl and Koltun, with exact Gaussians between all pairs of cells."""

    def compute_kernel(points):
        weights = (-0.5 * torch.cdist(points, points) ** 2).exp()
        return weights / (weights.sum(0) * weights.sum(1, keepdim=True)).sqrt()

    xy = torch.cartesian_prod(*map(torch.arange, log_probs.shape[2:])).double()
    results = []
    for unary, colors in zip(log_probs.double().flatten(2), pixels.flatten(2), strict=True):
        appearance = compute_kernel(torch.cat([xy / crf.bilateral_xy, colors.T / crf.bilateral_rgb], 1))
        pairwise = crf.bilateral_weight * appearance + crf.gaussian_weight * compute_kernel(
            xy / crf.gaussian_xy
        )
        marginals = unary.softmax(0)
        for _ in range(crf.steps):
            marginals = (unary + marginals @ pairwise).softmax(0)
        results.append(marginals)
    return torch.stack(results).view(log_probs.shape).float()


def compute_label_agreement(first, second):
    return (first.argmax(1) == second.argmax(1)).float().mean()


@pytest.fixture(params=["numba", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(DenseCRF, "_infer_with_numba", DenseCRF._infer_with_torch)


@pytest.mark.parametrize("crf", [SEC, SMOOTH, replace(SMOOTH, bilateral_weight=0)])
def test_lattice_labels_approximate_exact_mean_field(backend, crf):
    log_probs, pixels = make_inputs()
    expected = run_exact_mean_field(crf, log_probs, pixels)
    changed_fraction, error_rate = (
        1 - compute_label_agreement(maps, expected) for maps in (log_probs, crf(log_probs, pixels))
    )
    assert error_rate < min(0.05, changed_fraction / 4)


def test_lattice_is_exact_for_identical_or_distant_colors(backend):
    crf = DenseCRF(3, 2, 1e5, 5, 1, 0.1)
    log_probs, _ = make_inputs((6, 8), class_count=4)
    pixels = torch.zeros(2, 3, 6, 8)
    pixels[0, 0, :2], pixels[1, 2, :, 5:] = 255, 200
    expected = run_exact_mean_field(crf, log_probs, pixels)
    torch.testing.assert_close(crf(log_probs, pixels), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("crf", "shape", "class_count", "active_count"),
    [
        (SEC, (27, 33), 21, 21),
        (SMOOTH, (27, 33), 8, 8),
        (SMOOTH, (27, 33), 21, 3),
        (SEC, (1, 1), 2, 2),
        (SMOOTH, (1, 40), 1, 1),
        (DenseCRF(2, 10, 1, 2, 3, 1), (90, 90), 3, 3),  # Exceeds the hash table's initial capacity.
    ],
)
def test_numba_and_torch_backends_agree(monkeypatch, crf, shape, class_count, active_count):
    inputs = make_inputs(shape, class_count, active_count)
    numba_result = crf(*inputs)
    monkeypatch.setattr(DenseCRF, "_infer_with_numba", DenseCRF._infer_with_torch)
    torch.testing.assert_close(numba_result, crf(*inputs), atol=5e-3, rtol=0)
    torch.testing.assert_close(numba_result.sum(1), torch.ones(2, *shape))


def test_result_is_independent_of_other_images_in_the_batch(backend):
    log_probs, pixels = make_inputs()
    pixels[0] = pixels[1]
    unbatched = SMOOTH(log_probs[1:], pixels[1:])
    torch.testing.assert_close(SMOOTH(log_probs, pixels)[1:], unbatched, atol=1e-4, rtol=0)


def test_zero_pairwise_weights_preserve_even_inactive_class_probabilities(backend):
    log_probs, pixels = make_inputs()
    result = replace(SEC, bilateral_weight=0, gaussian_weight=0)(log_probs, pixels)
    torch.testing.assert_close(result, log_probs.exp(), atol=1e-12, rtol=1e-4)


def test_zero_probabilities_stay_zero_under_large_weights(backend):
    log_probs, pixels = make_inputs()
    log_probs[:, 1, :9] = log_probs[:, 2] = -torch.inf
    result = replace(SEC, bilateral_weight=500)(log_probs, pixels)
    assert result.isfinite().all() and result[log_probs.isinf()].max() < 1e-20


def test_uint8_channels_last_and_autocast_do_not_change_the_result(backend):
    log_probs, pixels = make_inputs()
    expected = SEC(log_probs, pixels.floor())
    with torch.autocast("cpu", torch.bfloat16):
        result = SEC(*(tensor.to(memory_format=torch.channels_last) for tensor in (log_probs, pixels.byte())))
    torch.testing.assert_close(result, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("overrides", [{"steps": -1}, {"bilateral_rgb": 0}, {"gaussian_weight": -3}])
def test_out_of_range_parameter_is_rejected_by_name(overrides):
    with pytest.raises(InputError, match=next(iter(overrides))):
        replace(SEC, **overrides)


def test_mismatched_pixel_shape_is_rejected():
    with pytest.raises(ValueError, match="Expected"):
        SEC(torch.zeros(1, 2, 4, 4), torch.zeros(1, 3, 4, 5))


def test_crf_runs_on_the_meta_device_without_synchronization():
    assert SMOOTH(*(tensor.to("meta") for tensor in make_inputs())).shape == (2, 21, 27, 33)


@pytest.mark.cuda
@pytest.mark.parametrize(("crf", "shape"), [(SEC, (41, 41)), (DenseCRF(10, 10, 80, 13, 3, 3), (375, 500))])
def test_cuda_matches_cpu(crf, shape):
    log_probs, pixels = make_inputs(shape)
    result, expected = crf(log_probs.cuda(), pixels.cuda()).cpu(), crf(log_probs, pixels)
    assert compute_label_agreement(result, expected) > 0.998 and (result - expected).abs().mean() < 2e-4
