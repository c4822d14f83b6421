import json

import pytest
from pycocotools.coco import COCO as Reference

from micl.data.coco import COCO
from micl.data.source import get_evaluation_coco_path, get_source_category_ids, is_evaluation_held_out
from micl.errors import InputError
from tests.data.image_files import format_tags, write_images

EXPECTED_TAGS = {"a.jpg": "cat dog?", "b.jpg": "dog", "c.jpg": ""}


def make_content(ids=(9, 40, 3)):
    """Has non-contiguous ids, a root category with a class's name, annotation id 0, and one `iscrowd`."""
    return {
        "images": [{"id": id_, "file_name": name} for id_, name in zip(ids, EXPECTED_TAGS, strict=True)],
        "categories": [
            {"id": 17, "name": "dog"},
            {"id": 4, "name": "cat"},
            {"id": 0, "name": "cat"},
            {"id": 1, "name": "pets"},
        ],
        "annotations": [
            {"id": 0, "image_id": ids[0], "category_id": 4, "bbox": [1.5, 2, 10, 20]},
            {"id": 1, "image_id": ids[0], "category_id": 17, "bbox": [0, 0, 60, 40], "iscrowd": 1},
            {"id": 2, "image_id": ids[1], "category_id": 17, "bbox": [5, 5, 5, 5]},
        ],
    }


def write_dataset(root, content, file="boxes.json", image_directory="", encoding="utf-8"):
    write_images(root / image_directory, EXPECTED_TAGS)
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(json.dumps(content), encoding=encoding)
    return COCO(root)


@pytest.mark.parametrize("ids", [(9, 40, 3), ("x", "007", "7")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ids_are_preserved_and_unused_categories_are_not_classes(tmp_path, ids, encoding):
    source = write_dataset(tmp_path, make_content(ids), encoding=encoding)
    data = source.training()
    assert format_tags(data) == EXPECTED_TAGS
    assert tuple(image.id for image in data.photos) == ids
    assert get_source_category_ids(source, data.classes) == [4, 17]


def test_ground_truth_matches_pycocotools(tmp_path):
    source, reference = write_dataset(tmp_path, make_content()), Reference(tmp_path / "boxes.json")
    data = source.training()
    for image, truth in zip(data.photos, source.truth(data), strict=True):
        entries = reference.imgToAnns[image.id]
        assert [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in truth.boxes.tolist()] == [
            entry["bbox"] for entry in entries
        ]
        assert truth.difficult.tolist() == ["iscrowd" in entry for entry in entries]


@pytest.mark.parametrize(
    ("file", "image_directory"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}.json", "images/{}"),
    ],
)
def test_standard_layouts_yield_both_splits(tmp_path, file, image_directory):
    val_content = make_content()
    val_content["annotations"][2]["bbox"] = [6, 6, 6, 6]
    write_dataset(tmp_path, make_content(), file.format("train"), image_directory.format("train"))
    source = write_dataset(tmp_path, val_content, file.format("val"), image_directory.format("val"))
    for data, split, corner in ((source.training(), "train", 5), (source.evaluation(), "val", 6)):
        assert data.photos[1].path == tmp_path / image_directory.format(split) / "b.jpg"
        assert source.truth(data)[1].boxes[0, 0] == corner
    assert get_evaluation_coco_path(source) == tmp_path / file.format("val")
    assert not is_evaluation_held_out(source)


def test_file_without_boxes_has_tags_and_no_ground_truth(tmp_path):
    content = make_content()
    for entry in content["annotations"]:
        del entry["bbox"]
    source = write_dataset(tmp_path, content)
    assert format_tags(source.training()) == EXPECTED_TAGS and source.truth(source.training()) is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_id": 77}, "no image has the id 77"),
        ({"category_id": None}, "valid"),
    ],
)
def test_annotation_with_invalid_id_is_rejected(tmp_path, change, cause):
    content = make_content()
    content["annotations"][2] |= change
    source = write_dataset(tmp_path, content)
    with pytest.raises(InputError, match=rf"boxes.json annotations\[2\].*{cause}"):
        source.training()


def test_ambiguous_training_file_is_rejected(tmp_path):
    write_dataset(tmp_path, make_content(), "old.json")
    with pytest.raises(InputError, match=r"new\.json, old\.json.*data\.annotations"):
        write_dataset(tmp_path, make_content(), "new.json").training()
    assert format_tags(COCO(tmp_path, tmp_path / "new.json").training()) == EXPECTED_TAGS


@pytest.mark.parametrize("bbox", [None, [], [0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 60, 40]])
@pytest.mark.parametrize(("label", "expected"), [("empty", ""), ("Blank", ""), ("unknown", "cat? dog?")])
def test_camera_trap_labels_are_not_classes(tmp_path, label, expected, bbox):
    content = make_content()
    content["images"][2] |= {"width": 60, "height": 40}
    content["categories"].append({"id": 2, "name": label})
    content["annotations"].append({"image_id": 3, "category_id": 2, "bbox": bbox})
    source = write_dataset(tmp_path, content)
    assert source.training().classes == ("cat", "dog")
    assert format_tags(source.training()) == EXPECTED_TAGS | {"c.jpg": expected}
    assert [len(truth.boxes) for truth in source.truth(source.training())[:2]] == [2, 1]


@pytest.mark.parametrize(("bbox", "classes"), [([5, 5, 10, 10], None), (None, ("cat", "dog", "empty"))])
def test_empty_is_a_class_if_it_marks_a_region_or_is_requested(tmp_path, bbox, classes):
    content = make_content()
    content["categories"].append({"id": 2, "name": "empty"})
    content["annotations"].append({"image_id": 3, "category_id": 2, "bbox": bbox})
    write_dataset(tmp_path, content)
    assert format_tags(COCO(tmp_path, classes=classes).training())["c.jpg"] == "empty"


@pytest.mark.parametrize(
    "prefix", ["..\\..\\app\\media\\upload\\4\\", "images/1/", "/data/upload/4/", "images\\"]
)
def test_label_studio_paths_are_matched_by_file_name(tmp_path, prefix):
    content, names = make_content(), [f"0a1b2c0{index}-{name}" for index, name in enumerate(EXPECTED_TAGS)]
    for entry, name in zip(content["images"], names, strict=True):
        entry["file_name"] = prefix + name
    write_images(tmp_path / "images", names)
    (tmp_path / "result.json").write_text(json.dumps(content))
    data = COCO(tmp_path).training()
    assert [image.path for image in data.photos] == [tmp_path / "images" / name for name in names]
    assert list(format_tags(data).values()) == list(EXPECTED_TAGS.values())
    assert is_evaluation_held_out(COCO(tmp_path))
