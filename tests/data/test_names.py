import sys

import pytest

from micl.data.names import NameIndex, match_annotation_files, resolve_image_names
from micl.errors import InputError

KNOWN = ["a.jpg", "site/a.jpg", "x/000012.png", "leaf.jpg", "leaf.JPG.jpg", "x/my cat (1).jpg", "bare"]
KNOWN += ["images/0a1b2c00-shot.jpg"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("./A.JPG", "a.jpg"),
        ("C:\\Users\\me\\Site\\a.jpg", "site/a.jpg"),
        ("site\\a", "site/a.jpg"),
        ("12", "x/000012.png"),
        ("12.0", "x/000012.png"),
        ("leaf", "leaf.jpg"),
        ("leaf.JPG", "leaf.JPG.jpg"),
        ("bare.png", "bare"),
        ("..\\..\\app\\media\\upload\\4\\0a1b2c00-shot.jpg", "images/0a1b2c00-shot.jpg"),
        ("images/1/0a1b2c00-shot.jpg", "images/0a1b2c00-shot.jpg"),
        ("/data/upload/4/9f8e7d6c-my_cat_1.jpg", "x/my cat (1).jpg"),
        ("/data/local-files/?d=x/my%20cat%20(1).jpg", "x/my cat (1).jpg"),
        ("https://example.org/site/a.jpg?size=2", "site/a.jpg"),
        ("a.png", None),
        ("12.png", None),
        ("y/000012.png", None),
        ("20240101-a.jpg", None),
    ],
)
def test_name_matches_only_the_path_that_it_refers_to(name, expected):
    assert NameIndex(KNOWN).find_name(name, "table") == expected


@pytest.mark.parametrize("name", ["images/0a1b2c00-shot.jpg", "trip/shot.jpg"])
def test_local_image_matches_its_label_studio_upload_path(name):
    upload_path = "/data/upload/4/0a1b2c00-shot.jpg"
    assert NameIndex([upload_path]).find_name(name, "table") == upload_path


def test_file_names_are_matched_only_if_no_path_matches(tmp_path):
    image_names = ["images/a.jpg", "images/b.jpg"]

    def resolve_names(*names):
        return list(resolve_image_names(tmp_path, dict.fromkeys(names, "table"), image_names).values())

    assert resolve_names("D:\\export\\a.jpg", "D:\\export\\b.jpg") == image_names
    assert resolve_names("images/a.jpg", "other/b.jpg") == ["images/a.jpg", "other/b.jpg"]
    assert resolve_names("one/a.jpg", "two/a.jpg") == ["one/a.jpg", "two/a.jpg"]


@pytest.mark.parametrize(
    "expected",
    [
        {"leaf.JPG.jpg": "leaf.JPG.xml"},
        {"leaf.jpg": "leaf.xml", "leaf.JPG.jpg": "leaf.JPG.xml"},
        {"leaf.jpg": "leaf.xml", "leaf.jpg.jpg": "leaf.jpg.xml"},
        {"leaf.jpg": None, "leaf.jpg.jpg": "leaf.jpg.xml"},
        {"a.jpg": "a.jpg.xml", "a.png": "a.png.xml"},
        {"trip/A.PNG": "a.txt"},
    ],
)
def test_annotation_file_with_equal_stem_takes_precedence(expected):
    assert match_annotation_files(expected, filter(None, expected.values()), "boxes") == expected


def test_ambiguous_name_is_refused_with_both_paths():
    with pytest.raises(InputError, match=r"line 2: '1' could be a/1\.jpg or b/1\.jpg"):
        NameIndex(["a/1.jpg", "b/1.jpg"]).find_name("1", "line 2")


@pytest.mark.parametrize("template", ["C:\\data\\{}\\0001.JPG", "{}\\1", "missing\\{}\\x\\0001.jpg"])
def test_matching_reused_file_names_executes_linearly_many_lines(template):
    def count_lines(directory_count):
        line_count = 0

        def trace_line(*_):
            nonlocal line_count
            line_count += 1
            return trace_line

        previous_trace = sys.gettrace()
        sys.settrace(trace_line)
        try:
            index = NameIndex(f"site{n}/0001.jpg" for n in range(directory_count))
            index.find_names({template.format(f"site{n}"): "table" for n in range(directory_count)})
        finally:
            sys.settrace(previous_trace)
        return line_count

    assert count_lines(400) < 4.2 * count_lines(100)
