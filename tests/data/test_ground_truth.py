"""Unusable and rescaled boxes, through the sources that read them."""

import json
import math

import pytest
from PIL import ExifTags, Image

import micl
from micl.data.coco import COCO
from micl.data.formats.voc_xml import format_annotation
from micl.data.one_class import OneClass
from micl.data.tag_sources import TagTable
from micl.data.voc import VOC
from micl.errors import InputError
from micl.runs.inputs import RunInputs
from tests.data.image_files import write_images

BBOX, EXPECTED_BOX = [10, 10, 20, 10], [10, 10, 30, 20]
INVALID_BBOXES = [
    *([5, 5, 1.5, 0], [5, 5, -3, 5], [70, 5, 5, 5], [0, 0, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1], [-1] * 4),
    *([0.1, 0.1, 0.5, 0.5], [5, 5, 5], [None] * 4, [math.nan] * 4, [BBOX], "n/a", {"x": 5}),
]


def write_coco(root, bboxes_by_image, size=(60, 40)):
    """Writes 60 x 40 images of foxes, whose size the file states as `size`."""
    names = [f"{index:02}.jpg" for index in range(len(bboxes_by_image))]
    write_images(root, names)
    content = {
        "images": [{"id": name, "file_name": name, "width": size[0], "height": size[1]} for name in names],
        "categories": [{"id": 1, "name": "fox"}],
        "annotations": [
            {"image_id": name, "category_id": 1, "bbox": bbox}
            for name, bboxes in zip(names, bboxes_by_image, strict=True)
            for bbox in bboxes
        ],
    }
    (root / "boxes.json").write_text(json.dumps(content))
    return COCO(root, holdout=0)


def write_voc(root, box, size):
    write_images(root, ["00.jpg"])
    (root / "00.xml").write_text(format_annotation("00.jpg", size, ["fox"], [box]))
    return VOC(root=root, eval_split=None)


def write_table(root, tags, boxes, holdout=0):
    write_images(root, tags)
    (root / "tags.csv").write_text("image,tags\n" + "".join(f"{name},{tags[name]}\n" for name in tags))
    return TagTable(root=root, tags=root / "tags.csv", boxes=boxes, holdout=holdout)


def read_boxes(source):
    ground_truth = source.truth(source.training())
    return ground_truth and [truth and truth.boxes.tolist() for truth in ground_truth]


def test_all_invalid_boxes_are_reported_at_once_and_the_other_images_are_scored(tmp_path, capsys):
    count = len(INVALID_BBOXES)
    source = write_coco(tmp_path, [*([bbox] for bbox in INVALID_BBOXES), [None], [BBOX], []])
    inputs = RunInputs.read(source)
    assert inputs.training.tags[:, 0].tolist() == [1] * (count + 2) + [0]
    message = capsys.readouterr().err
    assert all(f"annotations[{index}] (fox in {index:02}.jpg)" in message for index in range(count))
    assert f"without boxes: 1 ({count}.jpg)" in message and f"use 2 of {count + 3} images" in message
    expected = [None] * (count + 1) + [[EXPECTED_BOX], []]
    assert read_boxes(source) == read_boxes(OneClass(source, "fox")) == expected


def test_image_with_an_invalid_box_keeps_its_valid_ones(tmp_path):
    assert read_boxes(write_coco(tmp_path, [[[5, 5, 1.5, 0], BBOX]])) == [[EXPECTED_BOX]]


@pytest.mark.parametrize("bbox", [None, [0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 60, 40]])
def test_file_with_only_placeholder_boxes_has_no_ground_truth(tmp_path, bbox):
    assert read_boxes(write_coco(tmp_path, [[bbox], [bbox], []])) is None


@pytest.mark.parametrize("length", [None, 0, -1, "", "N/A", math.nan, math.inf])
def test_placeholder_size_is_ignored(tmp_path, length):
    assert read_boxes(write_coco(tmp_path, [[BBOX]], (length, length))) == [[EXPECTED_BOX]]


@pytest.mark.parametrize("scale", [0.5, 2, 8])
def test_boxes_for_a_resized_image_are_rescaled(tmp_path, capsys, scale):
    size = (int(60 * scale), int(40 * scale))
    coco = write_coco(tmp_path / "coco", [[[scale * value for value in BBOX]]], size)
    voc = write_voc(tmp_path / "voc", [scale * value for value in EXPECTED_BOX], size)
    assert read_boxes(coco) == read_boxes(voc) == [[EXPECTED_BOX]]
    assert f"stated as {size[0]} x {size[1]}, upright image 60 x 40" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "cause"),
    [((64, 64), "aspect ratios differ"), ((40, 60), "aspect ratios"), ((15, 10), "exceeds")],
)
def test_boxes_for_an_incompatible_size_are_reported_with_both_sizes(tmp_path, capsys, size, cause):
    assert read_boxes(write_coco(tmp_path, [[BBOX]], size)) is None
    message = capsys.readouterr().err
    assert f"stated as {size[0]} x {size[1]}, upright image 60 x 40" in message and cause in message


def test_boxes_for_the_size_before_exif_rotation_are_excluded(tmp_path, capsys):
    source, exif = write_coco(tmp_path, [[BBOX], [BBOX]]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (60, 40)).save(tmp_path / "00.jpg", exif=exif)
    assert read_boxes(source) == [None, [EXPECTED_BOX]]
    assert "EXIF rotation" in capsys.readouterr().err


def test_double_suffix_image_gets_the_xml_file_with_its_exact_stem(tmp_path):
    tags = {"leaf.JPG.jpg": "fox", "leaf.jpg": "fox", "stem.JPG.jpg": "fox", "stem.jpg": ""}
    source = write_table(tmp_path, tags, tmp_path)
    for offset, stem in enumerate(["leaf.JPG", "leaf", "stem.JPG"]):
        (tmp_path / f"{stem}.xml").write_text(format_annotation("", (60, 40), ["fox"], [[offset, 5, 20, 30]]))
    assert read_boxes(source) == [[[0, 5, 20, 30]], [[1, 5, 20, 30]], [[2, 5, 20, 30]], []]


def test_malformed_file_in_data_boxes_excludes_only_its_image(tmp_path, capsys):
    write_voc(tmp_path, EXPECTED_BOX, (60, 40))
    (tmp_path / "01.xml").write_text("<annotation>")
    source = write_table(tmp_path, {"00.jpg": "fox", "01.jpg": "fox"}, tmp_path)
    assert read_boxes(source) == [[EXPECTED_BOX], None]
    assert "01.xml is not valid XML" in capsys.readouterr().err


@pytest.mark.parametrize("boxes", [".", "data.yaml", "train", "train/labels"])
def test_data_boxes_reads_yolo_labels(tmp_path, boxes):
    source = write_table(tmp_path / "train/images", {"a.jpg": "fox", "b.jpg": ""}, tmp_path / boxes)
    (tmp_path / "train/labels").mkdir()
    (tmp_path / "train/labels/a.txt").write_text("1 0.25 0.5 0.25 0.5\n0 0.5 0.5 0.5 0.5")
    (tmp_path / "data.yaml").write_text("names: [owl, Fox]")
    assert read_boxes(source) == [[[7.5, 10, 22.5, 30]], []]


def test_yolo_labels_without_class_names_are_rejected_in_data_boxes(tmp_path):
    source = write_table(directory := tmp_path / "nested/dataset", {"a.jpg": "fox"}, directory)
    (directory / "a.txt").write_text("0 0.5 0.5 0.5 0.5")
    with pytest.raises(InputError, match=r"classes\.txt"):
        read_boxes(source)


def test_evaluate_scores_rescaled_boxes_and_prints_the_image_count(tmp_path, capsys):
    write_coco(tmp_path, [[[20, 20, 40, 20]], [None]], (120, 80))
    content = json.loads((tmp_path / "boxes.json").read_text())
    for image, annotation in zip(content["images"], content["annotations"], strict=True):
        image |= {"width": 60, "height": 40}
        annotation |= {"bbox": BBOX, "score": 0.9}
    (tmp_path / "results").mkdir()
    (detections := tmp_path / "results/detections.json").write_text(json.dumps(content))
    overrides = ["data=coco", f"data.root={tmp_path}", "data.holdout=1"]
    metrics = micl.evaluate(*overrides, detections=detections, out=tmp_path / "results/metrics.json")
    assert (metrics["map"], metrics["map_images"]) == (100, {"scored": 1, "total": 2})
    assert "mAP 100.0 (on 1 of 2 images)" in capsys.readouterr().out
