import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
import torch
import yaml
from PIL import Image
from torchvision.datasets import CocoDetection, VOCDetection

import micl
from micl.config import components
from micl.data.coco import COCO
from micl.data.formats.detections import write_detections
from micl.data.source import get_source_category_ids, is_evaluation_held_out
from micl.data.tag_sources import TagTable
from micl.data.voc import VOC
from micl.runs.evaluation_images import EVALUATION_IMAGES_FILE, write_evaluation_images
from micl.runs.inputs import hash_images
from micl.structures import Detections
from tests.color_detector import ColorDetector, make_image, read_all_files, save_model

CLASSES = ("../<é> & =red", "blue")
RED_BOXES = {
    "a/1.jpg": (16, 16, 32, 32),
    "b/1.png": (0, 0, 64, 48),
    "rotated (1).jpg": (8, 16, 40, 32),
    "c.jpg": None,
}
RUN = Path("run")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(source, classes, detections, category_ids=None):
    images = source.training().photos
    save_model(RUN, classes, list(hash_images(images).values()))
    config = {"data": components.to_config(source), "format": 2, "training_data": "a" * 64}
    (RUN / "config.yaml").write_text(yaml.safe_dump(config))
    write_detections(RUN / "pseudo_labels.json", images, classes, detections, category_ids)


@pytest.fixture
def source(tmp_path):
    """Writes a run on two images with one stem, a PNG, an EXIF-rotated image and one without objects."""
    for name, box in RED_BOXES.items():
        (path := Path("images", name)).parent.mkdir(parents=True, exist_ok=True)
        exif, is_rotated = Image.Exif(), "rotated" in name
        exif[274] = 6 if is_rotated else 1
        make_image(red=box).rotate(90 * is_rotated, expand=True).save(
            path, exif=exif, quality=98, subsampling=0
        )
    Path("tags.csv").write_text("image,tags\n" + "".join(f"{name},red\n" for name in RED_BOXES))
    source = TagTable(root=tmp_path / "images", tags=tmp_path / "tags.csv")
    images = [make_image(red=RED_BOXES[image.name]) for image in source.training().photos]
    write_run(source, CLASSES, ColorDetector().detect(images))
    return source


def export(format="yolo", out="dataset", model=RUN, **keywords):
    return micl.export(model=model, format=format, out=out, **keywords)


def read_yolo_labels(out):
    """Returns each image's class indices as one string, by file stem."""
    return {
        path.stem: "".join(line[0] for line in path.read_text().splitlines()) for path in out.glob("labels/*")
    }


def load_torchvision_coco(out):
    dataset = CocoDetection(out / "images", out / "annotations.json")
    for image, entries in dataset:
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (entry["bbox"] for entry in entries)]
        yield image, boxes, [dataset.coco.cats[entry["category_id"]]["name"] for entry in entries]


def load_torchvision_voc(out):
    for image, target in VOCDetection(out, year="2007"):
        objects = target["annotation"]["object"]
        corners = [[int(item["bndbox"][key]) for key in ("xmin", "ymin", "xmax", "ymax")] for item in objects]
        boxes = [[x1 - 1, y1 - 1, x2, y2] for x1, y1, x2, y2 in corners]
        yield image, boxes, [item["name"] for item in objects]


def iterate_samples(dataset):
    for path, _, detections in dataset:
        names = [dataset.classes[label] for label in detections.class_id]
        yield Image.open(path), detections.xyxy.round(3).tolist(), names


def load_supervision_coco(out):
    return iterate_samples(sv.DetectionDataset.from_coco(f"{out}/images", f"{out}/annotations.json"))


def load_supervision_voc(out):
    root = out / "VOCdevkit" / "VOC2007"
    return iterate_samples(sv.DetectionDataset.from_pascal_voc(f"{root}/JPEGImages", f"{root}/Annotations"))


def load_supervision_yolo(out):
    return iterate_samples(
        sv.DetectionDataset.from_yolo(f"{out}/images", f"{out}/labels", f"{out}/data.yaml")
    )


@pytest.mark.parametrize(
    "load_dataset",
    [
        load_torchvision_coco,
        load_torchvision_voc,
        load_supervision_coco,
        load_supervision_voc,
        load_supervision_yolo,
    ],
)
def test_other_libraries_load_each_box_on_its_object(source, load_dataset):
    samples = list(load_dataset(export(load_dataset.__name__.rpartition("_")[2])))
    assert sorted(len(boxes) for _, boxes, _ in samples) == [0, 1, 1, 1]
    for image, boxes, names in samples:
        assert image.size == (64, 48)
        assert boxes == ColorDetector().detect([image])[0].boxes.tolist()
        assert names == [CLASSES[0]] * len(boxes)


@pytest.mark.parametrize(("format", "source_class"), [("voc", VOC), ("coco", COCO)])
def test_an_exported_dataset_is_a_valid_training_source(source, format, source_class):
    exported = source_class(root=export(format).absolute())
    boxes = [tuple(box) for entry in exported.truth(exported.training()) for box in entry.boxes.tolist()]
    assert sorted(boxes) == sorted(filter(None, RED_BOXES.values()))


def test_predict_does_not_replace_exported_annotations(source):
    with pytest.raises(micl.InputError, match="does not contain detections"):
        micl.predict(model=RUN, images="images", out=export("coco", "labels.json"))


def test_voc_results_are_one_based_and_stay_in_their_directory(source):
    shutil.copy(RUN / "pseudo_labels.json", RUN / "detections.json")
    red_path, blue_path = sorted(export("voc_results", model=RUN / "model").iterdir())
    assert (blue_path.name, blue_path.read_text()) == ("comp4_det_test_blue.txt", "")
    rows = [line.split() for line in red_path.read_text().splitlines()]
    assert [row[0] for row in rows] == ["a_1", "b_1", "rotated_(1)"]
    assert np.float32(rows[0][1:]).tolist() == np.float32([0.9, 17, 17, 32, 32]).tolist()


def write_coco_split(directory, image_ids):
    directory.mkdir(parents=True)
    for image_id in image_ids:
        make_image(red=(image_id, 1, 60, 20)).save(directory / f"{image_id}.png")
    content = {
        "images": [{"id": id_, "file_name": f"{id_}.png"} for id_ in image_ids],
        "categories": [{"id": 17, "name": "red"}, {"id": 3, "name": "blue"}],
        "annotations": [
            {"image_id": id_, "category_id": category_id} for id_ in image_ids for category_id in (3, 17)
        ],
    }
    (directory / "_annotations.coco.json").write_text(json.dumps(content))


def test_the_ids_of_a_coco_dataset_are_kept_and_boxes_are_clipped(tmp_path):
    write_coco_split(tmp_path / "coco/train", [9, 40])
    box = Detections(torch.tensor([[-3.0, 2, 70, 9]]), torch.ones(1), torch.tensor([1]))
    write_run(COCO(tmp_path / "coco"), ("blue", "red"), [box[:0], box], [3, 17])
    (entry,) = json.loads(export("coco", "a.json").read_text())["annotations"]
    assert (entry["image_id"], entry["category_id"], entry["bbox"]) == (40, 17, [0, 2, 64, 7])


@pytest.mark.parametrize(("min_score", "expected_labels"), [(None, "0"), (0.2, "01")])
def test_new_images_are_labeled_with_their_confident_boxes(source, min_score, expected_labels):
    make_image(blue=(40, 8, 60, 20)).save("new.png")
    detections = micl.predict(model=RUN, images="new.png", allow_custom_code=True)
    out = export(detections=detections, images="new.png", min_score=min_score)
    assert read_yolo_labels(out) == {"new": expected_labels}


def test_moved_images_require_their_new_directory(source):
    shutil.move("images", "moved")
    with pytest.raises(micl.InputError, match="images=DIR"):
        export()
    assert (export(images="moved") / "images/a_1.jpg").read_bytes() == Path("moved/a/1.jpg").read_bytes()


def test_the_tag_table_is_not_needed_after_training(source):
    Path("tags.csv").unlink()
    assert len(read_yolo_labels(export())) == 4


def test_a_resized_image_is_rejected(source):
    make_image((32, 24)).save("images/c.jpg")
    with pytest.raises(micl.InputError, match="32 x 24, but its boxes are for 64 x 48"):
        export("voc")


@pytest.mark.parametrize("detections", [None, "detections.json", RUN / "pseudo_labels.json"])
def test_an_image_that_was_replaced_by_another_training_image_is_rejected(source, detections):
    micl.predict(model=RUN, images="images", allow_custom_code=True)
    shutil.copy("images/a/1.jpg", "images/c.jpg")
    with pytest.raises(micl.InputError, match=r"(?s)1 of 4 images .* have changed.*c\.jpg"):
        export(detections=detections, images="images")
    assert not Path("dataset").exists()


def test_a_failure_leaves_no_partial_dataset_and_replaces_nothing(source, tmp_path):
    Path("images/b/1.png").write_bytes(Path("images/b/1.png").read_bytes()[:-60])
    write_run(source, CLASSES, [Detections.join([])] * 4)
    before = read_all_files(tmp_path)
    for out, message in {
        "images": "already exists",
        "run/stages": "belongs to the run",
        "dataset": r"1\.png cannot be read",
    }.items():
        with pytest.raises(micl.InputError, match=message):
            export(out=out)
    assert read_all_files(tmp_path) == before


@pytest.mark.parametrize(("min_score", "expected_labels"), [(None, "001"), (0, "0001"), (0.1, "000")])
def test_each_tag_keeps_its_top_box_and_those_with_half_its_score(source, min_score, expected_labels):
    scores, labels = torch.tensor([0.8, 0.5, 0.2, 0.01]), torch.tensor([0, 0, 0, 1])
    write_run(source, CLASSES, [Detections(torch.tensor([[1.0, 2, 30, 40]] * 4), scores, labels)] * 4)
    assert read_yolo_labels(export(min_score=min_score))["c"] == expected_labels


def write_evaluated_run(source, run_format):
    """Returns the evaluation images."""
    training, evaluation, classes = source.training(), source.evaluation(), ("red", "blue")
    category_ids = get_source_category_ids(source, classes)

    def detect_all(data):
        return ColorDetector().detect([Image.open(image.path) for image in data.photos])

    write_run(source, classes, detect_all(training), category_ids)
    write_detections(
        RUN / "detections.json", evaluation.photos, classes, detect_all(evaluation), category_ids
    )
    if run_format == 2:
        write_evaluation_images(
            RUN, evaluation, hash_images(evaluation.photos), is_evaluation_held_out(source)
        )
    return evaluation.photos


@pytest.fixture
def holdout_source(tmp_path):
    """Every image shows red and blue, and is tagged with one of them."""
    Path("images").mkdir()
    rows = [(f"{color}{index}.png", color) for color in ("red", "blue") for index in range(4)]
    for index, (name, _) in enumerate(rows):
        make_image(red=(index, 16, 32, 32), blue=(40, 8, 60, 20)).save(Path("images", name))
    Path("tags.csv").write_text("image,tags\n" + "".join(f"{name},{tag}\n" for name, tag in rows))
    return TagTable(root=tmp_path / "images", tags=tmp_path / "tags.csv", holdout=0.25)


@pytest.mark.parametrize("run_format", [1, 2])
@pytest.mark.parametrize("image_directory", [None, "moved"])
def test_held_out_images_get_the_boxes_of_their_tags(holdout_source, run_format, image_directory):
    held_out = write_evaluated_run(holdout_source, run_format)
    if image_directory:
        shutil.move("images", image_directory)
    labels = read_yolo_labels(export(images=image_directory, allow_custom_code=run_format == 1))
    assert len(labels) == 8
    assert [labels[image.path.stem] for image in held_out] == ["1", "0"]


def test_a_replaced_held_out_image_never_gets_its_old_boxes(holdout_source):
    image = write_evaluated_run(holdout_source, run_format=2)[1]
    make_image(red=(40, 30, 50, 44)).save(image.path)
    with pytest.raises(micl.InputError, match=f"(?s)have changed.*{image.name}"):
        export()
    (RUN / EVALUATION_IMAGES_FILE).unlink()  # As in format 1.
    entries = json.loads(export("coco", "a.json", allow_custom_code=True).read_text())["annotations"]
    assert [entry["bbox"] for entry in entries if entry["image_id"] == image.id] == [[40, 30, 10, 14]]


@pytest.mark.parametrize("run_format", [1, 2])
def test_a_separate_evaluation_split_is_not_exported(tmp_path, run_format):
    write_coco_split(tmp_path / "coco/train", [1, 2])
    write_coco_split(tmp_path / "coco/valid", [2, 3])
    write_evaluated_run(COCO(tmp_path / "coco"), run_format)
    assert sorted(read_yolo_labels(export())) == ["1", "2"]
