import csv
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import micl
from micl.cli.main import main
from micl.data.formats.detections import write_detections
from micl.inference.prediction import Prediction
from tests.color_detector import make_image, read_all_files, save_model

predict = partial(micl.predict, model="run", images="images", allow_custom_code=True)
GROUND_TRUTH = {
    "info": {},
    "images": [{"id": 40, "file_name": "image (1), copy.PNG"}],
    "categories": [{"id": 2, "name": "blue"}, {"id": 7, "name": "Red"}],
    "annotations": [
        {"id": 1, "image_id": 40, "category_id": 7, "bbox": [16, 16, 16, 16], "area": 256, "iscrowd": 0}
    ],
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(Path("run"))
    Path("run/config.yaml").write_text(f"training_data: {'a' * 64}\n")
    write_detections(Path("run/detections.json"), [], ["red"], [])
    Path("images/trip").mkdir(parents=True)
    make_image(blue=(40, 8, 60, 20)).save("images/image (1), copy.PNG")
    make_image(red=None).save("images/trip/empty.jpg")
    Path("tags.csv").write_text("image,tags\ntrip/empty.jpg,\n")
    Path("annotations.json").write_text(json.dumps(GROUND_TRUTH))


def read_image_names(path):
    return [image["file_name"] for image in json.loads(Path(path).read_text())["images"]]


def test_a_directory_gives_a_coco_file_that_keeps_low_scores():
    coco = COCO(predict())
    assert [image["file_name"] for image in coco.imgs.values()] == ["image (1), copy.PNG", "trip/empty.jpg"]
    boxes = {coco.cats[entry["category_id"]]["name"]: entry["bbox"] for entry in coco.imgToAnns[1]}
    assert boxes == {"red": [16, 16, 16, 16], "blue": [40, 8, 20, 12]}
    assert list(coco.anns) == [1, 2]


def test_a_csv_file_has_the_confident_boxes():
    assert predict(out="counts.csv").read_text().splitlines() == [
        "file_name,frame,class,score,x1,y1,x2,y2",
        '"image (1), copy.PNG",,red,0.9,16.0,16.0,32.0,32.0',
    ]


def test_names_in_a_csv_file_stay_text_in_a_spreadsheet():
    save_model(Path("run"), classes=("=1+1", "猫"))
    Path("images/image (1), copy.PNG").rename("images/@a.png")
    content = predict(out="boxes.CSV", min_score=0).read_text()
    assert content.startswith("\ufeff")
    rows = [(row[0], row[2]) for row in csv.reader(content.splitlines()[1:])]
    assert rows == [("'@a.png", "'=1+1"), ("'@a.png", "猫")]


def test_unreadable_images_are_reported_and_the_rest_are_written(capsys):
    Image.effect_noise((200, 200), 60).save(truncated := Path("images/truncated.jpg"))
    truncated.write_bytes(truncated.read_bytes()[:4000])
    Path("images/text.jpg").write_text("not an image")
    assert main(["predict", "model=run", "images=images", "allow_custom_code=true"]) == 2
    message = capsys.readouterr().err
    assert "2 of 4 images could not" in message and "truncated.jpg" in message and "text.jpg" in message
    assert len(read_image_names("detections.json")) == 2


def test_boxes_refer_to_the_upright_image():
    exif = Image.Exif()
    exif[274] = 6
    make_image(red=(8, 16, 40, 24)).rotate(90, expand=True).save("rotated.png", exif=exif)
    content = json.loads(predict(images="rotated.png").read_text())
    assert (content["images"][0]["width"], content["annotations"][0]["bbox"]) == (64, [8, 16, 32, 8])


@pytest.mark.parametrize(("min_score", "blue_is_drawn"), [(None, False), (0.2, True)])
def test_visualizations_show_only_confident_boxes(min_score, blue_is_drawn):
    predict(pictures="drawn", min_score=min_score)
    visualization = Image.open("drawn/image (1), copy.PNG.boxes.jpg")
    original = Image.open("images/image (1), copy.PNG").resize(visualization.size)
    changed = np.abs(np.asarray(visualization, dtype=int) - np.asarray(original)).max(-1) > 60
    assert changed[159, 90:150].all()
    assert changed[99, 210:290].all() == blue_is_drawn
    assert Path("drawn/trip/empty.boxes.jpg").is_file()


def test_every_image_gets_its_own_visualization_whatever_its_name():
    names = ["dup.png", "dup.png.jpg", "dup.jpg", "DUP.jpg", "a" * 248 + ".jpg", "a" * 248 + ".png"]
    for name in [*names, "猫" * 83 + ".jpg"]:
        make_image().save(Path("images", name))
    predict(pictures="drawn")
    assert len(read_all_files(Path("drawn"))) == len(read_image_names("detections.json")) == 9


def test_a_visualization_path_that_is_a_directory_loses_no_detections():
    Path("drawn/image (1), copy.PNG.boxes.jpg").mkdir(parents=True)
    with pytest.raises(micl.InputError, match="1 of 2 visualizations"):
        predict(pictures="drawn")
    assert len(read_image_names("detections.json")) == 2
    assert Path("drawn/trip/empty.boxes.jpg").is_file()


def test_a_drawing_error_loses_no_detections(monkeypatch):
    monkeypatch.setattr(Prediction, "picture", lambda _: 1 / 0)
    with pytest.raises(micl.InputError, match="2 of 2 visualizations"):
        predict(pictures="drawn")
    assert len(read_image_names("detections.json")) == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"out": "tags.csv"}, "does not contain detections"),
        ({"out": "annotations.json"}, "does not contain detections"),
        ({"out": "annotations.json", "ids_from": "annotations.json"}, "replace the input"),
        ({"out": "images/trip/empty.jpg"}, "replace the input"),
        ({"out": "run/model/weights.safetensors"}, "belongs to the run"),
        ({"out": "run/model/model.json"}, "belongs to the run"),
        ({"out": "run/detections.json"}, "belongs to the run"),
        ({"out": "boxes.txt"}, r"\.json or \.csv"),
        ({"out": "a.json", "pictures": "a.json"}, "also a directory"),
        ({"pictures": "images/drawn"}, "inside images"),
        ({"pictures": "run/stages"}, "belongs to the run"),
        ({"pictures": "tags.csv"}, "not a writable directory"),
        ({"pictures": "album"}, "does not contain a visualization"),
        ({"images": "absent"}, "not exist"),
    ],
)
def test_an_invalid_path_is_rejected_and_nothing_is_written(tmp_path, keywords, message):
    Path("album/trip").mkdir(parents=True)
    shutil.copy("images/trip/empty.jpg", "album/trip/empty.boxes.jpg")
    before = read_all_files(tmp_path)
    with pytest.raises(micl.InputError, match=message):
        predict(**keywords)
    assert read_all_files(tmp_path) == before


def test_the_default_output_inside_a_run_is_rejected(monkeypatch):
    monkeypatch.chdir("run")
    with pytest.raises(micl.InputError, match="belongs to the run"):
        predict(model=".", images="../images")


@pytest.mark.parametrize("out", ["detections.json", "run/new.json", "boxes.csv"])
def test_a_repeated_command_replaces_its_own_output(out):
    predict(out=out, pictures="drawn")
    first_visualization = Path("drawn/trip/empty.boxes.jpg").read_bytes()
    make_image(red=(1, 2, 41, 42)).save("images/trip/empty.jpg", quality=100, subsampling=0)
    assert "1.0,2.0" in predict(out=out, pictures="drawn").read_text()
    assert Path("drawn/trip/empty.boxes.jpg").read_bytes() != first_visualization


def test_pycocotools_scores_an_output_that_uses_the_ground_truth_ids():
    out = predict(images="images/image (1), copy.PNG", ids_from="annotations.json")
    evaluation = COCOeval(COCO("annotations.json"), COCO(out), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)
