from collections import Counter

from micl.training.frozen.tiles import index_tiles, oversample_foreground, split_images
from tests.training.frozen.helpers import build_stage


def test_only_the_scarce_foreground_tiles_of_long_images_are_repeated(tmp_path):
    context = build_stage(tmp_path, [(8, 8), (32, 8), (8, 80), (24, 8)], [[]] * 4).context
    assert index_tiles(context.data.photos) == [range(1), range(1, 8), range(8, 27), range(27, 32)]
    tiles, foreground = split_images(context, context.data.photos), {0, 2, 3, 10, 27, 28, 29, 30}
    counts = Counter(oversample_foreground(tiles, [index in foreground for index in range(32)]))
    assert counts == dict.fromkeys(range(32), 1) | {2: 2, 3: 2, 10: 4}


def test_each_tile_has_its_own_cache_key_and_is_not_split_again(tmp_path):
    context = build_stage(tmp_path, [(2000, 2)], [[]]).context
    tiles = split_images(context, context.data.photos)
    assert len(set(context.get_image_hashes(tiles))) == 63 and split_images(context, tiles) == tiles
