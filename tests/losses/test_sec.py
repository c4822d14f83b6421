from dataclasses import replace
from math import log

import pytest
import torch

from micl.losses.sec import SECLoss, constrain_loss, expand_loss, rank_pool, seed_loss
from micl.ops.crf import DenseCRF
from micl.structures import ABSENT, PRESENT, UNKNOWN, UNLABELED

# One image of 1 x 3 cells: the background and two classes.
LOG_PROBS = torch.tensor([[[[0.7, 0.2, 0.1]], [[0.2, 0.5, 0.8]], [[0.1, 0.3, 0.1]]]]).log()
LOSS = SECLoss(DenseCRF(10, 10, 4, 13, 3, 0.25), 0.99, 0.999, 1, 1, 1)


def make_batch(device="cpu"):
    torch.manual_seed(0)
    tags = torch.tensor([[1, 0, 0, 0], [0, 1, -1, 1], [0, 0, 0, 0]], dtype=torch.int8)
    seeds = torch.randint(-1, 5, (3, 6, 7), dtype=torch.int16)
    tensors = 2 * torch.randn(3, 5, 6, 7), seeds, tags, 60 * torch.rand(3, 3, 6, 7)
    return [tensor.to(device) for tensor in tensors]


def run_forward_backward(loss, logits, *others):
    logits = logits.clone().requires_grad_()
    losses = loss(logits, *others)
    return losses | {"gradient": torch.autograd.grad(sum(losses.values()).sum(), logits)[0]}


def compute_reference_sec(logits, seeds, tags, pixels):
    """Eq. 2 to 5 of Kolesnikov and Lampert, one image and one class at a time."""

    def add_floor(probabilities):
        return (probabilities + 1e-4) / (probabilities + 1e-4).sum(1, keepdim=True)

    def pool_by_rank(values, decay):
        ranked = sorted(values, reverse=True)
        return sum(value * decay**n for n, value in enumerate(ranked)) / sum(decay**n for n in range(42))

    def mean(terms):
        return sum(terms) / max(len(terms), 1)

    maps = add_floor(logits.softmax(1))
    targets = add_floor(LOSS.crf(maps.log(), pixels))
    rows = []
    for p, q, labels, row in zip(maps.flatten(2), targets.flatten(2), seeds.flatten(1), tags, strict=True):
        seed = -mean([p[label, cell].log() for cell, label in enumerate(labels.tolist()) if label >= 0])
        present = mean([pool_by_rank(p[c + 1], 0.99).log() for c, tag in enumerate(row) if tag == PRESENT])
        absent = mean([(1 - max(p[c + 1])).log() for c, tag in enumerate(row) if tag == ABSENT])
        expand = -present - absent - pool_by_rank(p[0], 0.999).log()
        rows.append(torch.stack([seed, expand, (q * (q / p).log()).sum() / 42]))
    return dict(zip(["seed", "expand", "constrain"], torch.stack(rows).T, strict=True))


def test_seed_loss_equals_a_worked_example():
    loss = seed_loss(LOG_PROBS, torch.tensor([[[0, UNLABELED, 1]]], dtype=torch.int16))
    assert loss.item() == pytest.approx(-(log(0.7) + log(0.8)) / 2)


@pytest.mark.parametrize(("decay", "expected"), [(0, 4), (1, 7 / 3), (0.5, (4 + 2 / 2 + 1 / 4) / 1.75)])
def test_rank_pooling_runs_from_the_maximum_to_the_mean(decay, expected):
    assert rank_pool(torch.tensor([2.0, 4, 1]), decay).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tags", "classes"),
    [
        ([PRESENT, ABSENT], log((0.8 + 0.5 / 2 + 0.2 / 4) / 1.75) + log(1 - 0.3)),
        ([UNKNOWN, PRESENT], log((0.3 + 0.1 / 2 + 0.1 / 4) / 1.75)),
        ([ABSENT, ABSENT], (log(1 - 0.8) + log(1 - 0.3)) / 2),
    ],
)
def test_expand_loss_equals_a_worked_example(tags, classes):
    background = log((0.7 + 0.2 * 0.9 + 0.1 * 0.81) / 2.71)
    assert expand_loss(LOG_PROBS, torch.tensor([tags]), 0.5, 0.9).item() == pytest.approx(
        -classes - background
    )


def test_constrain_loss_equals_a_worked_example():
    target = torch.tensor([[[[1.0, 0.5, 0.1]], [[0, 0.5, 0.8]], [[0, 0, 0.1]]]])
    expected = (log(1 / 0.7) + 0.5 * log(0.5 / 0.2)) / 3
    assert constrain_loss(LOG_PROBS, target).item() == pytest.approx(expected)


def test_batch_matches_the_losses_and_gradients_of_a_reference_loop():
    expected = run_forward_backward(compute_reference_sec, *make_batch())
    torch.testing.assert_close(run_forward_backward(LOSS, *make_batch()), expected, atol=1e-4, rtol=1e-4)


def test_each_weight_scales_its_own_loss():
    unweighted = LOSS(*make_batch())
    weighted = replace(LOSS, seed_weight=2, expand_weight=3, constrain_weight=5)(*make_batch())
    expected = {
        "seed": 2 * unweighted["seed"],
        "expand": 3 * unweighted["expand"],
        "constrain": 5 * unweighted["constrain"],
    }
    torch.testing.assert_close(weighted, expected)


def test_no_seeds_and_no_crf_give_zeros_that_stay_in_the_graph():
    logits, seeds, tags, pixels = make_batch()
    loss = replace(LOSS, crf=None, constrain_weight=0)
    losses = loss(logits.requires_grad_(), seeds.fill_(UNLABELED), tags, pixels)
    assert all(losses[name].requires_grad and not losses[name].any() for name in ("seed", "constrain"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_logits_give_finite_losses_and_gradients(dtype):
    logits, *others = make_batch()
    results = run_forward_backward(LOSS, (1e4 * logits).to(dtype), *others)
    assert all(result.isfinite().all() for result in results.values())


def test_loss_runs_on_the_meta_device():
    shapes = [result.shape for result in run_forward_backward(LOSS, *make_batch("meta")).values()]
    assert shapes == [(3,), (3,), (3,), (3, 5, 6, 7)]


@pytest.mark.cuda
def test_cuda_equals_the_cpu():
    with torch.autocast("cuda", torch.bfloat16):
        result = run_forward_backward(LOSS, *make_batch("cuda"))
    torch.testing.assert_close(
        result, run_forward_backward(LOSS, *make_batch()), atol=1e-3, rtol=1e-3, check_device=False
    )


@pytest.mark.cuda
def test_loss_never_synchronizes_with_cuda():
    inputs = make_batch("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run_forward_backward(LOSS, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result["gradient"].any()
