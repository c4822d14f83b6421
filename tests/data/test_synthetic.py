import numpy as np

from micl.data.cache import hash_file
from micl.data.images import open_image
from micl.data.synthetic import OUTLINES, compose_scenes
from micl.data.voc import VOC


def test_scenes_are_deterministic_and_cover_every_class(tmp_path):
    hashes = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        compose_scenes(tmp_path / name, seed, trainval=4, test=1)
        data = VOC(root=tmp_path / name).training()
        assert data.classes == tuple(OUTLINES)
        hashes.append([hash_file(image.path) for image in data.photos])
    assert hashes[0] == hashes[1] != hashes[2]


def test_all_strong_edges_lie_in_ground_truth_boxes(tmp_path):
    compose_scenes(tmp_path, trainval=8, test=1)
    source = VOC(root=tmp_path)
    for image, ground_truth in zip(source.training().photos, source.truth(source.training()), strict=True):
        edges = np.abs(np.diff(np.asarray(open_image(image.path), dtype=int), axis=1)).max(-1) > 80
        assert edges.any() == bool(len(ground_truth.boxes))
        for x1, y1, x2, y2 in ground_truth.boxes.int().tolist():
            edges[y1:y2, max(x1 - 1, 0) : x2] = False
        assert not edges.any()
