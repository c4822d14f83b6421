"""A COCO-format dataset. Training uses each image's categories, and evaluation uses its boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from micl.config.components import Fraction
from micl.data.annotated_source import AnnotatedSource, AnnotatedSplit
from micl.data.formats.coco_json import CocoFile, get_category_ids, parse_annotations, read_coco
from micl.data.names import resolve_image_names
from micl.data.source import AbsolutePath
from micl.errors import InputError
from micl.utils.messages import format_list

FILE_PATTERNS = ("annotations/instances_*.json", "*/_annotations.coco.json", "annotations/*.json", "*.json")
"""The annotation paths of COCO itself, Roboflow and other tools. The first pattern with a match is used."""


@dataclass(frozen=True)
class COCO(AnnotatedSource):
    root: AbsolutePath
    """The directory that contains the images, at any depth."""
    annotations: AbsolutePath | None = None
    """The training file. None: the only file under `root`, or the one with `train` in its path."""
    eval_annotations: AbsolutePath | None = None
    """The evaluation file. If neither file is set, the one with `val` in its path."""
    holdout: Fraction = 0.1
    """The fraction of the images that is held out if there is no evaluation file."""
    classes: tuple[str, ...] | None = None
    """The classes to learn. None: all that are present in the training file."""

    def category_ids(self, classes: Sequence[str]) -> list[int | str]:
        return get_category_ids(self._training_path, self._training_content, classes)

    def get_evaluation_coco_path(self) -> Path:
        return self._evaluation_path or self._training_path

    def _read_training_split(self) -> AnnotatedSplit:
        return self._parse_split(self._training_path, self._training_content)

    def _read_evaluation_split(self) -> AnnotatedSplit | None:
        path = self._evaluation_path
        return None if path is None else self._parse_split(path, read_coco(path))

    @cached_property
    def _training_content(self) -> CocoFile:
        return read_coco(self._training_path)

    @cached_property
    def _training_path(self) -> Path:
        if self.annotations is not None:
            return self.annotations
        all_paths = self._find_files("")
        paths = all_paths if len(all_paths) == 1 else self._find_files("train")
        if len(paths) != 1:
            names = format_list(path.name for path in all_paths) or "no JSON file"
            raise InputError(f"{self.root} contains {names}. Set data.annotations to the training file.")
        return paths[0]

    @cached_property
    def _evaluation_path(self) -> Path | None:
        if self.eval_annotations is not None or self.annotations is not None:
            return self.eval_annotations
        paths = [path for path in self._find_files("val") if path != self._training_path]
        if len(paths) > 1:
            raise InputError(
                f"{self.root} contains {format_list(path.name for path in paths)}. "
                "Set data.eval_annotations to the evaluation file."
            )
        return paths[0] if paths else None

    def _find_files(self, substring: str) -> list[Path]:
        if not self.root.is_dir():
            raise InputError(f"data.root={self.root} is not a directory. Check the path.")
        matches = (sorted(self.root.glob(pattern)) for pattern in FILE_PATTERNS)
        paths: list[Path] = next(filter(None, matches), [])
        return [path for path in paths if substring in str(path.relative_to(self.root)).lower()]

    def _parse_split(self, path: Path, content: CocoFile) -> AnnotatedSplit:
        if not (images := content["images"]) or not content.get("annotations"):
            raise InputError(f"{path} has no images or no annotations. Specify a COCO file that has both.")
        directory = self._find_image_directory(path, images[0]["file_name"])
        locations = {image["file_name"]: f"{path}, image {image['id']}" for image in images}
        names = list(resolve_image_names(directory, locations).values())
        image_ids = [image["id"] for image in images]
        return AnnotatedSplit(directory, names, parse_annotations(path, content), image_ids)

    def _find_image_directory(self, path: Path, first_name: str) -> Path:
        root, split = self.root, path.stem.removeprefix("instances_")
        file_directories = [path.parent] if path.is_relative_to(root) else []
        for directory in (root / split, root / "images" / split, *file_directories, root, root / "images"):
            if (directory / first_name).is_file() and (directory / first_name).is_relative_to(directory):
                return directory
        return root
