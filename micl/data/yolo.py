"""A YOLO dataset. Training uses each image's class indices, and evaluation uses its boxes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from micl.config.components import Fraction
from micl.data.annotated_source import AnnotatedSource, AnnotatedSplit
from micl.data.annotation_files import (
    describe_unannotated_images,
    group_by_split,
    list_annotation_files,
    pair_annotation_files,
)
from micl.data.annotations import Annotation
from micl.data.formats.text import read_text
from micl.data.formats.yolo_files import YoloConfig, find_config, read_labels, resolve_path
from micl.data.listing import photo_names
from micl.data.names import resolve_image_names
from micl.data.source import AbsolutePath
from micl.errors import InputError


@dataclass(frozen=True)
class YOLO(AnnotatedSource):
    root: AbsolutePath
    """The dataset directory, or its config file, such as `data.yaml` or `obj.data`."""
    eval_split: Literal["val", "test"] | None = "val"
    """The split to evaluate on."""
    holdout: Fraction = 0.1
    """The fraction of the images that is held out if `eval_split` is None, or is `val` and does not exist."""
    classes: tuple[str, ...] | None = None
    """The classes to learn. None: all that are present in the training split."""

    def list_unused_images(self) -> list[str]:
        used_names = {name for split in self._iterate_splits() for name in split.image_names}
        return [name for name in self._image_names if name not in used_names]

    def get_reading_notes(self) -> list[str]:
        note = f"{self.root} has no data.yaml, classes.txt or .names file, so classes are named by index."
        return super().get_reading_notes() + ([note] if self._config.class_names is None else [])

    def _read_training_split(self) -> AnnotatedSplit:
        if not (names := self._list_split_images("train")):
            raise self._make_missing_split_error("train")
        return self._read_split(names)

    def _read_evaluation_split(self) -> AnnotatedSplit | None:
        if self.eval_split is None:
            return None
        names = self._list_split_images(self.eval_split)
        if not names and self.eval_split != "val":
            raise self._make_missing_split_error(self.eval_split)
        # Ultralytics requires `val`, so the config of a dataset without one repeats `train`.
        return self._read_split(names) if names and names != self._training_split.image_names else None

    @cached_property
    def _config(self) -> YoloConfig:
        if not self.root.exists():
            raise InputError(f"data.root={self.root} does not exist. Check the path.")
        return find_config(self.root)

    @cached_property
    def _directory(self) -> Path:
        """The config's directory if it contains the training images, or else the config's `path`."""
        directory = self._config.path.parent if self._config.path else self.root
        entries = self._config.splits.get("train", [])
        if not any(resolve_path(directory, entry) for entry in entries):
            base_directory = directory / self._config.base_path.replace("\\", "/")
            if self._config.base_path and base_directory.is_dir():
                return base_directory.resolve()
        return directory

    @cached_property
    def _image_names(self) -> list[str]:
        return photo_names(self._directory)

    @cached_property
    def _labels_by_image(self) -> dict[str, str]:
        return pair_annotation_files(self._image_names, list_label_files(self._directory), self._directory)

    def _list_split_images(self, split: str) -> list[str]:
        entries = self._config.splits.get(split)
        if not self._config.splits and (self._directory / "train.txt").is_file():
            list_names = [f"{split}.txt", *(["valid.txt"] if split == "val" else [])]
            entries = [name for name in list_names if (self._directory / name).is_file()]
        elif not self._config.splits:
            return group_by_split(self._image_names, self._labels_by_image).get(split, [])
        paths = {entry: resolve_path(self._directory, entry) for entry in entries or ()}
        if any(paths.values()) and (missing := [entry for entry, path in paths.items() if path is None]):
            raise InputError(f"{self._config.path}: {split} lists {missing[0]}, which does not exist.")
        return sorted({name for path in paths.values() if path for name in self._list_images(path)})

    def _list_images(self, path: Path) -> list[str]:
        """Returns the names of the images in the directory or the list file `path`."""
        if path.is_dir():
            prefix = "" if path == self._directory else f"{path.relative_to(self._directory).as_posix()}/"
            return [name for name in self._image_names if name.startswith(prefix)]
        lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
        locations = {line: f"{path}, line {line_number}" for line_number, line in lines if line}
        return list(resolve_image_names(self._directory, locations, self._image_names).values())

    def _read_split(self, names: list[str]) -> AnnotatedSplit:
        unannotated = [name for name in names if name not in self._labels_by_image]
        if len(unannotated) == len(names):
            return AnnotatedSplit(self._directory, names, None)
        annotations = [
            read_labels(self._directory / self._labels_by_image[name], self._config)
            if name in self._labels_by_image
            else Annotation(())
            for name in names
        ]
        notes = describe_unannotated_images(unannotated, "label")
        return AnnotatedSplit(self._directory, names, annotations, notes=notes)

    def _make_missing_split_error(self, split: str) -> InputError:
        if entries := self._config.splits.get(split):
            return InputError(
                f"{self._config.path}: {split} is {', '.join(entries)}, but there are no such images under "
                f"{self._directory}. Correct the path, or move the config into the dataset directory."
            )
        return InputError(
            f"data.root={self.root} has no '{split}' split of images with YOLO label files. Set data.root to "
            "the directory that contains data.yaml, or images/ and labels/."
        )


def list_label_files(directory: Path) -> list[str]:
    return [name for name in list_annotation_files(directory, ".txt") if Path(name).name != "classes.txt"]
