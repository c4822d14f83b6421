"""Determines which columns of a tag table hold the image, the tags and their confidence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from micl.data.classes import is_missing_value
from micl.data.formats.tables import Row
from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, UNKNOWN
from micl.utils.messages import format_list

# Headings are in the form that `normalize_heading` returns, and in order of precedence.
IMAGE_HEADINGS = (
    *("image", "images", "imagepath", "filepath", "path", "filename", "file", "imagefile", "imagename"),
    *("photo", "picture", "img", "imageid", "name", "id"),
)
TAG_HEADINGS = (
    *("tags", "tag", "labels", "label", "labelname", "labelnames", "classes", "class", "classname"),
    *("classnames", "categories", "category", "categoryname", "keywords", "choices", "choice"),
)
CONFIDENCE_HEADINGS = (
    *("confidence", "conf", "confidencescore", "probability", "prob", "score", "present", "presence"),
    "count",
)
METADATA_HEADINGS = {
    *("id", "index", "unnamed", "note", "notes", "comment", "comments", "fold", "split", "isvalid"),
    *("verified", "reviewed", "checked", "annotator", "annotationid", "leadtime", "xmin", "xmax", "ymin"),
    *("ymax", "difficult", "truncated", "occluded", "iscrowd", "isoccluded", "istruncated", "isgroupof"),
    *("isdepiction", "isinside", "confidence"),
}
"""Columns of common exports that may hold only 0 and 1, but are not classes."""
FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "x", "✓", "✔"), PRESENT),
    **dict.fromkeys(("false", "no", "n"), ABSENT),
}


@dataclass(frozen=True)
class TableLayout:
    """Column indices. Exactly one of `text` and `flags` is non-empty."""

    image: int
    text: Sequence[int] = ()
    """Columns whose cells list class names."""
    flags: Sequence[int] = ()
    """Columns that are named after a class and hold 0 or 1."""
    confidence: int | None = None


@dataclass(frozen=True)
class ColumnSelector:
    """Selects columns by the headings in `data.image_column` and `data.tag_columns`, or by the defaults."""

    image_column: str | None = None
    tag_columns: Sequence[str] = ()

    def score_header(self, cells: Sequence[str]) -> int:
        headings = [normalize_heading(cell) for cell in cells if cell]
        if len(headings) < 2 or not set(headings) & set(self._get_image_headings()):
            return 0
        tag_headings = {*TAG_HEADINGS, *map(_get_base_heading, self.tag_columns)}
        return 2 if tag_headings & set(map(_get_base_heading, headings)) else 1

    def select_columns(self, header: Row, rows: Sequence[Row]) -> TableLayout:
        headings = [normalize_heading(cell) for cell in header.cells]
        image = headings.index(next(name for name in self._get_image_headings() if name in headings))
        others = [column for column, cell in enumerate(header.cells) if cell and column != image]
        candidates = [
            column
            for column in others
            if not {headings[column], _get_base_heading(header[column])} & METADATA_HEADINGS
        ]
        if self.tag_columns:
            text = [column for name in self.tag_columns for column in _find_columns(header, others, name)]
            if any(_is_flag_column(rows, column) for column in text):
                return TableLayout(image, flags=text)
        elif not (text := _find_text_columns(header, others)):
            return TableLayout(image, flags=_find_flag_columns(header, rows, image, candidates))
        confidence_columns = (
            column for name in CONFIDENCE_HEADINGS for column in others if headings[column] == name
        )
        confidence = next((column for column in confidence_columns if column not in text), None)
        if not self.tag_columns:
            competing = [column for column in candidates if column not in (*text, confidence)]
            _check_no_flag_columns(header, rows, text, competing)
        return TableLayout(image, text=text, confidence=confidence)

    def _get_image_headings(self) -> Sequence[str]:
        return IMAGE_HEADINGS if self.image_column is None else [normalize_heading(self.image_column)]


def normalize_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def parse_number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


@lru_cache(maxsize=256)
def parse_flag(cell: str) -> int | None:
    """Returns PRESENT, ABSENT or UNKNOWN, or None if `cell` is not a flag."""
    if is_missing_value(cell):
        return UNKNOWN
    number = parse_number(cell)
    return FLAGS.get(cell.casefold()) if number is None else {1.0: PRESENT, 0.0: ABSENT}.get(number)


def make_flag_error(header: Row, row: Row, column: int) -> InputError:
    return InputError(
        f"{row.location}: '{header[column]}' is '{row[column]}'. Write 1 if the image shows the class, 0 if "
        "not, or ? if unknown. If the column is not a class, list those that are: data.tag_columns=[a,b]."
    )


def _get_base_heading(cell: str) -> str:
    """Returns the heading without its number, so that `tag 1` and `tag 2` compare equal."""
    return normalize_heading(cell).rstrip("0123456789")


def _find_columns(header: Row, columns: Sequence[int], name: str) -> list[int]:
    matches = [column for column in columns if header[column] == name] or [
        column for column in columns if normalize_heading(header[column]) == normalize_heading(name)
    ]
    if not matches:
        raise InputError(
            f"{header.location}: data.tag_columns names '{name}', but the columns beside the image are "
            f"{format_list(header[column] for column in columns)}."
        )
    return matches


def _find_text_columns(header: Row, columns: Sequence[int]) -> list[int]:
    by_heading = (
        [column for column in columns if _get_base_heading(header[column]) == name] for name in TAG_HEADINGS
    )
    groups = list(filter(None, by_heading))
    if len(groups) > 1 and _get_base_heading(header[groups[0][0]]) not in ("tags", "tag"):
        first, second = header[groups[0][0]], header[groups[1][0]]
        raise InputError(
            f"{header.location}: '{first}' and '{second}' could both hold the tags. "
            f"Select one: data.tag_columns=[{first}] or data.tag_columns=[{second}]."
        )
    return groups[0] if groups else []


def _is_flag_column(rows: Sequence[Row], column: int) -> bool:
    """Returns whether all non-empty cells are flags, and some are 0 or 1."""
    flags = {parse_flag(row[column]) for row in rows if row[column]}
    return None not in flags and bool(flags - {UNKNOWN})


def _check_no_flag_columns(
    header: Row, rows: Sequence[Row], text_columns: Sequence[int], columns: Sequence[int]
) -> None:
    """Refuses a table in which either `text_columns` or 0/1 columns among `columns` may hold the tags."""
    flag_headings = []
    for column in columns:
        flags = [parse_flag(row[column] or "0") for row in rows]
        # A few invalid cells must not hide a class column. A constant column cannot be a class.
        if PRESENT in flags and ABSENT in flags and 10 * flags.count(None) <= len(flags):
            flag_headings.append(header[column])
    text_headings = [header[column] for column in text_columns]
    # One flag beside a list of tags is an attribute of the image, such as `favorite`.
    if len(flag_headings) > (1 if normalize_heading(text_headings[0]) == "tags" else 0):
        raise _make_two_readings_error(header, text_headings, flag_headings)


def _find_flag_columns(header: Row, rows: Sequence[Row], image: int, columns: Sequence[int]) -> list[int]:
    flag_columns = []
    for column in columns:
        filled = [row for row in rows if row[column] and parse_flag(row[column]) != UNKNOWN]
        invalid = [row for row in filled if parse_flag(row[column]) is None]
        # Counts and scores repeat and include 0 or 1, unlike row numbers and sizes.
        numbers = [parse_number(row[column]) for row in filled]
        is_count = None not in numbers and len(invalid) < len(filled) > len(set(numbers))
        if not invalid:
            flag_columns.append(column)
        elif is_count or 2 * len(invalid) <= len(filled):
            raise make_flag_error(header, invalid[0], column)
    if not flag_columns:
        raise InputError(
            f"{header.location}: no column is named 'tags', and none holds 0 and 1 for a class. Select the "
            f"tag column with data.tag_columns=[NAME]. The columns are {format_list(header.cells)}."
        )
    # In `image,species,present`, the flag qualifies the row's species and is not itself a class.
    if len(flag_columns) == 1 and (text_columns := [c for c in columns if c not in flag_columns]):
        flag_heading, text_heading = header[flag_columns[0]], header[text_columns[-1]]
        has_repeated_images = len({row[image] for row in rows}) < len({tuple(row.cells) for row in rows})
        if has_repeated_images or normalize_heading(flag_heading) in CONFIDENCE_HEADINGS:
            raise _make_two_readings_error(header, [text_heading], [flag_heading])
    return flag_columns


def _make_two_readings_error(
    header: Row, text_headings: Sequence[str], flag_headings: Sequence[str]
) -> InputError:
    return InputError(
        f"{header.location}: the tags may be the names in '{text_headings[0]}', or the 0/1 columns "
        f"{format_list(flag_headings)}. Select one reading: data.tag_columns=[{','.join(text_headings)}] "
        f"or data.tag_columns=[{','.join(flag_headings)}]."
    )
