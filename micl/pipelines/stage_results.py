"""A stage's `result.safetensors`. It is written atomically, so it also marks the stage as finished."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from micl.distributed import collectives
from micl.engine.stage import Stage
from micl.structures import Detections, Localization
from micl.utils.files import read_tensors, write_tensors


def load_or_compute(stage: Stage, compute: Callable[[], Sequence[Localization]]) -> list[Localization]:
    """Returns the stored result of `stage`. If there is none, calls `compute` on every rank and stores it."""
    path = stage.directory / "result.safetensors"
    if not collectives.run_on_rank_zero(path.exists):
        result = compute()
        collectives.run_on_rank_zero(lambda: _write_result(path, result))
    return _read_result(path)


def _write_result(path: Path, result: Sequence[Localization]) -> None:
    detections = Detections.join([entry.detections for entry in result])
    shapes = [[len(entry.detections), *entry.labels.shape, *entry.saliency.shape] for entry in result]
    write_tensors(
        path,
        {
            "boxes": detections.boxes,
            "scores": detections.scores,
            "classes": detections.labels,
            "labels": torch.cat([entry.labels.flatten() for entry in result]),
            "saliency": torch.cat([entry.saliency.flatten() for entry in result]),
            "shapes": torch.tensor(shapes),
        },
    )


def _read_result(path: Path) -> list[Localization]:
    tensors = read_tensors(path)
    shapes = tensors["shapes"]
    columns = (tensors[name].split(shapes[:, 0].tolist()) for name in ("boxes", "scores", "classes"))
    labels = _split_maps(tensors["labels"], shapes[:, 1:3])
    saliency = _split_maps(tensors["saliency"], shapes[:, 3:])
    return list(map(Localization, map(Detections, *columns), labels, saliency))


def _split_maps(flat: Tensor, shapes: Tensor) -> list[Tensor]:
    """Splits concatenated maps into one tensor for each row of `shapes` (images, dimensions)."""
    chunks = flat.split(shapes.prod(1).tolist())
    return [chunk.view(shape) for chunk, shape in zip(chunks, shapes.tolist(), strict=True)]
