"""`data.boxes`: ground truth that is stored separately from the tags, in COCO, VOC or YOLO format."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from micl.data.annotation_files import list_annotation_files, pair_annotation_files
from micl.data.annotations import Annotation
from micl.data.formats.coco_json import parse_annotations, read_coco
from micl.data.formats.voc_xml import read_annotation
from micl.data.formats.yolo_files import CONFIG_SUFFIXES, YoloConfig, find_config, read_labels
from micl.data.ground_truth import build_ground_truth
from micl.data.names import NameIndex
from micl.data.yolo import list_label_files
from micl.errors import InputError
from micl.structures import TaggedPhotos
from micl.truth import Truth


def read_ground_truth(
    path: Path, data: TaggedPhotos, all_image_names: Collection[str]
) -> list[Truth | None] | None:
    """Returns `build_ground_truth` of the annotations at `path`.

    `all_image_names` includes the source's other split, whose files must not be matched to images of `data`.
    """
    if path.is_dir() or path.suffix.lower() in CONFIG_SUFFIXES:
        annotations = _read_directory(path, data, all_image_names)
    else:
        annotations = _read_coco_file(path, data)
    return build_ground_truth(data, [annotations.get(image.name) for image in data.photos])


def _read_coco_file(path: Path, data: TaggedPhotos) -> Mapping[str, Annotation]:
    content = read_coco(path)
    file_names = (image["file_name"] for image in content["images"])
    annotations = dict(zip(file_names, parse_annotations(path, content), strict=True))
    matches = NameIndex(annotations).find_names({image.name: str(path) for image in data.photos})
    return {name: annotations[match] for name, match in matches.items() if match is not None}


def _read_directory(
    path: Path, data: TaggedPhotos, all_image_names: Collection[str]
) -> Mapping[str, Annotation]:
    directory = path if path.is_dir() else path.parent
    read_file: Callable[[Path], Annotation] = read_annotation
    xml_names = list_annotation_files(directory, ".xml") if path.is_dir() else []
    if not (pairs := pair_annotation_files(all_image_names, xml_names, directory)) and (
        pairs := pair_annotation_files(all_image_names, list_label_files(directory), directory)
    ):
        read_file = partial(read_labels, config=_find_yolo_config(path, data.classes))
    annotations = {}
    for name in (image.name for image in data.photos if image.name in pairs):
        try:
            annotations[name] = read_file(directory / pairs[name])
        except InputError as error:  # The tags do not depend on this file, so training continues.
            annotations[name] = Annotation((), error=str(error))
    return annotations


def _find_yolo_config(path: Path, classes: Collection[str]) -> YoloConfig:
    if (config := find_config(path)).class_names is not None or all(name.isdecimal() for name in classes):
        return config
    raise InputError(
        f"data.boxes={path} contains YOLO labels, but no file names their classes. "
        "Add a classes.txt with one name per line, in the order of the class indices."
    )
