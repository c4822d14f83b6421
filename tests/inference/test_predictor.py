import io
import json

import numpy as np
import pytest
import supervision
import torch
from PIL import Image

import micl
from tests.color_detector import make_image, save_model


@pytest.fixture
def predictor(tmp_path):
    return micl.load(save_model(tmp_path), allow_custom_code=True, accelerator="cpu")


def test_every_input_type_gives_the_same_boxes(predictor, tmp_path):
    make_image().save(path := tmp_path / "a.png")
    array = np.array(make_image())
    inputs = [path, str(path), make_image(), array, torch.from_numpy(array).permute(2, 0, 1)]
    assert [result.boxes.tolist() for result in predictor.predict(inputs)] == [[[16, 16, 32, 32]]] * 5


def test_min_score_overrides_the_class_thresholds(predictor):
    image = make_image(blue=(40, 8, 60, 20))
    assert predictor.predict(image).names == ["red"]
    assert predictor.predict(image, min_score=0).names == ["red", "blue"]


def test_an_unreadable_image_does_not_shift_the_rest_of_its_batch(predictor):
    predictor.batch_size = 2
    results = predictor.try_detect(["absent.jpg", make_image(red=None), make_image(), "b.jpg", "c.jpg"])
    box_counts = [None if isinstance(result, micl.InputError) else len(result) for result in results]
    assert box_counts == [None, 0, 1, None, None]
    with pytest.raises(micl.InputError, match=r"absent\.jpg"):
        predictor.predict("absent.jpg")


def test_supervision_accepts_a_prediction_even_an_empty_one(predictor):
    converted = predictor.predict(make_image(blue=(40, 8, 60, 20)), min_score=0).to_supervision()
    assert converted.box_area.tolist() == [256, 240]
    assert converted[converted.confidence < 0.5]["class_name"].tolist() == ["blue"]
    assert supervision.LabelAnnotator().annotate(np.array(make_image()), converted).shape == (48, 64, 3)
    assert len(predictor.predict(make_image(red=None)).to_supervision()) == 0


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [((20, 20), (320, 320)), ((2000, 200), (640, 64)), ((1, 3000), (1, 640)), ((500, 375), (500, 375))],
)
def test_a_notebook_displays_a_prediction_at_a_readable_size(predictor, size, expected_size):
    assert Image.open(io.BytesIO(predictor.predict(make_image(size))._repr_jpeg_())).size == expected_size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3}, "Upgrade micl"),
        ({"thresholds": [0.5]}, "1 thresholds for 2 classes"),
        ({"architecture": {"_target_": "micl.data.voc.VOC"}}, "VOC is not an architecture"),
        ({"architecture": {}}, "damaged"),
    ],
)
def test_an_invalid_model_file_is_rejected(tmp_path, changes, message):
    path = save_model(tmp_path) / "model/model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(micl.InputError, match=message):
        micl.load(tmp_path)
