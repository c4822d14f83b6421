import re

import pytest
from PIL import Image

from micl.data.inria import Inria
from micl.errors import InputError

PERSON_FILE = """# PASCAL Annotation Version 1.00

Image filename : "Train/pos/a.png"
Image size (X x Y x C) : 60 x 40 x 3
Database : "Rh\xf4ne-Alpes"
Objects with ground truth : 2 { "PASperson" "PASperson" }

# Top left pixel co-ordinates : (0, 0)
Center point on object 1 "PASperson" (X, Y) : (7, 5)
Bounding box for object 1 "PASperson" (Xmin, Ymin) - (Xmax, Ymax) : (2, 3) - (11, 29)
Bounding box for object 2 "PASperson" (Xmin, Ymin) - (Xmax, Ymax) : (30, 1) - (59, 39)
"""
BOXES = [[2, 3, 12, 30], [30, 1, 60, 40]]


def write_dataset(root, annotation_name, content):
    for name in ("pos/a.png", "neg/b.png", "pos/a_BSE/a.pgm", annotation_name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name != annotation_name:
            Image.new("L", (60, 40)).save(root / name)
    (root / annotation_name).write_bytes(content)


def read_training_boxes(source):
    return [truth.boxes.tolist() for truth in source.truth(source.training())]


@pytest.mark.parametrize(
    "content",
    [PERSON_FILE.encode("latin-1"), PERSON_FILE.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["latin-1", "windows"],
)
def test_person_layout_gives_tags_and_zero_based_boxes(tmp_path, content):
    write_dataset(tmp_path / "Train", "annotations/a.txt", content)
    data = Inria(tmp_path).training()
    assert [image.name for image in data.photos] == ["Train/pos/a.png", "Train/neg/b.png"]
    assert (data.classes, data.tags.tolist()) == (("person",), [[1], [0]])
    assert read_training_boxes(Inria(tmp_path)) == [BOXES, []]


def test_declared_origin_is_subtracted(tmp_path):
    write_dataset(tmp_path / "Train", "annotations/a.txt", PERSON_FILE.replace("(0, 0)", "(1, 1)").encode())
    assert read_training_boxes(Inria(tmp_path))[0][0] == [1, 2, 11, 29]


def test_horses_layout_has_a_line_for_each_box(tmp_path):
    write_dataset(tmp_path, "pos/a_entires.groundtruth", b"2 3 11 29\n\n 3.0e+01\t1  59.0 39 \n")
    assert read_training_boxes(Inria(tmp_path, "horse", ".", None)) == [BOXES, []]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PERSON_FILE.replace("(2, 3) - (11, 29)", "(11, 29) - (2, 3)"), "line 10.*swapped"),
        (PERSON_FILE.replace("(2, 3)", "(2; 3)"), "line 10.*four numbers"),
        (PERSON_FILE.rpartition("Bounding")[0], "declares 2 objects"),
        ("", "has no box"),
    ],
    ids=["swapped", "malformed", "truncated", "empty"],
)
def test_invalid_boxes_are_reported_and_leave_the_tags_unchanged(tmp_path, capsys, content, message):
    write_dataset(tmp_path / "Train", "annotations/a.txt", content.encode())
    assert Inria(tmp_path).training().tags.tolist() == [[1], [0]]
    Inria(tmp_path).truth(Inria(tmp_path).training())
    assert re.search(message, capsys.readouterr().err)


def test_missing_split_is_reported(tmp_path):
    with pytest.raises(InputError, match="Test has no pos/"):
        Inria(tmp_path).evaluation()
