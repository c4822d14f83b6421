from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from micl.training.frozen.copy_paste import CopyPaste
from micl.training.frozen.instance_pool import build_instance_pools
from tests.training.frozen.test_instance_pool import SIDE, write_source_images

COPY_PASTE = CopyPaste(
    share=1, limit=9, weight=1, in_place=0, groups=2, group_size=3, min_size=0.2, max_size=0.5
)


@pytest.mark.parametrize("in_place", [0, 1])
@pytest.mark.parametrize("seed", range(4))
def test_each_assigned_patch_shows_its_instances_class_and_lies_in_its_box(tmp_path, in_place, seed):
    sources = write_source_images(tmp_path, [(0, (8, 6, 12, 14))], [(1, (7, 7, 13, 12))])
    image_info, targets = replace(COPY_PASTE, in_place=in_place)._write_image(
        tmp_path / "output.jpg", sources, build_instance_pools(sources), np.random.default_rng(seed)
    )
    colors = np.asarray(Image.open(image_info.path).resize((SIDE, SIDE), Image.Resampling.BOX)).reshape(-1, 3)
    (cells,) = (targets.instance_ids >= 0).nonzero()
    instance_ids, centers = targets.instance_ids[cells], np.stack([cells % SIDE, cells // SIDE], 1) + 0.5
    # Covering a sixteenth of a patch, at a corner, can be enough for the assignment.
    assert len(set(instance_ids)) >= 2 and (colors[cells, targets.classes[instance_ids]] > 10).all()
    boxes = targets.boxes[instance_ids]
    assert (boxes[:, :2] - 0.5 < centers).all() and (centers < boxes[:, 2:] + 0.5).all()
    if in_place:
        center_x = (targets.boxes[:, 0] + targets.boxes[:, 2]) / 2
        assert len(set(targets.classes)) == 1 and center_x.min() < center_x[0] < center_x.max()


def test_without_source_instances_nothing_is_pasted(tmp_path):
    sources = write_source_images(tmp_path, [(0, (8, 8, 11, 11))], [])
    for seed in range(4):
        _, targets = COPY_PASTE._write_image(
            tmp_path / "output.jpg", sources, build_instance_pools(sources), np.random.default_rng(seed)
        )
        assert any(np.array_equal(targets.labels, original.labels) for original in sources.targets)
