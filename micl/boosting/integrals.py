"""Integral images of gradient orientation maps (CR-MILBoost section 5.1), stored at every fourth pixel.

Training windows and pyramid levels are resampled by the same code. Any difference between the two would
separate positives from negatives, and boosting would learn it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from PIL import Image

from micl.ops.jit import compile_kernel

CELL_SIZE = 4
"""The cell size in pixels: the scan stride and the minimum side of a feature (sections 5.2 and 5.4)."""
ORIENTATION_COUNT = 8
REFERENCE_ASPECT_RATIO = 2
"""`max_pixels` applies up to this aspect ratio. Longer images get proportionally more pixels."""
MAX_AREA_FACTOR = 8
"""Bounds time and memory: no image is scanned at more than this multiple of `max_pixels`."""


@dataclass(frozen=True)
class IntegralImages:
    """Concatenated grids of cell corners. A window's position is the flat index of its top-left corner."""

    planes: np.ndarray
    """(ORIENTATION_COUNT + 1, T) int32.

    The last plane sums the others. Overflow cancels in rectangle sums.
    """
    grids: np.ndarray
    """(G, 3) int64: the start position, row count and column count of each grid."""
    regions: np.ndarray
    """(G, 4): the `xyxy` image region that each grid covers."""

    @staticmethod
    def join(images: Sequence["IntegralImages"]) -> "IntegralImages":
        shapes = np.concatenate([part.grids[:, 1:] for part in images])
        planes = np.concatenate([part.planes for part in images], 1)
        return IntegralImages(planes, _pack_grids(shapes), np.concatenate([part.regions for part in images]))

    def get_grid_indices(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.grids[:, 0], positions, "right") - 1

    def get_boxes(self, positions: np.ndarray, window: tuple[int, int]) -> np.ndarray:
        """Returns the float32 boxes (N, 4) of the windows at `positions` (N,)."""
        index = self.get_grid_indices(positions)
        grids, regions = self.grids[index], self.regions[index]
        cell_size = (regions[:, 2:] - regions[:, :2]) / (grids[:, :0:-1] - 1)
        cell_xy = np.stack(np.divmod(positions - grids[:, 0], grids[:, 2])[::-1], 1)
        corner = cell_xy * cell_size + regions[:, :2]
        return np.concatenate([corner, corner + cell_size * window / CELL_SIZE], 1).astype(np.float32)


def compute_finest_scale(size: tuple[int, int], max_pixels: int) -> float:
    """Returns the downscale factor, at least 1, that limits an image of `size` to `max_pixels`.

    The limit grows with the length of a long image, so that its short side keeps its resolution.
    """
    area_factor = min(max(max(size) / min(size) / REFERENCE_ASPECT_RATIO, 1), MAX_AREA_FACTOR)
    return max(math.sqrt(size[0] * size[1] / (max_pixels * area_factor)), 1)


class OctaveImages:
    """A grayscale image at its finest scale and at successive halvings, from which any scale is resampled."""

    def __init__(self, image: Image.Image, max_pixels: int) -> None:
        self.size = image.size
        self.finest_scale = compute_finest_scale(image.size, max_pixels)
        size = [max(round(side / self.finest_scale), 1) for side in image.size]
        self._gray_images = [cv2.resize(np.asarray(image.convert("L")), size, interpolation=cv2.INTER_AREA)]
        while min(size) > 1:
            size = [side // 2 for side in size]
            self._gray_images.append(cv2.resize(self._gray_images[-1], size, interpolation=cv2.INTER_AREA))

    def build_pyramid(
        self, window: tuple[int, int], scales_per_octave: int, phase: float = 0
    ) -> IntegralImages:
        """Returns one grid per scale at which `window` fits.

        `phase` offsets the scales by a fraction of a step.
        """
        size = np.array(self.size)
        steps = math.log2(min(size / window) / self.finest_scale) * scales_per_octave
        scales = self.finest_scale * 2 ** (np.arange(phase, steps + 1e-9) / scales_per_octave)[:, None]
        cells = (size / scales / CELL_SIZE + 1e-6).astype(np.int64)
        margins = (size - cells * CELL_SIZE * scales) / 2
        return self._compute_integrals(np.concatenate([margins, size - margins], 1), cells)

    def build_window_integrals(self, boxes: np.ndarray, window: tuple[int, int]) -> IntegralImages:
        """Returns one grid per box of `boxes` (N, 4), resized to `window`. A box with x2 < x1 is flipped."""
        return self._compute_integrals(boxes, np.tile(np.array(window) // CELL_SIZE, (len(boxes), 1)))

    def _compute_integrals(self, regions: np.ndarray, cells: np.ndarray) -> IntegralImages:
        grids = _pack_grids(cells[:, ::-1] + 1)
        planes = np.empty((ORIENTATION_COUNT + 1, grids[:, 1:].prod(1).sum()), np.int32)
        for region, size, start in zip(
            regions.tolist(), (cells * CELL_SIZE).tolist(), grids[:, 0], strict=True
        ):
            _integrate(self._resample(region, *size), _get_gradient_table(), planes, start)
        return IntegralImages(planes, grids, regions)

    def _resample(self, region: Sequence[float], width: int, height: int) -> np.ndarray:
        """Returns `region` resized to `width` x `height`, plus a one-pixel margin for the gradient."""
        x1, y1, x2, y2 = region
        downscale = math.sqrt(abs(x2 - x1) / width * (y2 - y1) / height) / self.finest_scale
        gray = self._gray_images[min(max(int(math.log2(downscale) + 1e-6), 0), len(self._gray_images) - 1)]
        scale_x, scale_y = gray.shape[1] / self.size[0], gray.shape[0] / self.size[1]
        dx, dy = (x2 - x1) * scale_x / width, (y2 - y1) * scale_y / height
        transform = np.array([[dx, 0, x1 * scale_x - (dx + 1) / 2], [0, dy, y1 * scale_y - (dy + 1) / 2]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(gray, transform, (width + 2, height + 2), None, flags, cv2.BORDER_REPLICATE)


def _pack_grids(shapes: np.ndarray) -> np.ndarray:
    sizes = shapes.prod(1)
    return np.ascontiguousarray(np.column_stack([sizes.cumsum() - sizes, shapes]))


@cache
def _get_gradient_table() -> np.ndarray:
    """Returns a lookup table from gradients to `rounded magnitude * ORIENTATION_COUNT + orientation`.

    The index is `(dy + 255) * 511 + dx + 255`, and orientations are unsigned.
    """
    dy, dx = np.mgrid[-255:256, -255:256]
    orientation = np.rint(np.arctan2(dy, dx) / np.pi * ORIENTATION_COUNT) % ORIENTATION_COUNT
    return (np.rint(np.hypot(dx, dy)) * ORIENTATION_COUNT + orientation).astype(np.uint16).ravel()


@compile_kernel
def _integrate(gray: np.ndarray, gradient_table: np.ndarray, planes: np.ndarray, start: int) -> None:
    rows, columns = (gray.shape[0] - 2) // CELL_SIZE, (gray.shape[1] - 2) // CELL_SIZE
    # Cell histograms accumulate down each column, which is the vertical pass of the integral image.
    sums = np.zeros(columns * ORIENTATION_COUNT, np.int32)
    keys = np.empty(columns * CELL_SIZE, np.uint32)
    for row in range(rows + 1):
        corners = start + row * (columns + 1)
        totals = planes[ORIENTATION_COUNT, corners : corners + columns + 1]
        totals[:] = 0
        for orientation in range(ORIENTATION_COUNT):
            plane_row, total = planes[orientation, corners : corners + columns + 1], 0
            for column in range(columns):
                plane_row[column] = total
                total += sums[column * ORIENTATION_COUNT + orientation]
            plane_row[columns] = total
            for column in range(columns + 1):
                totals[column] += plane_row[column]
        for y in range(row * CELL_SIZE, min(row + 1, rows) * CELL_SIZE):
            above, below, left, right = gray[y, 1:], gray[y + 2, 1:], gray[y + 1], gray[y + 1, 2:]
            for x in range(len(keys)):
                keys[x] = (np.int32(below[x]) - above[x] + 255) * 511 + np.int32(right[x]) - left[x] + 255
            for x in range(len(keys)):
                code = gradient_table[keys[x]]
                magnitude = code // ORIENTATION_COUNT
                sums[x // CELL_SIZE * ORIENTATION_COUNT + code % ORIENTATION_COUNT] += magnitude
