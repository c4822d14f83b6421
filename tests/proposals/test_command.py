import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import micl
from micl.cli import main as cli
from micl.data.cache import ArrayCache
from micl.data.listing import find_images
from micl.data.proposals import get_proposals
from micl.proposals.search import SelectiveSearch


@pytest.fixture
def images(tmp_path, monkeypatch, scene):
    monkeypatch.setenv("MICL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "images").joinpath("more").mkdir(parents=True)
    image = Image.fromarray(scene[0])
    image.save(directory / "image (1), é.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(directory / "more" / "rotated.png", exif=exif)
    return directory


def read_output(path="proposals.npz"):
    with np.load(path) as archive:
        return {name: boxes.tolist() for name, boxes in archive.items()}


@pytest.mark.parametrize("mode", ["fast", "quality"])
def test_output_has_the_boxes_of_each_upright_image_under_its_name(images, scene, mode):
    assert cli.main(["proposals", f"images={images}", f"proposer={mode}"]) == 0
    expected = micl.propose(scene[0], mode).tolist()
    assert read_output() == {"more/rotated.png": expected, "image (1), é.png": expected}


def test_propose_takes_a_path_an_image_or_a_tensor(images, scene):
    pixels = scene[0]
    for source in (
        images / "more/rotated.png",
        Image.fromarray(pixels),
        torch.tensor(pixels).permute(2, 0, 1),
    ):
        assert np.array_equal(micl.propose(source), SelectiveSearch()(pixels))
    with pytest.raises(micl.InputError, match="Did you mean 'quality'"):
        micl.propose(pixels, "qualty")


def test_output_imports_unchanged_and_is_not_overread_output(images):
    overrides = ["proposals", f"images={images}"]
    assert cli.main([*overrides, "proposer=selectivesearch"]) == 0
    overrides += ["proposer=file", "proposer.path=proposals.npz"]
    assert cli.main([*overrides, "out=copy.npz"]) == 0
    assert read_output("copy.npz") == read_output()
    assert cli.main(overrides) == 2


def test_unreadable_images_are_named_and_the_rest_are_read_output(images, capsys):
    (images / "truncated.png").write_bytes((images / "more/rotated.png").read_bytes()[:9000])
    (images / "empty.jpg").touch()
    assert cli.main(["proposals", f"images={images}"]) == 2
    message = capsys.readouterr().err
    assert "truncated.png" in message and "empty.jpg" in message and "2 of 4" in message
    assert len(before := read_output()) == 2
    assert cli.main(["proposals", f"images={images / 'truncated.png'}"]) == 2
    assert read_output() == before


def test_out_cannot_be_an_image(images):
    before = (path := images / "more/rotated.png").read_bytes()
    assert cli.main(["proposals", f"images={path}", f"out={path}"]) == 2
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "arrays",
    [
        {"embeddings": np.ones((3, 4), np.float32)},
        {"a.jpg": np.ones((3, 512), np.float32)},
        {"a.jpg": np.ones((3, 4), np.float32), "b.jpg": np.ones((3, 4), np.int64)},
    ],
)
def test_out_does_not_replace_another_kind_of_npz_file(images, tmp_path, capsys, arrays):
    np.savez(path := tmp_path / "other.npz", **arrays)
    before = path.read_bytes()
    assert cli.main(["proposals", f"images={images}", f"out={path}"]) == 2
    assert path.read_bytes() == before and "not replaced" in capsys.readouterr().err


def test_out_replaces_an_earlier_output_unless_it_is_in_the_input_directory(images):
    command = ["proposals", "out=saved/all.npz"]
    assert cli.main([*command, f"images={images / 'more'}"]) == 0
    assert cli.main([*command, f"images={images}"]) == 0
    assert cli.main([*command, f"images={images}", "proposer=file", "proposer.path=saved"]) == 2
    assert len(read_output("saved/all.npz")) == 2


def test_cache_runs_one_search_per_content_and_proposer(images, monkeypatch):
    modes = []
    search = SelectiveSearch.__call__
    monkeypatch.setattr(
        SelectiveSearch, "__call__", lambda self, x: modes.append(self.mode) or search(self, x)
    )
    (images / "copy.png").write_bytes((images / "more/rotated.png").read_bytes())
    copy, _, original = find_images(images)[0]
    first, second = (get_proposals(image, SelectiveSearch(), ArrayCache()) for image in (original, copy))
    get_proposals(copy, SelectiveSearch("quality"), ArrayCache())
    assert torch.equal(first, second)
    assert modes == ["fast", "quality"]
