"""PASCAL VOC, and other datasets with a VOC XML file per image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from micl.config.components import Fraction
from micl.data.annotated_source import AnnotatedSource, AnnotatedSplit
from micl.data.annotation_files import (
    SPLIT_WORDS,
    describe_unannotated_images,
    describe_unpaired_files,
    group_by_split,
    list_annotation_files,
    pair_annotation_files,
)
from micl.data.annotations import AnnotatedObject, Annotation
from micl.data.cache import get_cache_directory
from micl.data.classes import normalize_class_name
from micl.data.formats.voc_lists import find_class_lists, read_class_lists, read_split_stems
from micl.data.formats.voc_xml import read_annotation
from micl.data.listing import SUFFIXES, photo_names
from micl.data.names import NameIndex
from micl.data.source import AbsolutePath
from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, UNKNOWN
from micl.utils.files import write_text

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


@dataclass(frozen=True)
class VOC(AnnotatedSource):
    year: int | None = 2007
    """The PASCAL VOC release, which selects the download and the form of AP. None for another dataset."""
    root: AbsolutePath | None = None
    """The dataset directory, or up to two levels above `VOC2007/`. None downloads PASCAL VOC."""
    train_split: str = "trainval"
    """A list in `ImageSets/Main`, or else `train`, `val`, `trainval` or `test`, by directory name."""
    eval_split: str | None = "test"
    classes: tuple[str, ...] | None = None
    """The classes to learn. None: all that are present in the training split."""
    holdout: Fraction = 0.0
    """The fraction of the images that is held out if `eval_split` is None, or is `val` and does not exist."""

    def list_unused_images(self) -> list[str]:
        used_names = {name for split in self._iterate_splits() for name in split.image_names}
        return [name for name in self._image_names if name not in used_names]

    def get_reading_notes(self) -> list[str]:
        return [*super().get_reading_notes(), *describe_unpaired_files(self._xml_names, self._xml_by_image)]

    def _read_training_split(self) -> AnnotatedSplit:
        return self._read_split(self.train_split)

    def _read_evaluation_split(self) -> AnnotatedSplit | None:
        is_optional = self.holdout > 0 and self.eval_split == "val"
        if self.eval_split is None or (is_optional and not self._has_split(self.eval_split)):
            return None
        return self._read_split(self.eval_split)

    def _has_training_split(self) -> bool:
        return self._has_split(self.train_split)

    def _select_classes(self) -> tuple[str, ...]:
        if not self._has_training_split() and (split := self._evaluation_split) and split.annotations is None:
            return self.classes or CLASSES
        return super()._select_classes()

    @cached_property
    def _directory(self) -> Path:
        if self.root is not None:
            return _find_dataset_directory(self.root, self.year)
        if self.year is None:
            raise InputError("data.root is required: the directory with the images and their XML files.")
        with_test = "test" in (self.train_split, self.eval_split)
        return _find_dataset_directory(_download_dataset(self.year, with_test), self.year)

    @cached_property
    def _list_directory(self) -> Path:
        return self._directory / "ImageSets" / "Main"

    @cached_property
    def _image_directory(self) -> Path:
        return path if (path := self._directory / "JPEGImages").is_dir() else self._directory

    @cached_property
    def _xml_directory(self) -> Path:
        path = self._directory / "Annotations"
        return path if path.is_dir() and self._image_directory != self._directory else self._directory

    @cached_property
    def _image_names(self) -> list[str]:
        return photo_names(self._image_directory)

    @cached_property
    def _xml_names(self) -> list[str]:
        return list_annotation_files(self._xml_directory, ".xml")

    @cached_property
    def _xml_by_image(self) -> dict[str, str]:
        return pair_annotation_files(self._image_names, self._xml_names, self._xml_directory)

    @cached_property
    def _inferred_splits(self) -> dict[str, list[str]]:
        """The image names of each split, by directory name. Empty for a dataset with lists."""
        if any(self._list_directory.glob("*.txt")):
            return {}
        if not (splits := group_by_split(self._image_names, self._xml_by_image)):
            raise InputError(
                f"data.root={self._directory} contains neither JPEGImages/ with ImageSets/Main/, nor images "
                "with XML files of the same names. Check the path."
            )
        if "train" in splits:
            is_val_evaluated = SPLIT_WORDS.get(self.eval_split or "") == "val"
            splits["trainval"] = splits["train"] + ([] if is_val_evaluated else splits.get("val", []))
        return {word: splits[name] for word, name in SPLIT_WORDS.items() if name in splits} | splits

    def _has_split(self, split: str) -> bool:
        return (
            (self._list_directory / f"{split}.txt").is_file()
            or bool(find_class_lists(self._list_directory, split))
            or split in self._inferred_splits
        )

    def _read_split(self, split: str) -> AnnotatedSplit:
        if not self._has_split(split):
            raise self._make_missing_split_error(split)
        if split in self._inferred_splits:
            stems = names = self._inferred_splits[split]
        else:
            stems = read_split_stems(self._list_directory, split)
            names = self._resolve_stems(stems, split)
        xml_names = [self._xml_by_image.get(name) for name in names]
        if split == "test" and (self.year or 0) > 2007 and not all(xml_names):
            # The annotations are withheld. Some images have a file for another task, which omits objects.
            return AnnotatedSplit(self._image_directory, names, None)
        annotations = [
            read_annotation(self._xml_directory / xml_name) if xml_name else Annotation(())
            for xml_name in xml_names
        ]
        annotations = _add_class_list_tags(annotations, stems, self._list_directory, split)
        unannotated = [
            name
            for name, xml_name, annotation in zip(names, xml_names, annotations, strict=True)
            if xml_name is None and not annotation.objects
        ]
        if len(unannotated) == len(names):
            return AnnotatedSplit(self._image_directory, names, None)
        notes = describe_unannotated_images(unannotated, "XML")
        return AnnotatedSplit(self._image_directory, names, annotations, notes=notes)

    def _resolve_stems(self, stems: Sequence[str], split: str) -> list[str]:
        """Returns each stem's image name. A missing image gets `.jpg`, and is reported when it is opened."""
        known_names, index = set(self._image_names), NameIndex(self._image_names)
        suffixes = [spelling for suffix in SUFFIXES for spelling in (suffix, suffix.upper())]
        location = str(self._list_directory / f"{split}.txt")
        return [
            next((stem + suffix for suffix in suffixes if stem + suffix in known_names), None)
            or index.find_name(stem, location)
            or f"{stem}.jpg"
            for stem in stems
        ]

    def _make_missing_split_error(self, split: str) -> InputError:
        listed = {path.stem.rpartition("_")[2] for path in self._list_directory.glob("*.txt")}
        existing = sorted(listed | (self._inferred_splits.keys() & {"train", "val", "test"}))
        required = self._list_directory / f"{split}.txt" if listed else "a directory with that name"
        return InputError(
            f"The split '{split}' needs {required}. Set data.train_split and data.eval_split to existing "
            f"splits ({', '.join(existing)}), or data.eval_split=null to skip evaluation."
        )


def _find_dataset_directory(root: Path, year: int | None) -> Path:
    if not root.is_dir():
        raise InputError(f"data.root={root} does not exist, or is not a directory. Check the path.")
    if year is not None:
        name = f"VOC{year}"
        for directory in (root / name, root / "VOCdevkit" / name, root, *sorted(root.glob(f"*/{name}"))):
            if (directory / "JPEGImages").is_dir():
                return directory
    # Reading a nested dataset as a flat directory would ignore its lists, and so train on its test images.
    nested = [path.parent for pattern in ("*/ImageSets", "*/*/ImageSets") for path in root.glob(pattern)]
    if nested and not (root / "JPEGImages").is_dir():
        raise InputError(
            f"data.root={root} has no {f'VOC{year}/' if year else ''}JPEGImages, but contains "
            f"{min(nested)}. To use that dataset, set data.root to it."
        )
    return root


def _add_class_list_tags(
    annotations: list[Annotation], stems: Sequence[str], list_directory: Path, split: str
) -> list[Annotation]:
    """Adds an object without a box for each tag that is only in a class list.

    A list is used only if it tags an image that has no XML objects. Otherwise it merely repeats the XML
    files, as in PASCAL VOC, and may be out of date.
    """
    empty_stems = [
        stem for stem, annotation in zip(stems, annotations, strict=True) if not annotation.objects
    ]
    if not empty_stems:
        return annotations
    objects = [list(annotation.objects) for annotation in annotations]
    for class_name, tags in read_class_lists(list_directory, split).items():
        if not any(tags.get(stem) == PRESENT for stem in empty_stems):
            continue
        default = UNKNOWN if ABSENT in tags.values() else ABSENT  # Some lists name only the positive images.
        key, location = normalize_class_name(class_name), str(list_directory / f"{class_name}_{split}.txt")
        for stem, image_objects in zip(stems, objects, strict=True):
            value = tags.get(stem, default)
            if value != ABSENT and all(normalize_class_name(other.name) != key for other in image_objects):
                image_objects.append(AnnotatedObject(class_name, value == UNKNOWN, None, location))
    return [replace(old, objects=new) for old, new in zip(annotations, objects, strict=True)]


def _download_dataset(year: int, with_test: bool) -> Path:
    from torchvision.datasets import VOCDetection

    if with_test and year != 2007:
        raise InputError(
            f"The test images of VOC{year} require an account at the VOC evaluation server. "
            "Extract them with the others and set data.root, or set data.eval_split=val."
        )
    root = get_cache_directory() / "datasets"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"VOC{year}.lock"):
        for archive in ("trainval", "test") if with_test else ("trainval",):
            # Without a marker file, torchvision would extract the archive again on every run.
            if not (marker := root / f"VOC{year}-{archive}.done").exists():
                try:
                    VOCDetection(root, str(year), archive, download=True)
                except (OSError, RuntimeError, ValueError) as error:
                    raise InputError(
                        f"VOC{year} could not be downloaded ({error}). Retry, or extract it manually "
                        f"and set data.root to the directory that contains VOC{year}/."
                    ) from error
                write_text(marker, "")
    return root
