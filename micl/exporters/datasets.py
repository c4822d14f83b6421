"""Data sets for supervised training. Each data set writer fills an empty directory, images included."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import yaml

from micl.data.formats.detections import iterate_detections, write_detections
from micl.data.formats.voc_xml import format_annotation
from micl.data.images import is_plain_jpeg, open_image
from micl.exporters.annotated_images import AnnotatedImages, make_file_stems
from micl.structures import Photo
from micl.utils.files import write_text
from micl.utils.progress import track


def write_coco_json(path: Path, data: AnnotatedImages) -> None:
    """Writes the annotation file alone, with the images' own names and ids."""
    description = "Boxes predicted by micl"
    write_detections(
        path, data.images, data.classes, data.detections, data.category_ids, description=description
    )


def write_coco(directory: Path, data: AnnotatedImages) -> None:
    copies = _copy_images(data.images, directory / "images")
    image_ids = _make_integer_ids([image.id for image in copies])
    images = [replace(image, id=image_id) for image, image_id in zip(copies, image_ids, strict=True)]
    category_ids = _make_integer_ids(data.category_ids)
    write_coco_json(directory / "annotations.json", replace(data, images=images, category_ids=category_ids))


def write_voc(directory: Path, data: AnnotatedImages) -> None:
    year_directory = directory / "VOCdevkit" / "VOC2007"  # torchvision's VOCDetection requires this path.
    copies = _copy_images(data.images, year_directory / "JPEGImages")
    for image, detections in zip(copies, data.detections, strict=True):
        names = [data.classes[label] for label in detections.labels.tolist()]
        text = format_annotation(image.name, image.size, names, detections.boxes.tolist())
        write_text(year_directory / "Annotations" / f"{image.path.stem}.xml", text)
    image_list = "".join(f"{image.path.stem}\n" for image in copies)
    for split in ("train", "trainval"):
        write_text(year_directory / "ImageSets" / "Main" / f"{split}.txt", image_list)


def write_yolo(directory: Path, data: AnnotatedImages) -> None:
    copies = _copy_images(data.images, directory / "images")
    for image, detections in zip(copies, data.detections, strict=True):
        normalized = detections.boxes.double() / detections.boxes.new_tensor(image.size * 2)
        lines = (
            f"{label} {(x1 + x2) / 2:.7f} {(y1 + y2) / 2:.7f} {x2 - x1:.7f} {y2 - y1:.7f}\n"
            for label, (x1, y1, x2, y2) in zip(detections.labels.tolist(), normalized.tolist(), strict=True)
        )
        write_text(directory / "labels" / f"{image.path.stem}.txt", "".join(lines))
    config = {"train": "images", "val": "images", "nc": len(data.classes), "names": list(data.classes)}
    comment = "# These boxes are predictions. For meaningful metrics, point val at ground-truth boxes.\n"
    write_text(directory / "data.yaml", comment + yaml.safe_dump(config, sort_keys=False))


def write_voc_results(directory: Path, data: AnnotatedImages, split: str) -> None:
    """Writes the VOC evaluation server's files: space-separated fields and one-based, inclusive corners."""
    lines_by_class: list[list[str]] = [[] for _ in data.classes]
    image_stems = make_file_stems(_remove_suffixes(data.images), allow_spaces=False)
    for stem, detections in zip(image_stems, data.detections, strict=True):
        for (x1, y1, x2, y2), score, label in iterate_detections(detections):
            lines_by_class[label].append(f"{stem} {score:.9g} {x1 + 1:.9g} {y1 + 1:.9g} {x2:.9g} {y2:.9g}\n")
    file_stems = make_file_stems([f"comp4_det_{split}_{name}" for name in data.classes], allow_spaces=False)
    for stem, lines in zip(file_stems, lines_by_class, strict=True):
        write_text(directory / f"{stem}.txt", "".join(lines))


def _remove_suffixes(images: Sequence[Photo]) -> list[str]:
    return [image.name.removesuffix(PurePosixPath(image.name).suffix) for image in images]


def _copy_images(images: Sequence[Photo], directory: Path) -> list[Photo]:
    """Copies to upright JPEGs in one directory: loaders differ on EXIF, other formats and subdirectories."""
    directory.mkdir(parents=True)
    stems, copies = make_file_stems(_remove_suffixes(images)), []
    for image, stem in zip(track(images, "Copying images", len(images)), stems, strict=True):
        path = directory / f"{stem}.jpg"
        if is_plain_jpeg(image.path):
            shutil.copyfile(image.path, path)
        else:
            open_image(image.path).save(path, quality=95, subsampling=0)
        copies.append(replace(image, path=path, name=path.name))
    return copies


def _make_integer_ids(ids: Sequence[int | str]) -> Sequence[int | str]:
    """Returns `ids`, or integers from 1 if any is a string, which torchvision cannot load."""
    return ids if all(isinstance(id_, int) for id_ in ids) else range(1, len(ids) + 1)
