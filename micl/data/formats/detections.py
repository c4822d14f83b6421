"""Detection files: a COCO file with scores, a COCO result list, and `detections.csv`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from micl.data.classes import index_classes, normalize_class_name
from micl.data.formats.coco_json import CocoFile, Entry, Image, get_category_ids, read_coco, xywh_to_xyxy
from micl.data.formats.text import read_text
from micl.data.ground_truth import has_same_aspect_ratio
from micl.data.names import NameIndex
from micl.errors import InputError
from micl.structures import Detections, Photo
from micl.utils.files import atomic_write, write_csv
from micl.utils.progress import log_info

CSV_COLUMNS = ("file_name", "frame", "class", "score", "x1", "y1", "x2", "y2")
MAX_COORDINATE = 1e9


@dataclass(frozen=True)
class _ImageHashes:
    image_hashes: dict[str, str] = field(default_factory=dict)


def write_detections(
    path: Path,
    images: Sequence[Photo],
    classes: Sequence[str],
    detections: Iterable[Detections | None],
    category_ids: Sequence[int | str] | None = None,
    *,
    description: str | None = None,
    image_hashes: Mapping[str, str] | None = None,
) -> None:
    """Streams detections to a COCO file.

    Args:
        detections: An entry for each of `images`. None omits the image, such as an unreadable one.
        category_ids: The id of each class. By default they count from 1.
        description: Marks the file as a data set, which `is_detections_json` does not accept.
        image_hashes: The content hash of each image by name, read once `detections` is exhausted.
    """
    ids = range(1, len(classes) + 1) if category_ids is None else category_ids
    categories = [{"id": id_, "name": name} for id_, name in zip(ids, classes, strict=True)]
    info = {} if description is None else {"description": description}  # Some pycocotools require `info`.
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    image_entries, annotation_count = [], 0
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write(f'{{"info":{encode(info)},\n"categories":{encode(categories)},\n"annotations":[')
        for image, image_detections in zip(images, detections, strict=True):
            if image_detections is None:
                continue
            image_entries.append(
                {"id": image.id, "file_name": image.name, "width": image.width, "height": image.height}
            )
            # Widths are computed in float64, so adding them back gives the same float32 corners.
            for (x1, y1, x2, y2), score, label in iterate_detections(image_detections):
                annotation_count += 1
                annotation = {
                    "id": annotation_count,
                    "image_id": image.id,
                    "category_id": ids[label],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                    "score": score,
                }
                file.write((",\n" if annotation_count > 1 else "\n") + encode(annotation))
        file.write(f'],\n"images":{encode(image_entries)}')
        file.write("}\n" if image_hashes is None else f',\n"image_hashes":{encode(image_hashes)}}}\n')


def write_detections_csv(
    path: Path, images: Sequence[Photo], classes: Sequence[str], detections: Iterable[Detections | None]
) -> None:
    """Writes a row for each box. `frame` is empty for a still image."""
    rows = (
        (image.name, None, classes[label], float(f"{score:.6g}"), *(round(value, 2) for value in box))
        for image, image_detections in zip(images, detections, strict=True)
        if image_detections is not None
        for box, score, label in iterate_detections(image_detections)
    )
    write_csv(path, [CSV_COLUMNS, *rows])


def iterate_detections(detections: Detections) -> Iterator[tuple[list[float], float, int]]:
    """Yields each xyxy box, score and label as Python numbers."""
    return zip(detections.boxes.tolist(), detections.scores.tolist(), detections.labels.tolist(), strict=True)


def is_detections_json(path: Path) -> bool:
    """Returns whether the file has the line layout of `write_detections`, and a score for each box.

    A ground-truth file does not, nor does a file of detections that another program has saved since.
    """
    with path.open(encoding="ascii", errors="replace") as file:
        header = '{"info":{},\n"categories":'
        if file.read(len(header)) != header:
            return False
        file.readline()
        if not file.readline().startswith('"annotations":['):
            return False
        if not all('"score":' in line for line in takewhile(lambda line: line[:9] != '"images":', file)):
            return False
        # Data sets that micl 0.1 exported have no description, and are recognized by their paths.
        is_in_dataset = path.name == "annotations.json" and (path.parent / "images").is_dir()
        return not is_in_dataset or file.readline().startswith('"image_hashes":')


def is_detections_csv(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(1000) == ",".join(CSV_COLUMNS) + "\n"


def read_image_hashes(path: Path) -> dict[str, str]:
    """Returns the content hashes by image name that `micl predict` recorded, if any."""
    try:
        return TypeAdapter(_ImageHashes).validate_json(read_text(path)).image_hashes
    except ValidationError as error:
        raise InputError(f"{path}: image_hashes must map file names to hashes.") from error


def read_detections(
    path: Path, images: Sequence[Photo], classes: Sequence[str], ids_from: Path | None = None
) -> list[Detections]:
    """Returns the detections of each of `images`, matched by file name and class name. Others are ignored.

    `ids_from` is the COCO file that defines the image and category ids, if `path` is a COCO result list.
    """
    if not read_text(path).lstrip().startswith("["):
        return parse_detections(path, read_coco(path), images, classes)
    if ids_from is None:
        raise InputError(
            f"{path} is a COCO result list, which has ids in place of names, and this data set has no COCO "
            "file. Set ids_from=FILE to the COCO file that defines those image and category ids."
        )
    content = read_coco(ids_from)
    # A result list states no size, so its boxes could refer to either of two different ones.
    _check_equal_sizes(ids_from, _match_images(ids_from, content, images), images)
    content["annotations"] = _read_result_list(path, content, ids_from)
    return parse_detections(path, content, images, classes)


def parse_detections(
    path: Path, content: CocoFile, images: Sequence[Photo], classes: Sequence[str]
) -> list[Detections]:
    """Like `read_detections`, given the `content` of `path`. Boxes are scaled to the size of `images`."""
    if "annotations" not in content:
        raise InputError(f"{path} has no list of annotations. Give a file that `micl predict` wrote.")
    image_entries, labels = _match_images(path, content, images), _match_categories(path, content, classes)
    rows_by_image_id, max_score = defaultdict(list), torch.finfo().max
    for index, annotation in enumerate(content["annotations"]):
        box, score = xywh_to_xyxy(annotation), annotation.get("score")
        if score is None or not abs(score) <= max_score:
            raise InputError(f"{path} annotations[{index}] has no finite score. Each detection requires one.")
        if box is None or not _is_valid_box(box):
            raise InputError(
                f"{path} annotations[{index}]: bbox is {annotation.get('bbox')}. "
                "Give x, y, width and height in pixels, with no negative width or height."
            )
        if (label := labels.get(str(annotation["category_id"]))) is not None:
            rows_by_image_id[str(annotation["image_id"])].append((*box, score, label))
    results = []
    for entry, image in zip(image_entries, images, strict=True):
        rows = torch.tensor(rows_by_image_id[str(entry["id"])], dtype=torch.float32).view(-1, 6)
        detections = Detections(rows[:, :4].clone(), rows[:, 4].clone(), rows[:, 5].long())
        results.append(_scale_to_image(detections, _get_stated_size(entry, image), image, path))
    return results


def remap_ids(
    path: Path, images: Sequence[Photo], classes: Sequence[str]
) -> tuple[list[Photo], list[int | str]]:
    """Returns `images` with the ids of the COCO file at `path`, and that file's id for each class."""
    content = read_coco(path)
    image_entries = _match_images(path, content, images)
    _check_equal_sizes(path, image_entries, images)
    remapped = [replace(image, id=entry["id"]) for image, entry in zip(images, image_entries, strict=True)]
    return remapped, get_category_ids(path, content, classes)


def _read_result_list(path: Path, id_content: CocoFile, ids_from: Path) -> list[Entry]:
    try:
        results = TypeAdapter(list[Entry]).validate_json(read_text(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(f"[{step}]" for step in first_error["loc"][:2])
        raise InputError(
            f"{path}{location}: {first_error['msg']}. Each entry of a COCO result list "
            "has image_id, category_id, bbox and score."
        ) from error
    image_ids = {str(image["id"]) for image in id_content["images"]}
    category_ids = {str(category["id"]) for category in id_content["categories"]}
    for index, result in enumerate(results):
        for key, value, valid_ids in (
            ("image_id", result["image_id"], image_ids),
            ("category_id", result["category_id"], category_ids),
        ):
            if str(value) not in valid_ids:
                raise InputError(
                    f"{path}[{index}]: {key} {value!r} is not in {ids_from}. "
                    "Set ids_from=FILE to the COCO file that defines the ids of these results."
                )
    return results


def _is_valid_box(box: Sequence[float]) -> bool:
    return all(-MAX_COORDINATE < box[i] <= box[i + 2] < MAX_COORDINATE for i in (0, 1))


def _get_stated_size(entry: Image, image: Photo) -> tuple[float, float]:
    width, height = entry.get("width"), entry.get("height")
    return (width, height) if width and height else image.size


def _describe_size_mismatch(path: Path, stated_size: tuple[float, float], image: Photo) -> str:
    return (
        f"{path} gives {image.name} as {stated_size[0]:g} x {stated_size[1]:g}, "
        f"but the upright image is {image.width} x {image.height}."
    )


def _check_equal_sizes(path: Path, image_entries: Sequence[Image], images: Sequence[Photo]) -> None:
    for entry, image in zip(image_entries, images, strict=True):
        if (stated_size := _get_stated_size(entry, image)) != image.size:
            raise InputError(
                f"{_describe_size_mismatch(path, stated_size, image)} Results that use its ids would be "
                "ambiguous in scale. Use the images that the file describes."
            )


def _scale_to_image(
    detections: Detections, stated_size: tuple[float, float], image: Photo, path: Path
) -> Detections:
    if stated_size == image.size:
        return detections
    if has_same_aspect_ratio(stated_size, image.size):
        return detections.rescale(stated_size, image.size)
    raise InputError(
        f"{_describe_size_mismatch(path, stated_size, image)} The aspect ratios differ, so it may have been "
        "cropped, padded or rotated. Predict on the images that are scored."
    )


def _match_images(path: Path, content: CocoFile, images: Sequence[Photo]) -> list[Image]:
    """Returns the entry of `content` for each of `images`."""
    entries_by_name = {entry["file_name"]: entry for entry in content["images"]}
    name_index, matches = NameIndex(entries_by_name), dict[str, Image]()
    for image in images:
        name = name_index.find_name(image.name, str(path))
        if name is None or name in matches:
            raise InputError(
                f"{path} does not list {image.name}. It must list all {len(images)} images: "
                "check that it was made from the same directory."
            )
        matches[name] = entries_by_name[name]
    return list(matches.values())


def _match_categories(path: Path, content: CocoFile, classes: Sequence[str]) -> dict[str, int]:
    """Returns the index in `classes` of each category id whose name is among them."""
    class_indices = index_classes(classes)
    labels = {
        str(category["id"]): class_indices[name]
        for category in content["categories"]
        if (name := normalize_class_name(category["name"])) in class_indices
    }
    if not labels:
        raise InputError(
            f"{path} has none of the data set's classes ({', '.join(classes)}). They are matched by name."
        )
    if missing_labels := sorted(set(class_indices.values()) - set(labels.values())):
        missing_names = ", ".join(classes[label] for label in missing_labels)
        log_info(f"{path} has no category for {missing_names}, so those classes have no detections.")
    return labels
