"""Samples the windows of each bag (CR-MILBoost section 5.5.1). Boxes are (N, 4) `xyxy` arrays."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt


@dataclass(frozen=True)
class BagSampler:
    max_images: PositiveInt = 200
    """The maximum number of tagged images that become bags."""
    windows: PositiveInt = 100
    """The number of windows per bag, before their horizontal flips are added."""
    shortlist: PositiveInt = 150
    """Windows are sampled from this many top-ranked proposals.

    Lower-ranked proposals are mostly background fragments, which the paper's objectness detector would rarely
    return.
    """
    aspect_tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """The maximum relative difference between the aspect ratios of a proposal and the window."""
    seeded: NonNegativeInt = 10
    """The maximum number of seed boxes that become bags."""
    seeded_windows: PositiveInt = 5
    """The number of windows per seeded bag.

    With many, the bag probability is diluted and none is confident.
    """
    jitter: NonNegativeFloat = 0.1
    """The maximum shift and scale change of a jittered box, as a fraction of its size."""

    def sample_bag(
        self,
        proposals: np.ndarray,
        min_window_size: np.ndarray,
        image_size: tuple[int, int],
        rng: np.random.Generator,
    ) -> np.ndarray | None:
        """Samples `windows` of the `proposals` whose shape and size the sliding window can match.

        `min_window_size` and `image_size` are (width, height). If too few proposals are eligible, jittered
        copies fill the bag. Returns None if none is eligible.
        """
        extents = (proposals[:, 2:] - proposals[:, :2]) / min_window_size
        # Upsampling would blur a small positive window but no negative, and boosting would learn the blur.
        has_window_shape = abs(extents[:, 0] / extents[:, 1] - 1) <= self.aspect_tolerance
        is_eligible = has_window_shape & (extents.prod(1) >= 1)
        if not is_eligible.any():
            return None
        sampled = rng.permutation(proposals[is_eligible][: max(self.shortlist, self.windows)])[: self.windows]
        jittered = self.jitter_boxes(sampled, self.windows - len(sampled), image_size, rng)
        return np.concatenate([sampled, jittered])

    def resample_bag(
        self,
        boxes: np.ndarray,
        confidences: np.ndarray,
        image_size: tuple[int, int],
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Keeps the more confident half of `boxes`, and replaces the rest by jittering the top 5% (section
        6).
        """
        ranked = boxes[np.argsort(-confidences, kind="stable")]
        new_count = len(boxes) // 2
        jittered = self.jitter_boxes(ranked[: max(len(boxes) // 20, 1)], new_count, image_size, rng)
        return np.concatenate([ranked[: len(boxes) - new_count], jittered])

    def jitter_boxes(
        self, boxes: np.ndarray, count: int, image_size: tuple[int, int], rng: np.random.Generator
    ) -> np.ndarray:
        """Returns `count` randomly shifted and scaled copies of `boxes`, cycling through them."""
        boxes = boxes[np.arange(count) % len(boxes)]
        extents, noise = boxes[:, 2:] - boxes[:, :2], rng.uniform(-self.jitter, self.jitter, (count, 3))
        centers = boxes[:, :2] + extents * (0.5 + noise[:, :2])
        return _fit_to_image(centers, extents * np.exp(noise[:, 2:]), image_size)


def match_aspect_ratio(boxes: np.ndarray, window: tuple[int, int], image_size: tuple[int, int]) -> np.ndarray:
    """Returns boxes with the aspect ratio of `window` and the centers and areas of `boxes`.

    The results are shrunk and shifted as needed to lie inside `image_size`.
    """
    scales = np.sqrt(((boxes[:, 2:] - boxes[:, :2]) / window).prod(1, keepdims=True))
    return _fit_to_image((boxes[:, :2] + boxes[:, 2:]) / 2, scales * window, image_size)


def append_flipped(boxes: np.ndarray) -> np.ndarray:
    """Returns `boxes` followed by copies with x1 and x2 swapped, which denotes a horizontal flip."""
    return np.concatenate([boxes, boxes[:, [2, 1, 0, 3]]])


def _fit_to_image(centers: np.ndarray, extents: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    extents = extents / np.maximum((extents / image_size).max(1, keepdims=True), 1)
    corners = np.minimum(np.maximum(centers - extents / 2, 0), image_size - extents)
    return np.concatenate([corners, corners + extents], 1)
