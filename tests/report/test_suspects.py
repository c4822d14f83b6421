import csv
from dataclasses import replace

import pytest

from micl.report.suspects import write_suspects
from tests.report.records import make_dataset


def write_and_read(directory, data, suspects):
    write_suspects(directory / "suspects.csv", data, suspects)
    with (directory / "suspects.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_rows_are_sorted_by_confidence_and_names_are_preserved(tmp_path):
    data, _ = make_dataset(tmp_path, ['a, "b"\nc', "größe"], 2)
    assert write_and_read(tmp_path, data, [(0, 0, 0.25), (1, 1, 1e-9)]) == [
        ["image", "tag", "confidence"],
        ["1.png", "größe", "1e-09"],
        ["0.png", 'a, "b"\nc', "0.25"],
    ]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1+1"])
def test_formula_is_escaped(tmp_path, name):
    data, _ = make_dataset(tmp_path, [name], 1, prefix=name)
    assert write_and_read(tmp_path, data, [(0, 0, 0.5)])[1] == [f"'{name}0.png", f"'{name}", "0.5"]


def test_file_without_suspects_has_only_an_ascii_header(tmp_path):
    write_suspects(tmp_path / "suspects.csv", make_dataset(tmp_path, ["cat"], 1)[0], [])
    assert (tmp_path / "suspects.csv").read_bytes() == b"image,tag,confidence\r\n"


def test_non_utf8_file_name_is_backslash_escaped(tmp_path):
    data, _ = make_dataset(tmp_path, ["cat"], 1)
    data = replace(data, photos=[replace(data.photos[0], name="caf\udce9.png")])
    assert write_and_read(tmp_path, data, [(0, 0, 0.5)])[1][0] == "caf\\udce9.png"
