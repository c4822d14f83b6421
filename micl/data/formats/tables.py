"""Reads the cells of a CSV, TSV or xlsx table as text, starting at its header."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from micl.data.formats.text import read_text
from micl.errors import InputError

DELIMITERS = ",;\t|\N{FULLWIDTH COMMA}"
HEADER_SEARCH_ROWS = 50

HeaderScorer = Callable[[Sequence[str]], int]
"""Scores a row as the header; 0 rules it out. The first row with the highest score is the header."""


@dataclass(frozen=True, slots=True)
class Row:
    cells: list[str]
    location: str
    """The file and line, for messages."""

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_table(path: Path, score_header: HeaderScorer, encoding: str | None = None) -> list[Row]:
    """Returns the header and the non-empty rows below it, or an empty list if there is no header."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: {suffix} files cannot be read. Save the table as .xlsx or as CSV UTF-8.")
    if suffix in (".xlsx", ".xlsm"):
        rows = _read_workbook_rows(path, score_header)
    else:
        rows = _read_csv_rows(path, score_header, encoding)
    scores = [score_header(row.cells) for row in rows[:HEADER_SEARCH_ROWS]]
    return rows[scores.index(max(scores)) :] if any(scores) else []


def _get_best_score(rows: Iterator[Row], score_header: HeaderScorer) -> int:
    return max((score_header(row.cells) for row in islice(rows, HEADER_SEARCH_ROWS)), default=0)


def _read_csv_rows(path: Path, score_header: HeaderScorer, encoding: str | None) -> list[Row]:
    text = read_text(path, encoding, "Save it as CSV UTF-8, or specify its encoding: data.encoding=cp1252.")

    def parse_rows(delimiter: str, strict: bool) -> Iterator[Row]:
        lines = io.StringIO(text.rstrip("\x1a"), newline="")
        reader, line_number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
        try:
            for raw_cells in reader:
                if any(cells := [_strip_cell(cell) for cell in raw_cells]):
                    yield Row(cells, f"{path}, line {line_number}")
                line_number = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise InputError(
                    f'{path}, line {line_number}: {error}. Check its quotation marks (").'
                ) from error

    delimiter = max(DELIMITERS, key=lambda option: _get_best_score(parse_rows(option, False), score_header))
    # Without strict parsing, an unclosed quotation mark would make all later rows part of one cell.
    return list(parse_rows(delimiter, strict=True))


def _read_workbook_rows(path: Path, score_header: HeaderScorer) -> list[Row]:
    import openpyxl

    try:
        values, formulas = (openpyxl.load_workbook(path, data_only=flag) for flag in (True, False))
    except (OSError, BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Check it, or save it again."
        ) from error

    def parse_rows(title: str) -> Iterator[Row]:
        return _parse_sheet_rows(path, values[title], formulas[title])

    scores = {sheet.title: _get_best_score(parse_rows(sheet.title), score_header) for sheet in values}
    titles = [title for title, score in scores.items() if score == max(scores.values()) > 0]
    if len(titles) > 1:
        raise InputError(f"{path}: the sheets '{titles[0]}' and '{titles[1]}' both hold a table. Keep one.")
    return list(parse_rows(titles[0])) if titles else []


def _parse_sheet_rows(path: Path, value_sheet: Any, formula_sheet: Any) -> Iterator[Row]:
    """Yields the non-empty rows of one sheet, which openpyxl loaded with and without `data_only`."""
    texts: dict[int, dict[int, str | None]] = defaultdict(dict)
    # `_cells` holds only the stored cells. The public iterators create every cell of their bounding
    # rectangle, and one formatted cell can extend that to millions.
    for (row, column), cell in value_sheet._cells.items():
        if cell.value is not None:
            texts[row][column] = _strip_cell(str(cell.value))
        elif cell.data_type == "n" and formula_sheet.cell(row, column).data_type == "f":
            texts[row][column] = None
    # Only the first cell of a merged range stores the value that is displayed across it.
    for merged in value_sheet.merged_cells.ranges:
        if text := texts[merged.min_row].get(merged.min_col):
            for row, column in merged.cells:
                texts[row][column] = text
    for row, row_texts in sorted(texts.items()):
        if None in row_texts.values():
            raise InputError(f"{path}, row {row}: a formula has no value. Save the file from a spreadsheet.")
        if width := max((column for column, text in row_texts.items() if text), default=0):
            yield Row([row_texts.get(column) or "" for column in range(1, width + 1)], f"{path}, row {row}")


def _strip_cell(cell: str) -> str:
    # Pasted text and concatenated files contain zero-width characters, which `strip` keeps.
    return cell.replace("\ufeff", "").replace("\u200b", "").strip()
