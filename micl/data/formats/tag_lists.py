"""Splits the text cells of a tag table into class names."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from micl.data.classes import normalize_class_name
from micl.errors import InputError

SEMICOLONS = ";\N{FULLWIDTH SEMICOLON}\N{ARABIC SEMICOLON}"
ENUMERATION_COMMAS = "\N{IDEOGRAPHIC COMMA}\N{HALFWIDTH IDEOGRAPHIC COMMA}"
COMMAS = ",\N{FULLWIDTH COMMA}\N{ARABIC COMMA}" + ENUMERATION_COMMAS
BARS = "|\N{FULLWIDTH VERTICAL LINE}"

_SEPARATOR_PATTERNS = {";": f"[{SEMICOLONS}]", ",": f"[{COMMAS}]", "|": f"[{BARS}]", " ": r"\s"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|NULL|NUM|DIV/0|SPILL)!)")
_BRACKETS = ("[]", "()", "{}", "【】", "\uff3b\uff3d", "\uff08\uff09")
_BRACKETED = re.compile(
    "|".join(rf"\{left}([^\{left}\{right}]*)\{right}" for left, right in map(tuple, _BRACKETS))
)
_QUOTED = re.compile("'[^']*'|\"[^\"]*\"|“[^”]*”")


def split_cells(
    locations: Mapping[str, str], separator: str | None, is_row_per_tag: bool
) -> dict[str, list[str]]:
    """Maps each distinct cell to its class names, and refuses a name that may be one class or several.

    Args:
        locations: The location of each distinct cell's first occurrence, for error messages.
        separator: The string between tags. If None, semicolons and enumeration commas always separate
            tags, and commas and bars do so if each resulting name is also a tag by itself.
        is_row_per_tag: Whether the table gives some image several tags in separate rows or columns.
    """
    literals = {cell: _parse_literal(cell, location) for cell, location in locations.items()}
    names = {
        cell: _split_text(cell, separator) if literal is None else literal
        for cell, literal in literals.items()
    }
    if separator is not None:
        return names
    keys = {normalize_class_name(name) for cell_names in names.values() for name in cell_names}
    text_cells = [cell for cell, literal in literals.items() if literal is None]
    for cell in text_cells:
        names[cell] = [tag for name in names[cell] for tag in _split_name(name, keys, locations[cell])]
    if not is_row_per_tag and all(len(cell_names) <= 1 for cell_names in names.values()):
        _check_space_joined({name: locations[cell] for cell in text_cells for name in names[cell]})
    return names


def _parse_literal(cell: str, location: str) -> list[str] | None:
    """Returns the names in a JSON, Python, NumPy or R collection, or None if `cell` is not one."""
    if _SPREADSHEET_ERROR.fullmatch(cell):
        raise InputError(f"{location}: '{cell}' is a spreadsheet error, not a tag. Correct the cell.")
    if not cell.startswith(("[", "(", "{", 'c("', "set()")):
        return None
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        source = re.sub(r"np\.str_\((.*?['\"])\)", r"\1", cell.removeprefix("c"))
        try:
            # NumPy prints no commas, and Python would concatenate the adjacent strings.
            value = ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ",", source))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    return [name for name in map(str.strip, _flatten_names(value, location)) if name]


def _flatten_names(value: Any, location: str) -> Iterator[str]:
    if isinstance(value, dict):
        # Label Studio writes {"choices": [...]}, or a list of regions with "rectanglelabels" or similar.
        if not (keys := [key for key in value if re.fullmatch(r"choices|\w*labels?", str(key))]) and value:
            raise InputError(f"{location}: the cell has no 'choices' or 'labels' key. Write tags as cat;dog.")
        value = [value[key] for key in keys]
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _flatten_names(item, location)
    else:
        yield "null" if value is None else str(value)


def _split_text(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        pattern = f"[{SEMICOLONS}{ENUMERATION_COMMAS}]"
    else:
        pattern = _SEPARATOR_PATTERNS.get(separator, re.escape(separator))
    if not _BRACKETED.sub("", cell).strip(f" {SEMICOLONS}{COMMAS}"):
        cell = "\n".join(match[0][1:-1] for match in _BRACKETED.finditer(cell))
        pattern = f"[{SEMICOLONS}{COMMAS}]" if separator is None else pattern
    return _strip_names([name for line in cell.splitlines() for name in re.split(pattern, line)])


def _strip_names(names: Sequence[str]) -> list[str]:
    unquoted = (name[1:-1] if _QUOTED.fullmatch(name) else name for name in map(str.strip, names))
    return [name for name in unquoted if name not in ("", "-")]


def _split_name(name: str, keys: set[str], location: str) -> list[str]:
    """Splits `name` at commas and bars if all resulting names are in `keys`, the table's normalized tags."""
    key = normalize_class_name(name)
    if separator := re.search(f"[{COMMAS}{BARS}]", name):
        names = _strip_names(re.split(f"[{COMMAS}{BARS}]", name))
        if all(normalize_class_name(item) in keys for item in names):
            return names
    elif separator := re.search(r"[/&+・\uff0f\uff06\uff0b]|\s(?![\s/&+])", name):
        by_symbol, by_word = re.split(r" ?[/&+・] ?| and ", key), re.split(r"[\s/&+・]+", key)
        is_combination = (len(by_symbol) > 1 and keys.issuperset(by_symbol)) or all(
            word in keys or (word.isdecimal() and " " in key) for word in by_word
        )
        if not is_combination:
            return [name]
    else:
        return [name]
    raise _make_ambiguity_error(name, separator[0], location)


def _check_space_joined(locations: Mapping[str, str]) -> None:
    """Refuses multi-word names that look like combinations, in a table that joins tags in no other way.

    `dog` and `hot dog` pass. Refused are a name that starts with another (`dry`, `dry field`), one that
    contains another multi-word name, and multi-word names that are at least as numerous as their words.
    """
    words = {name: tuple(normalize_class_name(name).split()) for name in locations}
    keys = set(words.values())
    phrases = {key for key in keys if len(key) > 1}
    is_combinatorial = len(phrases) >= len({word for phrase in phrases for word in phrase})
    lengths = {len(key) for key in keys}
    for name, key in words.items():
        spans = combinations(range(len(key) + 1), 2)
        if len(key) > 1 and (
            is_combinatorial
            or any(
                key[start:end] in (keys if start == 0 else phrases)
                for start, end in spans
                if end - start < len(key) and end - start in lengths
            )
        ):
            raise _make_ambiguity_error(name, " ", locations[name])


def _make_ambiguity_error(name: str, separator: str, location: str) -> InputError:
    return InputError(
        f"{location}: '{name}' may be one class or several. Join tags with ';', or specify the separator: "
        f"data.separator='{' ' if separator.isspace() else separator}' splits it, and data.separator=';' "
        "keeps it whole."
    )
