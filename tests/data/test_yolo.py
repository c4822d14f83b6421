import random

import pytest
import torch
from torchvision.ops import box_convert

from micl.data.yolo import YOLO
from micl.errors import InputError
from tests.data.dataset_files import write_files
from tests.data.image_files import format_tags, write_images

BOX_LINE = "0.25 0.5 0.25 0.5"
EXPECTED_BOX = [7.5, 10, 22.5, 30]
NAMES = "names: [owl, fox]\n"
ROBOFLOW = ("train/images", "train/labels", "valid/images", "valid/labels")
ULTRALYTICS = ("images/train", "labels/train", "images/val", "labels/val")
LAYOUTS = {
    "roboflow": (ROBOFLOW, {"data.yaml": "train: ../train/images\nval: ../valid/images\n" + NAMES}),
    "ultralytics": (
        ULTRALYTICS,
        {
            "pets.yaml": "path: ../datasets/pets\ntrain: images/train\nval: [images/val]\ntest:\n"
            "names:\n  1: fox\n  0: owl\n",
            "hyperparameters.yaml": "lr0: 0.01\n",
        },
    ),
    "stale absolute paths": (
        ROBOFLOW,
        {"data.yaml": "train: /content/pets/train/images/\nval: C:\\pets\\valid\\images\n" + NAMES},
    ),
    "list files": (
        ULTRALYTICS,
        {
            "data.yaml": "train: train.txt\nval: val.txt\n" + NAMES,
            "train.txt": "./images/train/a.jpg\r\n./images/train/b.jpg\r\n./images/train/c.jpg\r\n",
            "val.txt": "./images/val/a.jpg\n",
        },
    ),
    "darknet": (
        ("obj", "obj", "other", "other"),
        {
            "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names",
            "obj.names": "owl\r\nfox\r\n\r\n",
            "train.txt": "data/obj/a.jpg\ndata/obj/b.jpg\ndata/obj/c.jpg\n",
            "test.txt": "data/other/a.jpg\n",
        },
    ),
    "roboflow darknet": (
        ("train", "train", "valid", "valid"),
        {"train/_darknet.labels": "owl\nfox", "valid/_darknet.labels": "owl\nfox"},
    ),
    "classes.txt": (ULTRALYTICS, {"labels/train/classes.txt": "\ufeffowl\nfox\n"}),
    "nested": (
        tuple(f"pets/{name}" for name in ROBOFLOW),
        {"pets/data.yaml": "train: train/images\nval: valid/images\n" + NAMES},
    ),
}


def write_dataset(root, image_names, texts):
    write_files(root, image_names, texts)
    return YOLO(root)


def write_single_image(root, labels, config=NAMES):
    return write_dataset(root, ["images/a.jpg"], {"labels/a.txt": labels, "data.yaml": config})


def read_boxes(source, data):
    return [truth.boxes.tolist() for truth in source.truth(data)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_yields_tags_and_boxes_of_both_splits(tmp_path, layout):
    (train_images, train_labels, val_images, val_labels), texts = LAYOUTS[layout]
    labels = {f"{train_labels}/a.txt": 0, f"{train_labels}/b.txt": 1, f"{val_labels}/a.txt": 1}
    image_names = [*(f"{train_images}/{stem}.jpg" for stem in "abc"), f"{val_images}/a.jpg"]
    texts = texts | {name: f"{index} {BOX_LINE}\n" for name, index in labels.items()}
    source = write_dataset(tmp_path, image_names, texts)
    training, evaluation = source.training(), source.evaluation()
    images = [*training.photos, *evaluation.photos]
    assert [image.path for image in images] == [tmp_path / name for name in image_names]
    assert [*format_tags(training).values(), *format_tags(evaluation).values()] == ["owl", "fox", "", "fox"]
    assert read_boxes(source, training) == [[EXPECTED_BOX], [EXPECTED_BOX], []]
    assert read_boxes(source, evaluation) == [[EXPECTED_BOX]]


def test_boxes_match_torchvision(tmp_path):
    rng = random.Random(0)
    rows = [[rng.uniform(0.2, 0.8) for _ in range(4)] for _ in range(20)]
    source = write_single_image(tmp_path, "\n".join(f"0 {' '.join(map(str, row))}" for row in rows))
    expected = box_convert(torch.tensor(rows), "cxcywh", "xyxy") * torch.tensor([60, 40, 60, 40])
    torch.testing.assert_close(source.truth(source.training())[0].boxes, expected)


@pytest.mark.parametrize(
    ("labels", "config"),
    [
        (f"\r\n1.0\t{BOX_LINE} \r\n\r\n", NAMES),
        (f"1.000000e+00 {BOX_LINE}", NAMES),
        (f"1 {BOX_LINE} 0.97", NAMES),
        ("1 0.125 0.5 0.25 0.25 0.375 0.5 0.25 0.75", NAMES),
        (f"1 {BOX_LINE} 0.9 0.9 0.1 0.1", NAMES + "kpt_shape: [2, 2]"),
    ],
    ids=["whitespace", "numpy", "confidence", "polygon", "keypoints"],
)
def test_label_variant_yields_the_same_box(tmp_path, labels, config):
    source = write_single_image(tmp_path, labels, config)
    assert format_tags(source.training()) == {"images/a.jpg": "fox"}
    assert read_boxes(source, source.training()) == [[EXPECTED_BOX]]


@pytest.mark.parametrize("coordinates", ["", "0.5 0.5", "0.5 0.5 0 0", "15 10 30 20", "0,5 0,5 0,2 0,2"])
def test_invalid_box_keeps_its_tag_and_is_reported(tmp_path, capsys, coordinates):
    source = write_single_image(tmp_path, f"0 {BOX_LINE}\n1 {coordinates}")
    assert format_tags(source.training()) == {"images/a.jpg": "fox owl"}
    assert source.truth(source.training()) is None
    assert "a.txt, line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "config", "message"),
    [
        (f"2 {BOX_LINE}", NAMES, "line 1: the class index 2 has no name"),
        (f"fox {BOX_LINE}", NAMES, "'fox', which is not a class index"),
        (BOX_LINE, NAMES, "'0.25', which is not a class index"),
        (f"0 {BOX_LINE}", "names: [owl", "not valid YAML"),
        (f"0 {BOX_LINE}", NAMES + "train: missing", "train is missing, but there are no such images"),
    ],
)
def test_file_that_does_not_determine_the_tags_is_rejected(tmp_path, labels, config, message):
    with pytest.raises(InputError, match=message):
        write_single_image(tmp_path, labels, config).training()


def test_class_names_are_not_parsed_as_yaml_scalars(tmp_path):
    source = write_single_image(tmp_path, f"0 {BOX_LINE}\n1 {BOX_LINE}", "names: [no, 007]")
    assert source.training().classes == ("007", "no")


@pytest.mark.parametrize("val_entry", ["", "val: images", "val: ../valid/missing"])
def test_holdout_applies_without_a_distinct_val_split(tmp_path, val_entry):
    texts = {f"labels/{index}.txt": f"0 {BOX_LINE}" for index in range(10)}
    texts["data.yaml"] = f"{NAMES}train: images\n{val_entry}"
    source = write_dataset(tmp_path, [f"images/{index}.jpg" for index in range(10)], texts)
    assert (len(source.training()), len(source.evaluation())) == (9, 1)


def test_unlabeled_evaluation_split_has_unknown_tags(tmp_path):
    write_single_image(tmp_path, f"0 {BOX_LINE}", NAMES + "train: images\ntest: unlabeled")
    write_images(tmp_path, ["unlabeled/b.jpg"])
    source = YOLO(tmp_path / "data.yaml", eval_split="test")
    assert format_tags(source.evaluation()) == {"unlabeled/b.jpg": "owl?"}
    assert source.truth(source.evaluation()) is None


def test_conflicting_class_name_lists_are_rejected(tmp_path):
    texts = {"train/a.txt": f"0 {BOX_LINE}", "train/classes.txt": "owl\nfox", "val/classes.txt": "fox\nowl"}
    with pytest.raises(InputError, match="different class names"):
        write_dataset(tmp_path, ["train/a.jpg"], texts).training()
