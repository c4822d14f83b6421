import json
from pathlib import Path

import pytest
import torch

from micl.data.formats.detections import is_detections_json, read_detections, write_detections
from micl.errors import InputError
from micl.structures import Detections, Photo

IMAGES = [Photo(Path(name), name, 500, 400, n) for n, name in enumerate(["a.jpg", '="b".jpg', "c.jpg"], 1)]
CLASSES = ("cat", "<script>")
FORMAT_1_OUTPUT = """{"info":{},
"categories":[{"id":1,"name":"cat"}],
"annotations":[
{"id":1,"image_id":1,"category_id":1,"bbox":[1.0,2.0,3.0,4.0],"area":12.0,"iscrowd":0,"score":0.5}],
"images":[{"id":1,"file_name":"a.jpg","width":500,"height":400}]}
"""


@pytest.fixture
def detections():
    generator = torch.Generator().manual_seed(0)
    corners = (torch.rand(60, 2, 2, generator=generator) * 400).sort(1).values
    pooled = Detections(corners.flatten(1), torch.rand(60, generator=generator) ** 9, torch.arange(60) % 2)
    return [pooled[:40], pooled[40:], pooled[:0]]


def test_boxes_and_scores_round_trip_exactly_in_any_order(tmp_path, detections):
    write_detections(tmp_path / "a.json", IMAGES, CLASSES, detections, ["x", 0])
    restored = read_detections(tmp_path / "a.json", IMAGES[::-1], CLASSES[::-1])[::-1]
    for expected, actual in zip(detections, restored, strict=True):
        assert expected.boxes.equal(actual.boxes) and expected.scores.equal(actual.scores)
        assert expected.labels.equal(1 - actual.labels)


def test_a_failed_write_keeps_the_earlier_file(tmp_path, detections):
    (tmp_path / "a.json").write_text("earlier")
    with pytest.raises(ValueError, match="shorter"):
        write_detections(tmp_path / "a.json", IMAGES, CLASSES, detections[:2])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda content: content["images"].pop(), "does not list c.jpg"),
        (lambda content: content["images"][0].update(width=250), "250 x 400.*500 x 400"),
        (lambda content: content["images"][0].update(width=400, height=500), "400 x 500.*500 x 400"),
        (lambda content: content["annotations"][0].pop("score"), "no finite score"),
        (lambda content: content["annotations"][0].update(bbox=[5, 5, -1, 1]), "no negative width"),
        (lambda content: [entry.update(name="owl") for entry in content["categories"]], "none of the data"),
    ],
)
def test_a_file_that_would_be_scored_incorrectly_is_rejected(tmp_path, detections, modify, message):
    write_detections(path := tmp_path / "a.json", IMAGES, CLASSES, detections)
    modify(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_detections(path, IMAGES, CLASSES)


def test_a_result_list_without_a_coco_file_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text("[]")
    with pytest.raises(InputError, match="ids_from=FILE"):
        read_detections(tmp_path / "a.json", IMAGES, CLASSES)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", FORMAT_1_OUTPUT, True),
        ("a.json", FORMAT_1_OUTPUT.replace("\n", "\r\n"), True),
        ("a.json", FORMAT_1_OUTPUT.replace(',"score":0.5', ""), False),
        ("a.json", json.dumps(json.loads(FORMAT_1_OUTPUT)), False),
        ("annotations.json", FORMAT_1_OUTPUT, False),
        ("annotations.json", FORMAT_1_OUTPUT[:-2] + ',\n"image_hashes":{}}\n', True),
    ],
    ids=["format 1", "CRLF", "no score", "saved by another program", "exported data set", "current"],
)
def test_only_the_output_of_predict_is_recognized_as_detections(tmp_path, name, content, expected):
    (tmp_path / "images").mkdir()
    (tmp_path / name).write_text(content)
    assert is_detections_json(tmp_path / name) == expected
