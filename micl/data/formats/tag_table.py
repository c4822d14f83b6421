"""Reads a tag table in any of its layouts: `image,tags`, a row per tag, or a 0/1 column per class."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from micl.data.classes import Tags, is_missing_value, normalize_class_name
from micl.data.formats.tables import Row, read_table
from micl.data.formats.tag_columns import (
    ColumnSelector,
    TableLayout,
    make_flag_error,
    normalize_heading,
    parse_flag,
    parse_number,
)
from micl.data.formats.tag_lists import split_cells
from micl.errors import InputError
from micl.structures import ABSENT, PRESENT, UNKNOWN
from micl.utils.messages import format_list

DEFAULT_MIN_CONFIDENCE = 0.5


@dataclass(frozen=True, slots=True)
class TagRow:
    image: str
    tags: Tags
    """May include no-class names and missing-value markers, which the data source interprets."""
    location: str


def read_tag_table(
    path: Path,
    selector: ColumnSelector,
    separator: str | None = None,
    encoding: str | None = None,
    min_confidence: float | None = None,
) -> tuple[list[TagRow], list[str]]:
    """Returns the rows, of which an image may have several, and notes on how the columns were read.

    The arguments are the `data.*` config keys of the same names; see `TagTable`.
    """
    table = read_table(path, selector.score_header, encoding)
    if not table:
        raise InputError(
            f"{path} has no header with the column '{selector.image_column or 'image'}'. Start it with the "
            "line 'image,tags', or name its columns with data.image_column and data.tag_columns."
        )
    header, rows = table[0], [row for row in table[1:] if row.cells != table[0].cells]
    if not rows:
        raise InputError(f"{path} has no rows below its header. Add one for each image.")
    layout = selector.select_columns(header, rows)
    for row in rows:
        if not row[layout.image]:
            raise InputError(
                f"{row.location}: the '{header[layout.image]}' cell is empty. Fill it, or delete the row."
            )
    notes = _describe_layout(header, layout)
    if layout.flags:
        tags = _read_flag_columns(header, rows, layout.flags, notes)
    else:
        values = _read_confidence_column(header, rows, layout.confidence, min_confidence, notes)
        tags = list(map(dict.fromkeys, _read_text_columns(header, rows, layout, separator), values))
    pairs = zip(rows, tags, strict=True)
    return [TagRow(row[layout.image], row_tags, row.location) for row, row_tags in pairs], notes


def _describe_layout(header: Row, layout: TableLayout) -> list[str]:
    tag_columns = [*layout.text, *layout.flags]
    notes = [f"Tag columns: {format_list(header[column] for column in tag_columns)}."]
    used = {layout.image, layout.confidence, *tag_columns}
    if skipped := [cell for column, cell in enumerate(header.cells) if cell and column not in used]:
        notes.append(f"Skipped columns: {format_list(skipped, limit=30)}.")
    return notes


def _read_text_columns(
    header: Row, rows: Sequence[Row], layout: TableLayout, separator: str | None
) -> list[list[str]]:
    locations: dict[str, str] = {}
    row_cells = []
    for row in rows:
        cells = [row[column] for column in layout.text if row[column]]
        # R and pandas pad the unused ones of several tag columns with missing-value markers.
        row_cells.append([cell for cell in cells if not is_missing_value(cell)] or cells)
        for cell in cells:
            locations.setdefault(cell, row.location)
    image_cells = {
        (row[layout.image], cell) for row, cells in zip(rows, row_cells, strict=True) for cell in cells
    }
    is_row_per_tag = len(image_cells) > len({image for image, _ in image_cells})
    names = split_cells(locations, separator, is_row_per_tag)
    keys = {normalize_class_name(name) for cell_names in names.values() for name in cell_names}
    flags = set(map(parse_flag, keys))
    if None not in flags and flags - {UNKNOWN}:
        raise InputError(
            f"{header.location}: '{header[layout.text[0]]}' holds only {format_list(sorted(keys))}. "
            "Write class names in it, or name the column after its class."
        )
    width = max(column for column, cell in enumerate(header.cells) if cell) + 1
    row_names = []
    for row, cells in zip(rows, row_cells, strict=True):
        # Unquoted tags overflow into the cells on their right, which may also hold free-text notes.
        overflow = list(filter(None, row.cells[width:]))
        for cell in overflow:
            if max(layout.text) != width - 1 or normalize_class_name(cell) not in keys:
                raise InputError(
                    f"{row.location}: '{cell}' is in no column. Add a heading for its column, or put all of "
                    'the image\'s tags in one cell: "cat;dog".'
                )
        row_names.append([name for cell in cells for name in names[cell]] + overflow)
    return row_names


def _read_confidence_column(
    header: Row, rows: Sequence[Row], column: int | None, min_confidence: float | None, notes: list[str]
) -> list[int]:
    """Returns the value of each row's tags: PRESENT from the threshold up, ABSENT at 0, else UNKNOWN."""
    if column is None or min_confidence == 0:
        return [PRESENT] * len(rows)
    threshold = DEFAULT_MIN_CONFIDENCE if min_confidence is None else min_confidence
    is_bounded = min_confidence is None and normalize_heading(header[column]) != "count"
    values = []
    for row in rows:
        flag, number = parse_flag(row[column] or "1"), parse_number(row[column])
        if number is not None and number >= 0 and not (is_bounded and number > 1):
            values.append(PRESENT if number >= threshold else UNKNOWN if number else ABSENT)
        elif flag is not None:
            values.append(flag)
        else:
            raise InputError(
                f"{row.location}: '{header[column]}' is '{row[column]}', not a number from 0 to 1. Set "
                "data.min_confidence to the threshold on its scale, or to 0 to ignore the column."
            )
    notes.append(
        f"By the column '{header[column]}', {values.count(ABSENT):,} rows are absent tags (0), and "
        f"{values.count(UNKNOWN):,} are unknown (below data.min_confidence={threshold:g})."
    )
    return values


def _read_flag_columns(
    header: Row, rows: Sequence[Row], columns: Sequence[int], notes: list[str]
) -> list[Tags]:
    # In a column of check marks, a blank is ABSENT. In one with explicit zeros, it is a missing value.
    blank_values = {
        column: UNKNOWN if any(parse_flag(row[column]) == ABSENT for row in rows) else ABSENT
        for column in columns
    }
    tags: list[Tags] = []
    incomplete_rows = []
    for row in rows:
        if any(row.cells[len(header.cells) :]):
            raise InputError(f"{row.location} has more cells than the header. Name each column.")
        row_tags = {}
        for column, blank_value in blank_values.items():
            if (value := parse_flag(row[column]) if row[column] else blank_value) is None:
                raise make_flag_error(header, row, column)
            if value != ABSENT:
                row_tags[header[column]] = value
        if any(value == UNKNOWN and not row[column] for column, value in blank_values.items()):
            incomplete_rows.append(row)
        tags.append(row_tags)
    if incomplete_rows:
        notes.append(
            f"{len(incomplete_rows):,} rows have blanks among zeros, which count as unknown. "
            f"The first is {incomplete_rows[0].location}."
        )
    return tags
