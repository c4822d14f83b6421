"""Trains the roles on tiles, while their inputs and results describe whole images.

A tag holds for an image, and not for each of its tiles. So a role scores the tiles, the tag stays PRESENT in
those that score highest, and it becomes UNKNOWN in the others. A near-square image passes through unchanged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from micl.distributed.sharding import sharded_map
from micl.engine.stage import Stage
from micl.models.tiling import merge_tile_detections
from micl.ops.boxes import box_area
from micl.ops.tiles import compute_tile_window
from micl.structures import PRESENT, UNKNOWN, UNLABELED, Detections, Localization, Photo, TaggedPhotos
from micl.training.frozen.class_maps import get_inference_batch_size
from micl.training.frozen.tiles import Tile, index_tiles, split_images

MIN_RELATIVE_TAG_SCORE = 0.5
"""A tile keeps a tag if it has this fraction of the highest score among its image's tiles."""
MIN_VISIBLE_FRACTION = 0.25
"""A tile gets a box if it shows this fraction of the box, or of the part that would fill the tile."""
MIN_RELATIVE_BOX_SCORE = 0.1
"""A merged box is dropped below this fraction of its class's top score, as off-center boxes usually are."""


@dataclass(frozen=True)
class TiledData:
    images: TaggedPhotos
    tile_indices: Sequence[range]
    """For each image, the indices of its tiles."""
    stage: Stage
    """The role's stage, with the tiles as its `context.data`."""

    @staticmethod
    def from_stage(stage: Stage) -> "TiledData":
        """Splits the training images of `stage`. Every tile starts with all tags of its image."""
        images = stage.context.data
        tiles, tile_indices = split_images(stage.context, images.photos), index_tiles(images.photos)
        tags = images.tags.repeat_interleave(torch.tensor(list(map(len, tile_indices))), 0)
        return TiledData(images, tile_indices, _replace_data(stage, replace(images, photos=tiles, tags=tags)))

    @property
    def tiles(self) -> TaggedPhotos:
        return self.stage.context.data

    @property
    def has_long_images(self) -> bool:
        return len(self.tiles) > len(self.images)

    def assign_tags(self, score_tiles: Callable[[Sequence[int]], Tensor]) -> "TiledData":
        """Narrows the tags of long images. `score_tiles` maps B tile indices to scores (B, C) from 0 up."""
        groups = [indices for indices in self.tile_indices if len(indices) > 1]
        if not groups:
            return self
        scores = sharded_map(
            f"{self.stage.name} tile tags",
            torch.no_grad()(lambda indices: list(score_tiles(indices).cpu().numpy())),
            [index for indices in groups for index in indices],
            get_inference_batch_size(self.stage.context.trainer_config.device),
        )
        grouped = torch.stack(list(map(torch.from_numpy, scores))).split(list(map(len, groups)))
        return self._narrow_tags(dict(zip(groups, grouped, strict=True)))

    def assign_tags_by_saliency(self, localizations: Sequence[Localization]) -> "TiledData":
        """Narrows the tags of long images to the tiles in which each image's saliency maps are high."""
        scores = {}
        for image_index, (indices, entry) in enumerate(zip(self.tile_indices, localizations, strict=True)):
            if len(indices) > 1:
                peaks = [self._crop_maps(entry.saliency, index).amax((1, 2)) for index in indices]
                scores[indices] = torch.zeros(len(indices), len(self.images.classes))
                scores[indices][:, self.images.present(image_index)] = torch.stack(peaks).float()
        return self._narrow_tags(scores)

    def _narrow_tags(self, scores: dict[range, Tensor]) -> "TiledData":
        tags = self.tiles.tags.clone()
        for indices, tile_scores in scores.items():
            image_tags = tags[indices.start : indices.stop]
            is_low = tile_scores < MIN_RELATIVE_TAG_SCORE * tile_scores.amax(0)
            image_tags[is_low & (image_tags == PRESENT)] = UNKNOWN
        return replace(self, stage=_replace_data(self.stage, replace(self.tiles, tags=tags)))

    def split_detections(self, detections: Sequence[Detections]) -> list[Detections]:
        """Converts each image's boxes to each tile's, clipped to the tile and in its pixels."""
        return [
            self._crop_detections(entry, index)
            for indices, entry in zip(self.tile_indices, detections, strict=True)
            for index in indices
        ]

    def split_localizations(self, localizations: Sequence[Localization]) -> list[Localization]:
        """Converts each image's localization to each tile's, for the classes that are PRESENT in the tile."""
        results = []
        for image_index, (indices, entry) in enumerate(zip(self.tile_indices, localizations, strict=True)):
            if len(indices) == 1:
                results.append(entry)
                continue
            for index in indices:
                is_present = self.tiles.tags[index, self.images.present(image_index)] == PRESENT
                results.append(
                    Localization(
                        self._crop_detections(entry.detections, index),
                        self._crop_maps(entry.labels[None], index)[0],
                        self._crop_maps(entry.saliency[is_present], index),
                    )
                )
        return results

    def merge_localizations(self, localizations: Sequence[Localization]) -> list[Localization]:
        """Converts each tile's localization to each image's."""
        return [
            localizations[indices[0]]
            if len(indices) == 1
            else self._merge_image(image_index, [localizations[index] for index in indices])
            for image_index, indices in enumerate(self.tile_indices)
        ]

    def _crop_detections(self, detections: Detections, index: int) -> Detections:
        if not isinstance(tile := self.tiles.photos[index], Tile):
            return detections
        left, top, _, _ = compute_tile_window(tile.source.size, tile.index, tile.tile_count)
        boxes, size = detections.boxes - torch.tensor([left, top] * 2), torch.tensor(tile.size)
        clipped = boxes.clamp(min=0).minimum(size.repeat(2))
        max_area = (boxes[:, 2:] - boxes[:, :2]).minimum(size).prod(1)
        is_visible = box_area(clipped) > MIN_VISIBLE_FRACTION * max_area
        is_present = self.tiles.tags[index, detections.labels] == PRESENT
        return replace(detections, boxes=clipped)[is_visible & is_present]

    def _crop_maps(self, maps: Tensor, index: int) -> Tensor:
        """Crops an image's `maps` (K, H, W) to a square for tile `index`, keeping their short side."""
        tile = self.tiles.photos[index]
        assert isinstance(tile, Tile)
        axis = _get_long_axis(tile.source)
        side = maps.shape[3 - axis]
        # In strides. A cell covers two cells of a stitched map, so its center would lie on their boundary.
        positions = tile.index + (torch.arange(side) + 0.25) * 2 / side
        return maps.index_select(axis, (positions * maps.shape[axis] / (tile.tile_count + 1)).long())

    def _merge_image(self, image_index: int, localizations: Sequence[Localization]) -> Localization:
        image_info, indices = self.images.photos[image_index], self.tile_indices[image_index]
        classes, axis = self.images.present(image_index), _get_long_axis(image_info)
        unit_detections, saliency = [], []
        for index, entry in zip(indices, localizations, strict=True):
            unit_detections.append(entry.detections.rescale(self.tiles.photos[index].size, (1, 1)))
            saliency.append(entry.saliency.new_zeros(len(classes), *entry.saliency.shape[1:]))
            saliency[-1][self.tiles.tags[index, classes] == PRESENT] = entry.saliency
        detections = merge_tile_detections(unit_detections, image_info.size)
        # Merging lowers off-center scores, but the curriculum reads a top score as the tag's confidence.
        factors = self._get_top_scores(Detections.join(unit_detections)) / self._get_top_scores(detections)
        detections = replace(detections, scores=detections.scores * factors[detections.labels])
        return Localization(
            detections.filter_by_relative_score(MIN_RELATIVE_BOX_SCORE),
            _stitch_maps([entry.labels[None] for entry in localizations], axis, UNLABELED)[0],
            _stitch_maps(saliency, axis, 0),
        )

    def _get_top_scores(self, detections: Detections) -> Tensor:
        scores = torch.zeros(len(self.images.classes))
        return scores.scatter_reduce(0, detections.labels, detections.scores, "amax")


def _replace_data(stage: Stage, data: TaggedPhotos) -> Stage:
    return replace(stage, context=replace(stage.context, data=data))


def _get_long_axis(image_info: Photo) -> int:
    """Returns the dimension of maps (K, H, W) along which the image is tiled."""
    return 2 if image_info.width > image_info.height else 1


def _stitch_maps(tile_maps: Sequence[Tensor], axis: int, minimum: int) -> Tensor:
    """Joins the tiles' square maps (K, S, S) along `axis`, with S cells per stride.

    An overlap takes the maximum. In a label map, an object therefore wins over the background, and the
    background over UNLABELED.
    """
    shape, side = list(tile_maps[0].shape), tile_maps[0].shape[axis]
    shape[axis] = (len(tile_maps) + 1) * side
    stitched = tile_maps[0].new_full(shape, minimum)
    for index, maps in enumerate(tile_maps):
        stitched.narrow(axis, index * side, 2 * side).clamp_(min=maps.repeat_interleave(2, axis))
    return stitched
