from functools import partial
from itertools import product

import pytest
import torch
from torchvision.ops import roi_pool

from micl.ops import pooling, pooling_kernels
from micl.ops.pooling import box_average, roi_max_pool


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(params=["product", "compiled", "integral"])
def backend(request, monkeypatch):
    """Forces each of the three implementations, since small inputs would all use the matrix product."""
    for limit in ("_MAX_CPU_MULTIPLICATIONS", "_MAX_GPU_WEIGHTS"):
        monkeypatch.setattr(pooling, limit, 2**40 if request.param == "product" else -1)
    if request.param == "integral":
        monkeypatch.setattr(pooling, "_can_run_numba", lambda features: False)


def make_random_boxes(*shape, extent):
    """Returns boxes of which some cross the border of a map of size `extent`, and some lie outside it."""
    corners = (torch.rand(*shape, 2, 2) * 1.4 - 0.2) * extent
    return corners.sort(-2).values.flatten(-2)


def make_random_rois(count, image_count, extent):
    return torch.cat([torch.randint(image_count, (count, 1)), make_random_boxes(count, extent=extent)], 1)


def run_forward_backward(pool, features, *arguments):
    features = features.clone().requires_grad_()
    pooled = pool(features, *arguments)
    gradient = torch.rand(pooled.shape, generator=torch.Generator().manual_seed(1)).to(pooled)
    return pooled, *torch.autograd.grad(pooled, features, gradient)


def compute_reference_average(features, boxes, size):
    batch, height, width, channels = features.shape
    result = features.new_zeros(batch, boxes.shape[1], size, size, channels)
    for image_index, box, i, j in product(*map(range, result.shape[:4])):
        x1, y1, x2, y2 = boxes[image_index, box].tolist()
        bin_width, bin_height = (x2 - x1) / size, (y2 - y1) / size
        left, top = x1 + j * bin_width, y1 + i * bin_height
        columns = [max(min(left + bin_width, x + 1) - max(left, x), 0) for x in range(width)]
        rows = [max(min(top + bin_height, y + 1) - max(top, y), 0) for y in range(height)]
        weights = features.new_tensor([[a * b / (bin_width * bin_height) for b in columns] for a in rows])
        result[image_index, box, i, j] = (features[image_index] * weights[..., None]).sum((0, 1))
    return result


@pytest.mark.parametrize(
    ("shape", "size", "scale"),
    [((1, 64, 20, 30), 7, 1 / 16), ((3, 70, 13, 9), 3, 0.3), ((2, 1, 1, 1), 2, 1), ((1, 130, 9, 9), 1, 0.5)],
)
def test_max_pooling_matches_torchvision_values_and_gradients(shape, size, scale):
    # Rounded features create ties, and integer corners scale to the halves at which rounding modes differ.
    features = (2 * torch.randn(shape)).round()
    rois = make_random_rois(200, shape[0], max(shape[2:]) / scale).round()
    rois[:5, 1:] = rois[:5, [3, 4, 1, 2]]
    actual, expected = (
        run_forward_backward(pool, features, rois, size, scale) for pool in (roi_max_pool, roi_pool)
    )
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1])


def test_max_pooling_supports_cell_indices_beyond_16_bits():
    features, rois = torch.randn(1, 2, 260, 260), torch.tensor([[0.0, 200, 240, 259, 259]])
    torch.testing.assert_close(
        *(run_forward_backward(pool, features, rois, 7, 1) for pool in (roi_max_pool, roi_pool))
    )


def test_max_pooling_accepts_bfloat16_and_channels_last():
    features = torch.randn(2, 8, 9, 9).bfloat16().contiguous(memory_format=torch.channels_last)
    rois = make_random_rois(20, 2, 9)
    expected = roi_pool(features.float(), rois, 3, 1).bfloat16()
    torch.testing.assert_close(roi_max_pool(features, rois, 3, 1), expected, rtol=0, atol=0)


@pytest.mark.parametrize("image_index", [-1, 2, torch.nan])
def test_out_of_range_image_index_is_rejected(image_index):
    with pytest.raises(ValueError, match="first column of rois"):
        roi_max_pool(torch.zeros(2, 1, 4, 4), torch.tensor([[image_index, 0, 0, 1, 1]]), 2, 1)


def test_no_rois_give_an_empty_result_and_a_zero_gradient():
    pooled, gradient = run_forward_backward(roi_max_pool, torch.randn(1, 3, 4, 4), torch.zeros(0, 5), 2, 1)
    assert pooled.shape == (0, 3, 2, 2) and not gradient.any()


@pytest.mark.parametrize(("shape", "size"), [((2, 6, 9, 70), 3), ((1, 7, 4, 3), 1), ((1, 1, 1, 1), 2)])
def test_box_average_matches_reference_values_and_gradients(backend, shape, size):
    features, boxes = torch.randn(shape), make_random_boxes(shape[0], 12, extent=max(shape[1:3]))
    expected = run_forward_backward(compute_reference_average, features.double(), boxes, size)
    actual = run_forward_backward(box_average, features, boxes, size)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_dtype=False)


def test_small_box_far_from_the_origin_keeps_its_precision(backend):
    features = torch.randn(1, 200, 200, 1) + 100
    pooled = box_average(features, torch.tensor([[[198.25, 197.25, 198.5, 197.5]]]))
    assert pooled.item() == pytest.approx(features[0, 197, 198].item(), abs=1e-4)


def test_empty_and_swapped_boxes_average_to_zero(backend):
    boxes = torch.tensor([[[1.0, 1, 1, 3], [3, 3, 1, 1]]])
    pooled, gradient = run_forward_backward(box_average, torch.randn(1, 4, 4, 2), boxes, 2)
    assert not pooled.any() and not gradient.any()


def test_no_boxes_give_an_empty_average():
    assert box_average(torch.randn(2, 4, 4, 3), torch.zeros(2, 0, 4), 2).shape == (2, 0, 2, 2, 3)


def test_autocast_does_not_change_the_average(backend):
    features, boxes = torch.randn(1, 8, 8, 4), make_random_boxes(1, 5, extent=8)
    with torch.autocast("cpu", torch.bfloat16):
        pooled = box_average(features, boxes)
    assert torch.equal(pooled, box_average(features, boxes))


def test_output_buffer_is_reused_only_when_unreferenced(monkeypatch):
    monkeypatch.setattr(pooling_kernels, "_MIN_POOLED_BYTES", 0)
    monkeypatch.setattr(pooling_kernels, "_free_buffers", {})
    features, rois = torch.randn(1, 3, 8, 8, requires_grad=True), make_random_rois(10, 1, 8)
    expected = roi_pool(features, rois, 2, 1)
    pooled = roi_max_pool(features, rois, 2, 1)
    address, view, total = pooled.data_ptr(), pooled.detach()[1:].numpy(), pooled.sum()
    del pooled
    other = roi_max_pool(-features, rois, 2, 1)
    assert other.data_ptr() != address and (view == expected.detach()[1:].numpy()).all()
    torch.testing.assert_close(*(torch.autograd.grad(loss, features) for loss in (total, expected.sum())))
    del view
    assert roi_max_pool(features, rois, 2, 1).data_ptr() == address


def test_results_are_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr(pooling, "_MAX_CPU_MULTIPLICATIONS", 0)
    features, rois = torch.randn(2, 150, 8, 8), make_random_rois(30, 2, 8)
    results = []
    for thread_count in (1, 4):
        monkeypatch.setattr(torch, "get_num_threads", partial(int, thread_count))
        averages = run_forward_backward(
            box_average, features.permute(0, 2, 3, 1), rois[:, 1:].view(2, -1, 4), 2
        )
        results.append(run_forward_backward(roi_max_pool, features, rois, 3, 1) + averages)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_pooling_runs_on_the_meta_device(backend):
    features, rois = torch.empty(2, 5, 6, 7, device="meta"), torch.empty(8, 5, device="meta")
    pooled, gradient = run_forward_backward(roi_max_pool, features, rois, 3, 1)
    assert (pooled.shape, gradient.shape) == ((8, 5, 3, 3), features.shape)
    pooled, gradient = run_forward_backward(box_average, features, rois[:, 1:].view(2, 4, 4), 3)
    assert (pooled.shape, gradient.shape) == ((2, 4, 3, 3, 7), features.shape)


@pytest.mark.cuda
def test_max_pooling_on_cuda_matches_cpu():
    features, rois = torch.randn(2, 70, 20, 20), make_random_rois(100, 2, 320)
    # CUDA may round a bin's edge the other way, unless the division by its size is exact.
    actual = run_forward_backward(roi_max_pool, features.cuda(), rois.cuda(), 4, 1 / 16)
    expected = run_forward_backward(roi_max_pool, features, rois, 4, 1 / 16)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_device=False)


@pytest.mark.cuda
def test_box_average_on_cuda_matches_cpu(backend):
    features, boxes = torch.randn(2, 20, 20, 70), make_random_boxes(2, 50, extent=20)
    actual = run_forward_backward(box_average, features.cuda(), boxes.cuda(), 3)
    expected = run_forward_backward(box_average, features, boxes, 3)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_device=False)
