"""Trains a boosted sliding-window detector of one class. CR-MILBoost sections 4 and 5."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from typing import ClassVar

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

from micl.boosting.bag_sampler import BagSampler, append_flipped, match_aspect_ratio
from micl.boosting.committee import Committee, apply_confidences, compute_confidences
from micl.boosting.features import compute_features, sample_features
from micl.boosting.gradient_boosting import GradientBoosting
from micl.boosting.integrals import IntegralImages, OctaveImages, compute_finest_scale
from micl.boosting.mining import ScannedNegatives
from micl.boosting.samples import Bags, Negatives
from micl.boosting.stumps import Stumps
from micl.data.cache import ArrayCache
from micl.data.images import open_image
from micl.data.proposals import get_proposals
from micl.engine.stage import RunContext
from micl.errors import InputError
from micl.losses.bags import BagLoss, ConfidenceRated
from micl.models.sliding_window import SlidingWindowConfig, WindowDetector
from micl.pipelines.base import PipelineResult, RoundHook
from micl.pipelines.stage_cache import StageCache
from micl.proposals.proposer import Proposer
from micl.structures import ABSENT, PRESENT, Detections, Photo, TaggedPhotos
from micl.utils import progress
from micl.utils.parallel import thread_map

Windows = tuple[int, np.ndarray]
"""The index of a training image, and (N, 4) boxes in it."""

RANDOM_STREAMS = ("features", "bags", "negatives", "committee", "rebuilding", "descent")
"""Each step has its own generator, so that a result does not depend on what was fitted before it."""


@dataclass(frozen=True)
class BoostingMethod:
    loss: BagLoss
    negative_ratio: PositiveFloat = 100
    """The total weight of the negative windows, per positive bag. The paper does not give it."""
    committee_ratio: PositiveFloat = 0.001
    """The same ratio for the committee. It sets the level of its scores, and so the number of kept bags."""
    committee: Committee = field(default_factory=Committee)
    """Trained only for the confidence-rated loss."""
    rebuild_bags: bool = False
    """Resamples each bag around the windows that the committee scores highest (section 6)."""
    supervised_boxes: PositiveInt | None = None
    """Trains on this many seed boxes, each a positive sample, and on no bags."""

    def __post_init__(self) -> None:
        is_rated = isinstance(self.loss, ConfidenceRated)
        if (self.rebuild_bags or self.committee != Committee()) and not is_rated:
            raise InputError("method.rebuild_bags and method.committee.* need method=cr_milboost.")


@dataclass(frozen=True)
class NegativeSampler:
    """Samples negative windows from the images without the tag."""

    max_images: PositiveInt = 200
    """The maximum number of images that are scanned."""
    scales_per_octave: PositiveInt = 3
    sample_size: PositiveInt = 1500
    """The number of windows in each sample."""


@dataclass(frozen=True)
class BoostingPipeline:
    """It has no stages: a stopped run starts again from its cached proposals."""

    stage_names: ClassVar[Sequence[str]] = ()
    method: BoostingMethod
    seed_boxes: Sequence[Windows]
    """One ground-truth box per entry."""
    scan: SlidingWindowConfig
    bag_sampler: BagSampler
    negative_sampler: NegativeSampler
    booster: GradientBoosting
    feature_count: int
    proposer: Proposer

    def prepare(self, context: RunContext, images: Sequence[Photo]) -> None:
        """Proposals are computed on demand, for the sampled images only."""

    def run(self, stages: StageCache, on_round_end: RoundHook) -> PipelineResult:
        context, data = stages.context, stages.context.data
        detector = BoostingSession(self, data, context.cache, context.seed).fit(self.method)
        detect = partial(_detect_images, detector)
        is_tagged = (data.tags[:, 0] == PRESENT).tolist()
        detections = iter(detect(list(compress(data.photos, is_tagged))))
        pseudo_labels = [next(detections)[:1] if tagged else Detections.join([]) for tagged in is_tagged]
        box_count = min(len(self.seed_boxes), self.method.supervised_boxes or self.bag_sampler.seeded)
        supervision = (
            "supervised with {} ground-truth boxes" if self.method.supervised_boxes else "{} seed boxes"
        )
        backbone = f"gradient histograms ({supervision.format(box_count)})"
        return PipelineResult(backbone, detector.architecture, detector, detect, pseudo_labels)


def _detect_images(detector: WindowDetector, images: Sequence[Photo]) -> list[Detections]:
    detections = thread_map(lambda image_info: detector.detect([open_image(image_info.path)])[0], images)
    return list(progress.track(detections, "detecting", len(images)))


@dataclass
class BoostingSession:
    """Caches the windows, features and committees of one class and seed, for several methods to share."""

    config: BoostingPipeline
    data: TaggedPhotos
    """It has one class."""
    cache: ArrayCache
    seed: int
    _committees: dict[tuple[Committee, float], list[Stumps]] = field(default_factory=dict, init=False)

    def fit(self, method: BoostingMethod) -> WindowDetector:
        rejected_bags: list[Negatives] = []
        box_count, booster = method.supervised_boxes, self.config.booster
        bags = self.bags if box_count is None else self._build_singleton_bags(box_count)
        negatives = self._build_negatives(bags, method.negative_ratio)
        if isinstance(method.loss, ConfidenceRated):
            members = self.fit_committee(method)
            if method.rebuild_bags:
                bags = self._resample_bags(members)
            bags, rejected_bags = apply_confidences(method.loss, bags, compute_confidences(members, bags))
        with progress.progress_bar("boosting", booster.stumps) as advance:
            rng = self._create_rng("descent")
            stumps = booster.fit(method.loss, bags, negatives, rng, rejected_bags, advance)
        return WindowDetector(self.config.scan, self.features, stumps)

    def fit_committee(self, method: BoostingMethod) -> list[Stumps]:
        committee, ratio = key = method.committee, method.committee_ratio
        if key not in self._committees:
            negatives, rng = self._build_negatives(self.bags, ratio), self._create_rng("committee")
            with progress.progress_bar("committee", committee.total_stumps) as advance:
                self._committees[key] = committee.fit(self.config.booster, self.bags, negatives, rng, advance)
        return self._committees[key]

    @cached_property
    def features(self) -> np.ndarray:
        rng = self._create_rng("features")
        return sample_features(self.config.feature_count, self.config.scan.window, rng)

    @cached_property
    def windows(self) -> list[Windows]:
        """The boxes of each bag: first the bags of proposals, then the seeded bags."""
        sampler, rng = self.config.bag_sampler, self._create_rng("bags", len(self.data))
        seeded = []
        for index, box in self._reshape_seed_boxes(sampler.seeded):
            jittered = sampler.jitter_boxes(
                box, sampler.seeded_windows - 1, self.data.photos[index].size, rng
            )
            seeded.append((index, np.concatenate([box, jittered])))
        if not (windows := [*self._sample_proposal_windows(), *seeded]):
            raise self._make_window_size_error("No tagged image has a proposal of the shape and size of")
        return windows

    @cached_property
    def bags(self) -> Bags:
        return self._build_bags(self.windows)

    @cached_property
    def _negative_pyramids(self) -> IntegralImages:
        sampler = self.config.negative_sampler

        def build_pyramid(index: int) -> IntegralImages:
            phase = self._create_rng("negatives", index).random()
            return self._load_octaves(index).build_pyramid(
                self.config.scan.window, sampler.scales_per_octave, phase
            )

        rng = self._create_rng("negatives", len(self.data))
        indices = self._sample_images(ABSENT, sampler.max_images, rng)
        pyramids = list(progress.track(thread_map(build_pyramid, indices), "negatives", len(indices)))
        if not any(len(pyramid.grids) for pyramid in pyramids):
            raise self._make_window_size_error("No image without the tag is larger than")
        return IntegralImages.join(pyramids)

    def _sample_proposal_windows(self) -> list[Windows]:
        sampler, scan = self.config.bag_sampler, self.config.scan

        def sample_bag(index: int) -> np.ndarray | None:
            image_info = self.data.photos[index]
            proposals = get_proposals(image_info, self.config.proposer, self.cache).numpy()
            min_size = np.array(scan.window) * compute_finest_scale(image_info.size, scan.max_pixels)
            rng = self._create_rng("bags", index)
            return sampler.sample_bag(proposals, min_size, image_info.size, rng)

        rng = self._create_rng("bags", len(self.data) + 1)
        indices = self._sample_images(PRESENT, sampler.max_images, rng)
        bags = list(progress.track(thread_map(sample_bag, indices), "proposals", len(indices)))
        if empty_count := sum(boxes is None for boxes in bags):
            progress.log_info(
                f"{empty_count} of {len(indices)} tagged images have no proposal that fits the window."
            )
        return [(index, boxes) for index, boxes in zip(indices, bags, strict=True) if boxes is not None]

    def _build_negatives(self, bags: Bags, ratio: float) -> ScannedNegatives:
        window, sample_size = self.config.scan.window, self.config.negative_sampler.sample_size
        return ScannedNegatives(
            self._negative_pyramids, window, self.features, sample_size, ratio * len(bags.rows)
        )

    def _build_singleton_bags(self, box_count: int) -> Bags:
        levels = self._compute_levels(self._reshape_seed_boxes(box_count))
        return Bags.from_sizes(levels, [1] * len(levels))

    def _resample_bags(self, members: Sequence[Stumps]) -> Bags:
        # Confidences round to 1 where the summed scores still differ.
        scores = torch.stack([self.bags.compute_scores(member) for member in members]).sum(0)
        sampler, rng, windows = self.config.bag_sampler, self._create_rng("rebuilding"), []
        for (index, boxes), bag_scores in zip(self.windows, scores, strict=True):
            max_over_flips = bag_scores[: 2 * len(boxes)].view(2, -1).amax(0).numpy()
            windows.append(
                (index, sampler.resample_bag(boxes, max_over_flips, self.data.photos[index].size, rng))
            )
        return self._build_bags(windows)

    def _build_bags(self, windows: Sequence[Windows]) -> Bags:
        return Bags.from_sizes(self._compute_levels(windows), [2 * len(boxes) for _, boxes in windows])

    def _compute_levels(self, windows: Sequence[Windows]) -> np.ndarray:
        """Returns the quantized features (rows, features) of each entry's boxes, then of their flips."""
        offsets = np.cumsum([0, *(2 * len(boxes) for _, boxes in windows)])
        levels = np.empty((offsets[-1], self.config.feature_count), np.uint8)

        def fill_rows(entry_index: int) -> None:
            index, boxes = windows[entry_index]
            integrals = self._load_octaves(index).build_window_integrals(
                append_flipped(boxes), self.config.scan.window
            )
            rows = levels[offsets[entry_index] :]
            compute_features(integrals, integrals.grids[:, 0].copy(), self.features, rows)

        list(progress.track(thread_map(fill_rows, range(len(windows))), "features", len(windows)))
        return levels

    def _reshape_seed_boxes(self, count: int) -> list[Windows]:
        return [
            (index, match_aspect_ratio(box, self.config.scan.window, self.data.photos[index].size))
            for index, box in self.config.seed_boxes[:count]
        ]

    def _sample_images(self, tag: int, count: int, rng: np.random.Generator) -> list[int]:
        return sorted(rng.permutation(np.flatnonzero(self.data.tags[:, 0] == tag))[:count].tolist())

    def _load_octaves(self, index: int) -> OctaveImages:
        return OctaveImages(open_image(self.data.photos[index].path), self.config.scan.max_pixels)

    def _create_rng(self, stream: str, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, RANDOM_STREAMS.index(stream), *keys])

    def _make_window_size_error(self, prefix: str) -> InputError:
        width, height = self.config.scan.window
        return InputError(f"{prefix} the window, {width} x {height}. Set a smaller scan.window=[W,H].")
