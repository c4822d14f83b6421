import json

import pytest
import torch

from micl.data.seed_boxes import read_seed_boxes
from micl.errors import InputError
from micl.structures import Photo, TaggedPhotos


def read_seeds(directory, *boxes, **image_entry):
    """Each box is an image index, a category id and a `bbox`."""
    images = [Photo(directory / f"{index}.jpg", f"{index}.jpg", 60, 40, index) for index in range(3)]
    content = {
        "images": [
            {"id": str(index), "file_name": f"images\\{index}.jpg"} | image_entry for index in range(4)
        ],
        "categories": [{"id": 7, "name": "Horse"}, {"id": 8, "name": "dog"}],
        "annotations": [dict(zip(("image_id", "category_id", "bbox"), box, strict=True)) for box in boxes],
    }
    (directory / "boxes.json").write_text(json.dumps(content))
    return read_seed_boxes(
        directory / "boxes.json", TaggedPhotos(images, ("horse",), torch.tensor([[1], [1], [0]]))
    )


def test_boxes_of_the_class_in_training_images_are_returned_in_file_order(tmp_path):
    seeds = read_seeds(
        tmp_path, (1, 7, [1, 2, 10, 20]), (0, 8, [0, 0, 5, 5]), (3, 7, [0, 0, 5, 5]), (0, 7, [3, 3, 4, 4])
    )
    assert [(image_index, box.tolist()) for image_index, box in seeds] == [
        (1, [[1, 2, 11, 22]]),
        (0, [[3, 3, 7, 7]]),
    ]


@pytest.mark.parametrize(
    ("box", "image_entry", "message"),
    [
        ((0, 8, [1, 2, 10, 20]), {}, "no box of 'horse'"),
        ((2, 7, [1, 2, 10, 20]), {}, "not tagged 'horse'"),
        ((0, 7, [1, 2, -10, 20]), {}, r"annotations\[0\].*swapped"),
        ((0, 7, None), {}, "is missing"),
        ((0, 7, [1, 2, 10, 20]), {"width": 40, "height": 60}, "upright image is 60 x 40"),
    ],
)
def test_invalid_seed_boxes_are_rejected(tmp_path, box, image_entry, message):
    with pytest.raises(InputError, match=message):
        read_seeds(tmp_path, box, **image_entry)
