import numpy as np
import pytest
import torch
from PIL import Image

from micl.boosting.stumps import Stumps
from micl.errors import InputError
from micl.inference.model_directory import Model
from micl.models.sliding_window import SlidingWindowConfig, WindowDetector
from micl.ops.boxes import iou


def make_rectangle_detector(stump_count=4):
    """Returns a detector of vertical edges at the window's sides and horizontal edges at its ends."""
    features = np.array([[0, 0, 1, 1, 7], [0, 5, 1, 6, 7], [4, 1, 0, 5, 1], [4, 1, 7, 5, 8]])
    stumps = Stumps(np.arange(4), np.full(4, 200, np.uint8), np.ones(4, np.float32), -0.75)
    return WindowDetector(SlidingWindowConfig((24, 32)), features, stumps[:stump_count])


def make_rectangle_image(size, box):
    image = Image.new("RGB", size, "white")
    image.paste("black", box)
    return image


@pytest.mark.parametrize(
    ("size", "box"),
    [
        ((200, 90), (150, 20, 180, 60)),
        ((200, 300), (20, 90, 140, 250)),
        ((3000, 1500), (2000, 300, 2600, 1100)),
    ],
)
def test_object_is_detected_once_in_original_image_coordinates(size, box):
    (detections,) = make_rectangle_detector().detect([make_rectangle_image(size, box)])
    assert iou(detections.boxes[0], torch.tensor(box)) > 0.65
    assert (
        detections.scores[0] == pytest.approx((1 + 3.25 / 4.25) / 2)
        and detections.scores[0] > detections.scores[1]
    )
    assert iou(detections.boxes[:, None], detections.boxes).triu(1).max() <= 0.3 + 1e-6


@pytest.mark.parametrize("size", [(500, 375), (1500, 375), (3750, 375), (375, 3750)])
def test_small_object_is_detected_at_any_aspect_ratio(size):
    box = (size[0] - 90, size[1] - 100, size[0] - 60, size[1] - 60)
    (detections,) = make_rectangle_detector().detect([make_rectangle_image(size, box)])
    assert iou(detections.boxes[0], torch.tensor(box)) > 0.65


def test_staged_detections_match_detectors_with_fewer_stumps():
    detector, image = make_rectangle_detector(), make_rectangle_image((200, 90), (150, 20, 180, 60))
    config = detector.architecture.scan
    staged = detector.detect_staged(config.build_pyramid(image), [1, 3, 4])
    for count, detections in zip([1, 3, 4], staged, strict=True):
        (expected,) = make_rectangle_detector(count).detect([image])
        assert torch.equal(detections.boxes, expected.boxes)
        assert torch.equal(detections.scores, expected.scores)


@pytest.mark.parametrize("size", [(1, 1), (20, 20), (5000, 31)])
def test_image_smaller_than_the_window_has_no_detections(size):
    (detections,) = make_rectangle_detector().detect([Image.new("RGB", size)])
    assert detections.boxes.shape == (0, 4)


def test_saved_detector_round_trips_and_out_of_range_features_are_rejected(tmp_path):
    detector, images = make_rectangle_detector(), [make_rectangle_image((200, 90), (150, 20, 180, 60))]
    model = Model(detector.architecture, detector, ("box",), [0.5], [])
    model.save(tmp_path)
    (loaded,), (expected,) = Model.load(tmp_path).network.detect(images), detector.detect(images)
    torch.testing.assert_close(vars(loaded), vars(expected), atol=0, rtol=0)
    detector.features[0, 3] = 7
    model.save(tmp_path)
    with pytest.raises(InputError, match="damaged"):
        Model.load(tmp_path)


@pytest.mark.parametrize("window", [(30, 32), (200, 200)])
def test_unsupported_window_size_is_rejected(window):
    with pytest.raises(InputError, match=r"scan\.window"):
        SlidingWindowConfig(window)
