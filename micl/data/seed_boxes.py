"""The boxes of `micl boost seed_boxes=FILE`, the only ground truth that can enter training."""

from pathlib import Path

import numpy as np

from micl.data.classes import normalize_class_name
from micl.data.formats.coco_json import read_coco, xywh_to_xyxy
from micl.data.ground_truth import find_box_defect
from micl.data.names import NameIndex
from micl.errors import InputError
from micl.structures import ABSENT, TaggedPhotos
from micl.utils.progress import log_info


def read_seed_boxes(path: Path, data: TaggedPhotos) -> list[tuple[int, np.ndarray]]:
    """Returns the image index and the (1, 4) box of each object of the only class of `data`, in file order.

    These boxes are supervision, so an invalid one is an error.
    """
    content, (class_name,) = read_coco(path), data.classes
    category_ids = {
        str(category["id"])
        for category in content["categories"]
        if normalize_class_name(category["name"]) == normalize_class_name(class_name)
    }
    image_entries = {str(entry["id"]): entry for entry in content["images"]}
    image_indices = {image.name: index for index, image in enumerate(data.photos)}
    name_index, seeds, skipped_count = NameIndex(image_indices), [], 0
    for entry_index, entry in enumerate(content.get("annotations", ())):
        if str(entry["category_id"]) not in category_ids or entry.get("iscrowd"):
            continue
        location, image_entry = f"{path} annotations[{entry_index}]", image_entries[str(entry["image_id"])]
        if (name := name_index.find_name(image_entry["file_name"], location)) is None:
            skipped_count += 1
            continue
        image_index = image_indices[name]
        image, width, height = data.photos[image_index], image_entry.get("width"), image_entry.get("height")
        if width and height and (width, height) != image.size:
            raise InputError(
                f"{location}: the file gives {name} as {width:g} x {height:g}, but the upright image is "
                f"{image.width} x {image.height}. Annotate the training images at their own size."
            )
        if data.tags[image_index, 0] == ABSENT:
            raise InputError(
                f"{location} is a box in {name}, which is not tagged '{class_name}'. Correct the box or tag."
            )
        if defect := find_box_defect(box := xywh_to_xyxy(entry), image.size):
            raise InputError(f"{location} ({class_name}): the box {defect}. Correct or remove it.")
        seeds.append((image_index, np.array([box], dtype=np.float32)))
    if not seeds:
        raise InputError(
            f"{path} has no box of '{class_name}' in a training image. Classes are matched by name, and "
            "images by file_name."
        )
    if skipped_count:
        log_info(f"Skipped {skipped_count} boxes in {path} that are not in training images.")
    return seeds
