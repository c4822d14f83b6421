from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from micl.data.cache import ArrayCache
from micl.engine.stage import RunContext
from micl.losses.bags import ConfidenceRated, CrossEntropy
from micl.pipelines.curriculum import Curriculum, CurriculumPipeline
from micl.pipelines.policies import Agreement, DetectorOnly, Pairing, SegmenterOnly
from micl.pipelines.stage_cache import StageCache
from micl.structures import UNLABELED, Localization, Photo, TaggedPhotos
from micl.utils.devices import TrainerConfig
from tests.pipelines.intervals import get_intervals, make_detections


def make_localizations(right_edges, scores=(1, 1, 1)):
    maps = torch.ones(1, 1, dtype=torch.int16), torch.zeros(1, 1, 1, dtype=torch.uint8)
    return [
        Localization(make_detections((0, right, score, 0)), *maps)
        for right, score in zip(right_edges, scores, strict=True)
    ]


@dataclass(frozen=True)
class FakeRoles:
    """Masks span 0 to 10, and the detector finds that box in one more of the three images each round."""

    tag_probabilities: tuple = (1, 1, 1)

    def localize(self, stage):
        return make_localizations([10, 1, 1], self.tag_probabilities)

    def segment(self, stage, seeds, previous):
        stage.context.get_or_create("seeds", list).append([int(entry.labels) for entry in seeds])
        return make_localizations([10, 10, 10])

    def fit(self, stage, curriculum_round, previous):
        stage.context.get_or_create("previous stages", list).append(previous and previous.name)
        localizations = make_localizations([10, 10, 1 if stage.name.startswith("round1") else 10])
        return SimpleNamespace(
            relocalize=lambda start: localizations, detect=stage.name, architecture=None, network=None
        )


def run_curriculum(directory, curriculum, roles, loss=None, on_round_end=lambda *_: None):
    (path := directory / "image").write_bytes(b"")
    data = TaggedPhotos([Photo(path, "image", 10, 1, 1)] * 3, ("cat",), torch.ones(3, 1, dtype=torch.int8))
    context = RunContext(data, 0, TrainerConfig("cpu"), ArrayCache(root=directory))
    pipeline = CurriculumPipeline(roles, roles, roles, curriculum, SimpleNamespace(name="none"), loss)
    return context, pipeline.run(StageCache(context, directory), on_round_end)


def get_selected_right_edges(result):
    return [
        [right for boxes in entry.selected for _, right in get_intervals(boxes)] for entry in result.rounds
    ]


@pytest.mark.parametrize(
    ("curriculum", "expected"),
    [
        (Curriculum(Agreement(), 9), [[10], [10, 10], [10, 10, 10]]),
        (Curriculum(Agreement(), 2), [[10], [10, 10, 1]]),
        (Curriculum(Agreement(), 2, Pairing(lead="segmenter")), [[10], [10, 10, 10]]),
        (Curriculum(Agreement(), 2, last_takes_all=False), [[10], [10, 10]]),
        (Curriculum(DetectorOnly(), 9), [[10, 1, 1]]),
        (Curriculum(SegmenterOnly(), 9), [[10, 10, 10]]),
    ],
)
def test_rounds_continue_until_every_pair_is_selected_or_max_rounds(tmp_path, curriculum, expected):
    context, result = run_curriculum(tmp_path, curriculum, FakeRoles())
    assert get_selected_right_edges(result) == expected
    previous_stages = [None, "round1/detector", "round2/detector"][: len(expected)]
    assert context.get_or_create("previous stages", list) == previous_stages


def test_a_tag_below_min_confidence_yields_neither_seeds_nor_boxes_in_any_round(tmp_path):
    curriculum = Curriculum(Agreement(), 3, min_confidence=0.5)
    context, result = run_curriculum(tmp_path, curriculum, FakeRoles((1, 0.2, 1)))
    assert get_selected_right_edges(result) == [[10], [10], [10, 10]]
    assert context.get_or_create("seeds", list) == [[1, UNLABELED, 1]] * 3


@pytest.mark.parametrize(
    ("loss", "expected"),
    [(CrossEntropy(), [(2, 0, 0.25)]), (ConfidenceRated(), [(2, 0, 0.25), (1, 0, 0.75)])],
)
def test_suspect_tags_are_sorted_and_their_threshold_follows_the_loss(tmp_path, loss, expected):
    _, result = run_curriculum(tmp_path, Curriculum(Agreement(), 1), FakeRoles((1, 0.75, 0.25)), loss)
    assert result.suspects == expected


def test_the_round_hook_gets_each_rounds_detector(tmp_path):
    calls = []
    run_curriculum(
        tmp_path, Curriculum(Agreement(), 2), FakeRoles(), on_round_end=lambda *args: calls.append(args)
    )
    assert calls == [(1, "round1/detector"), (2, "round2/detector")]
