import json
from pathlib import Path

import pytest

import micl
from tests.color_detector import make_image, read_all_files, save_model

IMAGES = [{"id": id_, "file_name": f"{id_}.png", "width": 64, "height": 48} for id_ in (30, 10, 20)]
CATEGORIES = [{"id": 7, "name": "red"}, {"id": 2, "name": "blue"}]
RESULTS = [
    {"image_id": 30, "category_id": 7, "bbox": [16, 16, 16, 16], "score": 0.9},
    {"image_id": 10, "category_id": 2, "bbox": [40, 8, 20, 12], "score": 0.3},
    {"image_id": 20, "category_id": 7, "bbox": [2, 4, 8, 16], "score": 0.9},
]
COCO_DATA = ("data=coco", "data.root=dataset", "data.holdout=1")
TAG_DATA = ("data=tags", "data.root=dataset", "data.tags=tags.csv", "data.boxes=dataset/annotations.json")


def write_coco(path, annotations, size=(64, 48)):
    images = [image | {"width": size[0], "height": size[1]} for image in IMAGES]
    Path(path).write_text(
        json.dumps({"images": images, "categories": CATEGORIES, "annotations": annotations})
    )


def scale_boxes(annotations, factor):
    return [entry | {"bbox": [factor * value for value in entry["bbox"]]} for entry in annotations]


def evaluate(data=COCO_DATA, **keywords):
    return micl.evaluate(*data, coco=False, allow_custom_code=True, **keywords)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(Path("run"))
    Path("run/config.yaml").write_text(f"training_data: {'a' * 64}\n")
    Path("dataset").mkdir()
    make_image().save("dataset/30.png")
    make_image(red=None, blue=(40, 8, 60, 20)).save("dataset/10.png")
    make_image(red=(2, 4, 10, 20)).save("dataset/20.png")
    write_coco("dataset/annotations.json", RESULTS)
    Path("tags.csv").write_text("image,tags\n30.png,red\n10.png,blue\n20.png,red\n")
    Path("results.json").write_text(json.dumps(RESULTS))


@pytest.mark.parametrize("out", ["metrics.json", "run/val.json"])
def test_a_repeated_command_replaces_its_own_output(out):
    assert evaluate(model="run", out=out)["map"] == 100
    save_model(Path("run"), classes=("blue", "red"))
    assert evaluate(model="run", out=out)["map"] == json.loads(Path(out).read_text())["map"] == 0


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("results.json", "replace the input"),
        ("dataset/annotations.json", "does not contain metrics"),
        ("run/metrics.json", "belongs to the run"),
        ("run/model/model.json", "belongs to the run"),
        *((name, r"ending in \.json") for name in ("tags.csv", "new.csv", "dataset/10.png")),
    ],
)
def test_an_invalid_output_is_rejected_and_nothing_is_written(tmp_path, out, message):
    before = read_all_files(tmp_path)
    with pytest.raises(micl.InputError, match=message):
        evaluate(detections="results.json", out=out)
    assert read_all_files(tmp_path) == before


@pytest.mark.parametrize("data", [COCO_DATA, (*TAG_DATA, "data.holdout=1")])
def test_a_result_list_uses_the_ids_of_the_ground_truth_file(data):
    assert evaluate(data, detections="results.json")["map"] == 100


def test_ids_from_defines_the_ids_of_a_result_list():
    content = {"images": IMAGES, "categories": [{"id": 2, "name": "red"}, {"id": 7, "name": "blue"}]}
    Path("swapped.json").write_text(json.dumps(content))
    assert evaluate(detections="results.json", ids_from="swapped.json")["map"] == 0


def test_an_empty_result_list_scores_zero():
    Path("results.json").write_text("[]")
    assert evaluate(detections="results.json")["map"] == 0


@pytest.mark.parametrize("key", ["image_id", "category_id"])
def test_a_result_list_with_other_ids_is_rejected(key):
    Path("results.json").write_text(json.dumps([entry | {key: entry[key] - 1} for entry in RESULTS]))
    with pytest.raises(micl.InputError, match=f"{key} .* is not in"):
        evaluate(detections="results.json")


def test_a_result_list_of_ambiguous_scale_is_rejected_with_both_sizes():
    write_coco("dataset/annotations.json", RESULTS, (128, 96))
    with pytest.raises(micl.InputError, match=r"128 x 96.*64 x 48"):
        evaluate(detections="results.json")


@pytest.mark.parametrize(
    ("scaled_file", "factor"), [("scored.json", 2), ("scored.json", 0.5), ("dataset/annotations.json", 2)]
)
def test_boxes_for_another_image_size_are_scaled(scaled_file, factor):
    write_coco("scored.json", RESULTS)
    write_coco(scaled_file, scale_boxes(RESULTS, factor), (64 * factor, 48 * factor))
    assert evaluate(detections="scored.json")["map"] == 100
