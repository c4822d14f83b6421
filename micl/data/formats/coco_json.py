"""The COCO JSON format, for both datasets and detections."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NotRequired

from pydantic import (
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    with_config,
)
from typing_extensions import TypedDict  # pydantic rejects typing.TypedDict before Python 3.12.

from micl.data.annotations import AnnotatedObject, Annotation
from micl.data.classes import normalize_class_name
from micl.data.formats.text import read_text
from micl.errors import InputError


def _parse_length(value: Any, validate: ValidatorFunctionWrapHandler) -> float | None:
    """Treats a placeholder such as "" as no size, which only evaluation needs."""
    try:
        length: float | None = validate(value)
    except ValidationError:
        return None
    return length


class Image(TypedDict):
    id: int | str
    file_name: Annotated[str, Field(min_length=1)]
    width: NotRequired[Annotated[float | None, WrapValidator(_parse_length)]]
    height: NotRequired[Annotated[float | None, WrapValidator(_parse_length)]]


@with_config(ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True))
class Category(TypedDict):
    id: int | str
    name: Annotated[str, Field(min_length=1)]


class Entry(TypedDict):
    id: NotRequired[Any]
    image_id: int | str
    category_id: int | str
    bbox: NotRequired[Annotated[tuple[float, ...] | Any, Field(union_mode="left_to_right")]]
    """A value that is not a list of numbers is kept, so that one malformed box does not reject the file."""
    iscrowd: NotRequired[bool | None]
    score: NotRequired[float | None]


class CocoFile(TypedDict):
    images: list[Image]
    categories: list[Category]
    annotations: NotRequired[list[Entry]]


def read_coco(path: Path) -> CocoFile:
    """Reads the file, and checks that its ids are unique and resolve.

    Compare ids as strings, because tools mix 7 and "7".
    """
    try:
        content = TypeAdapter(CocoFile).validate_json(read_text(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(
            f"[{step}]" if isinstance(step, int) else f" {step}" for step in first_error["loc"][:3]
        )
        raise InputError(
            f"{path}{location}: {first_error['msg']}. A COCO file is one JSON object with the lists "
            "images (id, file_name), categories (id, name) and annotations (image_id, category_id, bbox)."
        ) from error
    image_ids = _collect_unique(path, "image id", (image["id"] for image in content["images"]))
    category_ids = _collect_unique(
        path, "category id", (category["id"] for category in content["categories"])
    )
    _collect_unique(path, "file_name", (image["file_name"] for image in content["images"]))
    for index, entry in enumerate(content.get("annotations", ())):
        for entity, value, valid_ids in (
            ("image", entry["image_id"], image_ids),
            ("category", entry["category_id"], category_ids),
        ):
            if str(value) not in valid_ids:
                raise InputError(
                    f"{path} annotations[{index}]: no {entity} has the id {value!r}. "
                    "Add it, or remove the entry."
                )
    return content


def xywh_to_xyxy(entry: Entry) -> tuple[float, ...] | None:
    """Returns the entry's box as xyxy: None if it has none, and NaN unless it is four numbers."""
    if not (box := entry.get("bbox")):
        return None
    if not isinstance(box, tuple) or len(box) != 4:
        return (math.nan,) * 4
    x, y, width, height = box
    return x, y, x + width, y + height


def parse_annotations(path: Path, content: CocoFile) -> list[Annotation]:
    """Returns the annotation of each image in `content`. A crowd is a difficult object."""
    names = {str(category["id"]): category["name"] for category in content["categories"]}
    objects = defaultdict(list)
    for index, entry in enumerate(content.get("annotations", ())):
        name, location = names[str(entry["category_id"])], f"{path} annotations[{index}]"
        objects[str(entry["image_id"])].append(
            AnnotatedObject(name, bool(entry.get("iscrowd")), xywh_to_xyxy(entry), location)
        )
    return [
        Annotation(objects[str(image["id"])], (image.get("width") or 0, image.get("height") or 0))
        for image in content["images"]
    ]


def get_category_ids(path: Path, content: CocoFile, classes: Sequence[str]) -> list[int | str]:
    """Returns the file's id of each class. Of categories with one name (Roboflow), the most used wins."""
    usage_counts = Counter(str(entry["category_id"]) for entry in content.get("annotations", ()))
    categories = sorted(content["categories"], key=lambda category: usage_counts[str(category["id"])])
    ids = {normalize_class_name(category["name"]): category["id"] for category in categories}
    for name in classes:
        if normalize_class_name(name) not in ids:
            raise InputError(f"{path} has no category named '{name}'. Add it to the file's categories.")
    return [ids[normalize_class_name(name)] for name in classes]


def _collect_unique(path: Path, key: str, values: Iterable[int | str]) -> set[str]:
    counts = Counter(map(str, values))
    for value, count in counts.items():
        if count > 1:
            raise InputError(f"{path}: the {key} '{value}' is listed {count} times. Each must be unique.")
    return set(counts)
