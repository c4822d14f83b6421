import numpy as np
from PIL import Image

from micl.training.frozen.canvas import HEIGHT, WIDTH, Canvas
from tests.training.frozen.test_dense_targets import build_targets


def build_empty_canvas():
    return Canvas(Image.new("RGB", (9, 9)), build_targets([], [], np.zeros((4, 4))), 4)


def test_a_pasted_instance_gets_its_visible_box_and_occludes_earlier_ones():
    canvas = Canvas(Image.new("RGB", (9, 9)), build_targets([[0, 0, 1, 1]], [2], np.diag([3, 0, 0, 0])), 4)
    crop = np.full((HEIGHT // 2, WIDTH // 2, 4), 255, np.uint8)
    canvas.paste(crop, 0, 0, 0)
    canvas.paste(crop, 0, WIDTH // 4, 0)
    canvas.paste(crop, 1, WIDTH, HEIGHT)
    targets = canvas.build_targets()
    assert targets.instance_ids.reshape(4, 4).tolist() == [[1, 2, 2, -1]] * 2 + [[-1] * 4] * 2
    assert targets.boxes[1:].tolist() == [[0, 0, 1, 2], [1, 0, 3, 2]]
    assert targets.classes.tolist() == [2, 0, 0]
    assert np.array_equal(canvas.pixels[..., 0] == 255, canvas.labels == 1)


def test_an_instance_that_is_mostly_outside_keeps_its_mask_but_is_assigned_no_patches():
    canvas = build_empty_canvas()
    canvas.paste(np.full((HEIGHT // 4, WIDTH, 4), 255, np.uint8), 1, -3 * WIDTH // 4, 0)
    targets = canvas.build_targets()
    assert targets.labels.tolist() == [2] + [0] * 15
    assert (targets.instance_ids == -1).all()


def test_pixels_are_blended_by_alpha():
    canvas = build_empty_canvas()
    canvas.paste(np.array([[[200, 100, 0, 255], [200, 100, 0, 51]]], np.uint8), 0, 0, 0)
    np.testing.assert_allclose(canvas.pixels[0, :3], [[200, 100, 0], [40, 20, 0], [0, 0, 0]], atol=1)
    assert canvas.labels[0, :3].tolist() == [1, 0, 0]
