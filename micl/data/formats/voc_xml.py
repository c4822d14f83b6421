"""Reads and writes PASCAL VOC annotation files."""

import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from micl.data.annotations import AnnotatedObject, Annotation
from micl.errors import InputError

_DIFFICULT_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_annotation(path: Path) -> Annotation:
    try:
        root = ElementTree.parse(path).getroot()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML ({error}). Repair it, or save it as UTF-8.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{path} is not a VOC annotation: it starts with <{root.tag}>, not <annotation>.")
    objects = [
        _parse_object(element, f"{path}, object {index}")
        for index, element in enumerate(root.iter("object"), 1)
    ]
    return Annotation(objects, (_parse_number(root, "size/width"), _parse_number(root, "size/height")))


def format_annotation(
    file_name: str, size: tuple[int, int], names: Sequence[str], boxes: Sequence[Sequence[float]]
) -> str:
    """Returns the XML for zero-based xyxy `boxes`, rounded because some loaders accept only integers."""
    root = ElementTree.Element("annotation")
    _add_children(root, filename=file_name)
    _add_children(ElementTree.SubElement(root, "size"), width=size[0], height=size[1], depth=3)
    for name, (x1, y1, x2, y2) in zip(names, boxes, strict=True):
        element = ElementTree.SubElement(root, "object")
        _add_children(element, name=name, pose="Unspecified", truncated=0, difficult=0)
        (xmin, xmax), (ymin, ymax) = _to_pixel_range(x1, x2, size[0]), _to_pixel_range(y1, y2, size[1])
        _add_children(ElementTree.SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    ElementTree.indent(root)
    # Character references decode identically in every locale.
    return ElementTree.tostring(root, encoding="us-ascii").decode() + "\n"


def _add_children(parent: ElementTree.Element, **children: object) -> None:
    for tag, value in children.items():
        ElementTree.SubElement(parent, tag).text = str(value)


def _to_pixel_range(start: float, end: float, length: int) -> tuple[int, int]:
    """Returns the one-based first and last pixel. They differ, because readers treat equal ones as empty."""
    last = min(max(round(end), round(start) + 2), length)
    return max(min(round(start) + 1, last - 1), 1), last


def _parse_object(element: ElementTree.Element, location: str) -> AnnotatedObject:
    # `find` searches direct children only, which excludes the names and boxes of a person's <part>s.
    name = element.findtext("name", "").strip()
    if not name:
        raise InputError(f"{location} has no <name>. Add its class name.")
    difficult_text = element.findtext("difficult", "").strip()
    if (difficult := _DIFFICULT_FLAGS.get(difficult_text.lower())) is None:
        raise InputError(f"{location} ({name}): <difficult> is '{difficult_text}'. Set it to 0 or 1.")
    if (box_element := element.find("bndbox")) is None:
        return AnnotatedObject(name, difficult, None, location)
    x1, y1, x2, y2 = (_parse_number(box_element, corner) for corner in ("xmin", "ymin", "xmax", "ymax"))
    # VOC corners are one-based and inclusive. Converting a zero-size box would make it one pixel, and valid.
    is_empty = x2 < x1 or y2 < y1 or (not difficult and (x1 == x2 or y1 == y2))
    box = (x1, y1, x2, y2) if is_empty else (x1 - 1, y1 - 1, x2, y2)
    return AnnotatedObject(name, difficult, box, location)


def _parse_number(element: ElementTree.Element, path: str) -> float:
    try:
        return float(element.findtext(path, ""))
    except ValueError:
        return math.nan
