from pathlib import Path

import pytest
import torch
import yaml

from micl.config import components
from micl.losses.bags import ConfidenceRated, CrossEntropy, GeneralizedMean, IntegratedSegmentation, NoisyOr

FORMULAS = {
    CrossEntropy(): lambda p, w: (w * p).sum(-1) / w.sum(-1),
    NoisyOr(): lambda p, w: 1 - ((1 - p) ** w).prod(-1),
    ConfidenceRated(): lambda p, w: 1 - ((1 - p) ** w).prod(-1),
    IntegratedSegmentation(): lambda p, w: 1 - 1 / (1 + (w * p / (1 - p)).sum(-1)),
    GeneralizedMean(): lambda p, w: ((w * p**5).sum(-1) / w.sum(-1)) ** (1 / 5),
}
parametrize_losses = pytest.mark.parametrize("loss", FORMULAS, ids=lambda loss: type(loss).__name__)
LABELS = torch.tensor([1.0, 0, 1, 0, 1, 1])


def make_noise(seed):
    return torch.randn(6, 7, generator=torch.Generator().manual_seed(seed))


def compute_cross_entropy(p):
    return -LABELS * p.log() - (1 - LABELS) * (1 - p).log()


def compute_gradient(losses, inputs):
    return torch.autograd.grad(losses.sum(), inputs)[0]


def test_configs_build_the_five_losses():
    files = (Path(__file__).parents[2] / "conf/loss").glob("*.yaml")
    assert {components.instantiate(yaml.safe_load(file.read_text()), "loss") for file in files} == set(
        FORMULAS
    )


@parametrize_losses
@pytest.mark.parametrize("weighted", [False, True])
def test_loss_and_gradient_match_the_reference_formula(loss, weighted):
    logits, log_weights = (2 * make_noise(0) - 2).requires_grad_(), make_noise(1).log_softmax(-1)
    weights = log_weights.exp() if weighted else torch.ones(6, 7)
    expected = compute_cross_entropy(FORMULAS[loss](logits.double().sigmoid(), weights.double())).float()
    actual = loss(logits, LABELS, log_weights if weighted else None)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradient(actual, logits), compute_gradient(expected, logits))


def test_confidences_of_one_give_milboost_exactly():
    rated = ConfidenceRated()(make_noise(0), LABELS, None, torch.ones(6, 7))
    assert torch.equal(rated, NoisyOr()(make_noise(0), LABELS))


def test_rated_loss_is_equation_10_and_autograd_gives_the_closed_form_weights():
    logits, confidences = (make_noise(0) - 2).requires_grad_(), make_noise(1).sigmoid()
    eta = torch.where(LABELS[:, None] > 0, confidences, 1).double()
    eta_bag, p = eta.amax(-1, keepdim=True), logits.detach().double().sigmoid()
    p_bag = 1 - ((1 - p) ** (eta / eta_bag**2)).prod(-1, keepdim=True)
    actual = ConfidenceRated(min_confidence=0)(logits, LABELS, None, confidences)
    torch.testing.assert_close(actual, (eta_bag[:, 0] * compute_cross_entropy(p_bag[:, 0])).float())
    weights = (LABELS[:, None] - p_bag) / (eta_bag * p_bag) * eta * p
    torch.testing.assert_close(-compute_gradient(actual, logits), weights.float())


def test_bag_below_min_confidence_is_ignored_or_treated_as_negative():
    logits, confidences = make_noise(0), torch.full((6, 7), 0.2)
    negative = NoisyOr()(logits, torch.zeros(6))
    torch.testing.assert_close(ConfidenceRated()(logits, LABELS, None, confidences), negative * (1 - LABELS))
    as_negative = ConfidenceRated(doubtful_as_negative=True)(logits, LABELS, None, confidences)
    torch.testing.assert_close(as_negative, negative * (1 - 0.2 * LABELS))


@parametrize_losses
@pytest.mark.parametrize("confidence", [0.0, 0.6, 1.0])
def test_large_bags_with_extreme_logits_have_finite_nonzero_gradients(loss, confidence):
    logits = torch.tensor([-100.0, 100, 100, -100, 100, -100])[:, None].repeat(1, 10_000)
    logits[4:, ::2] *= -1
    actual = loss(logits.requires_grad_(), LABELS, None, torch.full_like(logits, confidence))
    gradients = compute_gradient(actual, logits)
    assert actual.isfinite().all() and gradients.isfinite().all()
    assert gradients[1].sum() > 0.99
    assert gradients[0].sum() < -0.5 or (loss.rated and confidence == 0)


@parametrize_losses
def test_padding_changes_nothing_and_gets_no_gradient(loss):
    logits, saliency, confidences = (
        make_noise(0).requires_grad_(),
        make_noise(1).requires_grad_(),
        make_noise(2).sigmoid(),
    )
    padded = saliency.masked_fill(torch.arange(7) >= 4, -torch.inf).log_softmax(-1)
    actual = loss(logits, LABELS, padded, confidences)
    expected = loss(logits[:, :4], LABELS, saliency[:, :4].log_softmax(-1), confidences[:, :4])
    torch.testing.assert_close(actual, expected)
    for gradients in torch.autograd.grad(actual.sum(), [logits, saliency]):
        assert gradients.isfinite().all() and not gradients[:, 4:].any()


@parametrize_losses
def test_saliency_moves_toward_the_best_instance_of_a_positive_bag(loss):
    saliency = torch.zeros(6, 7, requires_grad=True)
    gradients = compute_gradient(loss(make_noise(0), torch.ones(6), saliency.log_softmax(-1)), saliency)
    assert torch.equal(gradients.argmin(-1), make_noise(0).argmax(-1))


@parametrize_losses
def test_loss_runs_on_the_meta_device_and_is_float32_for_bfloat16_logits(loss):
    logits = torch.empty(2, 3, 5, dtype=torch.bfloat16, device="meta")
    actual = loss(logits, torch.empty(2, 3, device="meta"), logits, logits)
    assert (actual.shape, actual.dtype) == ((2, 3), torch.float32)


@parametrize_losses
@pytest.mark.parametrize(("std", "offset"), [(2, -2), (3, -60), (1, 5), (100, 0), (0, -100), (0, 100)])
@pytest.mark.parametrize("size", [7, 10_000])
def test_closed_form_weights_match_autograd(loss, std, offset, size):
    generator = torch.Generator().manual_seed(size)
    logits = (std * torch.randn(6, size, generator=generator) + offset).clamp(-100, 100).requires_grad_()
    log_weights = torch.randn(6, size, generator=generator).masked_fill(torch.arange(size) == 3, -torch.inf)
    expected = -compute_gradient(loss(logits, torch.ones(6), log_weights), logits)
    actual = loss.positive_weights(logits.detach(), log_weights)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
