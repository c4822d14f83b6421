"""Multiple instance curriculum learning (MICL). Figure 1 of the paper."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from micl.config.components import Fraction
from micl.engine.stage import RunContext
from micl.losses.bags import BagCriterion, needs_confidences
from micl.pipelines.base import PipelineResult, RoundHook
from micl.pipelines.policies import Pairing, Policy
from micl.pipelines.roles import Detector, Initializer, Segmenter
from micl.pipelines.stage_cache import StageCache
from micl.pipelines.stage_results import load_or_compute
from micl.structures import UNLABELED, Localization, Photo, Round

SUSPECT_THRESHOLD = 0.5
"""A tag whose probability is below this is listed in `suspect_tags.csv`."""
RATED_SUSPECT_THRESHOLD = 0.9
"""The threshold under a confidence-rated loss, whose committee shifts its logits in favor of the tags."""


@dataclass(frozen=True)
class Curriculum:
    """How pseudo-boxes are selected, and for how many rounds."""

    policy: Policy
    max_rounds: PositiveInt
    """The loop ends earlier once every (image, class) pair is selected."""
    pairing: Pairing = field(default_factory=Pairing)
    last_takes_all: bool = True
    """In round `max_rounds`, pairs that the policy rejects are added with the boxes of `pairing.lead`."""
    min_confidence: Fraction = 0
    """A tag to which the initializer gives a lower probability yields neither seeds nor boxes."""

    @property
    def round_numbers(self) -> range:
        return range(1, (self.max_rounds if self.policy.iterates else 1) + 1)


@dataclass(frozen=True)
class CurriculumPipeline:
    """Runs the initializer once, then the segmenter, the policy and the detector in each round."""

    initializer: Initializer
    segmenter: Segmenter
    detector: Detector
    curriculum: Curriculum
    backbone: Any
    """The report prints its `name`."""
    loss: BagCriterion
    """The initializer's bag loss. It decides the threshold of `suspect_tags.csv`."""

    @property
    def stage_names(self) -> list[str]:
        numbers, roles = self.curriculum.round_numbers, ("segmenter", "detector")
        return ["start", *(f"round{number}/{role}" for number in numbers for role in roles)]

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        for role in (self.initializer, self.segmenter, self.detector):
            role.prepare(context, images)

    def run(self, stages: StageCache, on_round_end: RoundHook) -> PipelineResult:
        config, policy, pairing = self.curriculum, self.curriculum.policy, self.curriculum.pairing
        with stages.open_stage("start", self.initializer) as stage:
            localizations = start = load_or_compute(stage, partial(self.initializer.localize, stage))
        top_boxes = [entry.detections.top_per_class() for entry in start]
        rejected_classes = [top.labels[top.scores < config.min_confidence] for top in top_boxes]
        data = stages.context.data
        pair_count = sum(len(data.present(i)) - len(classes) for i, classes in enumerate(rejected_classes))

        rounds, segmenter_stage, detector_stage = [], None, None
        for number in config.round_numbers:
            seeds = list(map(_remove_classes, localizations, rejected_classes))
            with stages.open_stage(
                f"round{number}/segmenter", self.segmenter, config.min_confidence
            ) as stage:
                masks = load_or_compute(stage, partial(self.segmenter.segment, stage, seeds, segmenter_stage))
                segmenter_stage = stage

            takes_all = config.last_takes_all and policy.iterates and number == config.max_rounds
            with stages.open_stage(
                f"round{number}/detector", self.detector, policy, pairing, takes_all
            ) as stage:
                candidates = [
                    pairing(seed.detections, _remove_classes(mask, classes).detections)
                    for seed, mask, classes in zip(seeds, masks, rejected_classes, strict=True)
                ]
                easy = policy.select(candidates, stage.generator("policy"))
                selected = list(map(pairing.add_missing_classes, easy, candidates)) if takes_all else easy
                rounds.append(Round(localizations, masks, selected))
                trained = self.detector.fit(stage, rounds[-1], detector_stage)
                localizations = load_or_compute(stage, partial(trained.relocalize, start))
                detector_stage = stage
                on_round_end(number, trained.detect)
            if sum(len(boxes.labels.unique()) for boxes in easy) == pair_count:
                break

        threshold = RATED_SUSPECT_THRESHOLD if needs_confidences(self.loss) else SUSPECT_THRESHOLD
        suspects = [
            (image_index, label, score)
            for image_index, top in enumerate(top_boxes)
            for label, score in zip(top.labels.tolist(), top.scores.tolist(), strict=True)
            if score < threshold
        ]
        return PipelineResult(
            self.backbone.name,
            trained.architecture,
            trained.network,
            trained.detect,
            [entry.detections for entry in localizations],
            rounds,
            sorted(suspects, key=lambda suspect: suspect[2]),
        )


def _remove_classes(entry: Localization, classes: Tensor) -> Localization:
    """Returns `entry` without the boxes and seeds of `classes` (K,)."""
    if not len(classes):
        return entry
    return replace(
        entry,
        detections=entry.detections[~torch.isin(entry.detections.labels, classes)],
        labels=entry.labels.masked_fill(torch.isin(entry.labels, classes + 1), UNLABELED),
    )
