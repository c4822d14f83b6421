import pytest
import torch

from micl.data.cache import ArrayCache
from micl.engine.stage import RunContext, Stage
from micl.losses.bags import ConfidenceRated, CrossEntropy, NoisyOr
from micl.structures import ABSENT, PRESENT, UNKNOWN, TaggedPhotos
from micl.training.committee import build_bag_supervision
from micl.utils.devices import TrainerConfig

IMAGE_COUNT, TAG_COUNT, FALSE_COUNT = 120, 40, 8


@pytest.fixture
def stage(tmp_path):
    tags = torch.full((IMAGE_COUNT, 1), ABSENT, dtype=torch.int8)
    tags[:TAG_COUNT] = PRESENT
    data = TaggedPhotos([None] * IMAGE_COUNT, ("cat",), tags)
    return Stage(RunContext(data, 0, TrainerConfig("cpu"), ArrayCache(root=tmp_path)), tmp_path, "start")


def make_member_trainer(low_logit):
    """Members give the first `FALSE_COUNT` tags `low_logit`, the other tags 6, and untagged images -5."""

    def train_member(stage, loss, training_indices):
        assert loss == NoisyOr()

        def score_images(indices):
            assert not set(indices) & set(training_indices)
            logits = [
                low_logit if index < FALSE_COUNT else 6 if index < TAG_COUNT else -5 for index in indices
            ]
            return [torch.tensor([[logit, -20.0]]) for logit in logits]

        return score_images

    return train_member


@pytest.mark.parametrize(
    ("low_logit", "min_confidence", "is_rejected"),
    [(-9, 0.5, True), (-9, 0, False), (1, 0.5, False), (1, 0.9, True)],
)
def test_min_confidence_selects_the_rejected_tags_and_the_loss(stage, low_logit, min_confidence, is_rejected):
    loss, expected_tags = ConfidenceRated(min_confidence), stage.context.data.tags.clone()
    supervision = build_bag_supervision(stage, loss, make_member_trainer(low_logit), 7)
    expected_tags[:FALSE_COUNT] = UNKNOWN if is_rejected else PRESENT
    assert torch.equal(supervision.tags, expected_tags)
    assert supervision.loss == (loss if is_rejected else CrossEntropy())


def test_loss_without_rated_attribute_trains_no_committee(stage):
    loss = torch.nn.Identity()
    supervision = build_bag_supervision(stage, loss, None, 1)
    assert supervision.loss is loss and supervision.get_proposal_confidences(0, supervision.tags[0]) is None


def test_rated_loss_without_min_confidence_is_kept_and_receives_confidences(stage):
    loss, tags = torch.nn.Identity(), stage.context.data.tags
    loss.rated = True
    supervision = build_bag_supervision(stage, loss, make_member_trainer(1), 1)
    assert supervision.loss is loss and torch.equal(supervision.tags, tags)
    torch.testing.assert_close(
        supervision.get_proposal_confidences(0, tags[0]), torch.tensor([[1.0, -20]]).sigmoid()
    )
    assert supervision.get_proposal_confidences(TAG_COUNT, tags[TAG_COUNT]).tolist() == [[1, 1]]
