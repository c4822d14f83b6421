import torch

from micl.training.frozen.thumbnails import get_thumbnails
from tests.training.frozen.helpers import build_stage


def test_a_thumbnail_is_the_block_average_of_an_image_or_of_a_tile(tmp_path):
    objects = [[(0, (0, 0, 6, 4))], [(1, (8, 0, 12, 8))]]
    context = build_stage(tmp_path, [(8, 8), (24, 8)], objects).context
    thumbnails = get_thumbnails(context, 2)
    assert thumbnails.read(0).dtype == torch.uint8
    assert thumbnails.read(0).tolist() == [[[255, 128], [0, 0]], [[0, 0], [0, 0]], [[0, 0], [0, 0]]]
    green_rows = [thumbnails.read(index)[1, 0].tolist() for index in range(1, 6)]
    assert green_rows == [[0, 0], [0, 255], [255, 0], [0, 0], [0, 0]]
    assert get_thumbnails(context, 2) is thumbnails
