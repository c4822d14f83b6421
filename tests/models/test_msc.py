import pytest
import torch
from torch.nn.functional import pad

from micl.losses.bags import CrossEntropy
from micl.models.msc import MSCHead, compute_softmax_log_odds


@pytest.mark.parametrize("class_count", [1, 2, 20])
@pytest.mark.parametrize("std", [0.1, 5, 200])
def test_softmax_log_odds_match_a_leave_one_out_reference(class_count, std):
    torch.manual_seed(0)
    scores = (std * torch.randn(50, class_count)).requires_grad_()
    padded = pad(scores.double(), (1, 0))
    others = padded[:, None].masked_fill(torch.eye(class_count + 1, dtype=torch.bool), -torch.inf)
    expected, actual = (padded - others.logsumexp(2))[:, 1:].float(), compute_softmax_log_odds(scores)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn(50, class_count)
    gradients = (torch.autograd.grad(values, scores, weights) for values in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_class_softmax_gives_the_loss_of_wsddn_with_a_background_score_of_zero():
    torch.manual_seed(0)
    head, features = MSCHead(8, 3, class_softmax=True), 3 * torch.randn(10, 8)
    class_stream = pad(head.classification(features), (1, 0)).softmax(1)[:, 1:]
    image_scores, labels = (
        (class_stream * head.saliency(features).softmax(0)).sum(0),
        torch.tensor([1.0, 0, 1]),
    )
    logits, log_saliency = head(features)
    expected = torch.nn.functional.binary_cross_entropy(image_scores, labels, reduction="none")
    torch.testing.assert_close(CrossEntropy()(logits, labels, log_saliency), expected)
