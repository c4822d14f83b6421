import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from micl.errors import InputError
from micl.proposals.imported import ProposalFile
from micl.structures import Photo

BOXES = [[0, 0, 200, 100], [10, 20, 150, 60]]
INCLUSIVE = np.array([[0, 0, 199, 99], [10, 20, 149, 59]])
MATLAB = np.array([[1, 1, 100, 200], [21, 11, 60, 150]])


def load_boxes(path, name="000005.jpg"):
    return ProposalFile(path).load_boxes(Photo(Path(name), name, 200, 100, 1)).tolist()


def make_cell_array(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def write_pickle(path, content, protocol=None):
    path.write_bytes(pickle.dumps(content, protocol))
    return path


@pytest.mark.parametrize(
    "names", [make_cell_array(["000005", "000007"]), ["000005", "000007.jpg"], [5.0, 7.0]]
)
@pytest.mark.parametrize("dtype", [np.float64, np.uint16])
def test_matlab_boxes_are_one_based_and_start_with_y(tmp_path, names, dtype):
    savemat(
        tmp_path / "a.mat", {"images": names, "boxes": make_cell_array([MATLAB.astype(dtype), MATLAB[1:]])}
    )
    assert load_boxes(tmp_path / "a.mat") == BOXES
    assert load_boxes(tmp_path / "a.mat", "000007.jpg") == BOXES[1:]


@pytest.mark.parametrize("count", [1, 2])
def test_matlab_file_of_one_image_is_read(tmp_path, count):
    savemat(
        tmp_path / "a.mat",
        {"images": make_cell_array(["000005"]), "boxes": make_cell_array([MATLAB[:count]])},
    )
    assert load_boxes(tmp_path / "a.mat") == BOXES[:count]


@pytest.mark.parametrize("variable", ["boxes", "bboxes"])
@pytest.mark.parametrize("name", ["000005.jpg", "trip/a.b.png"])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_mcg_file_is_matched_by_its_name_and_read_on_demand(tmp_path, variable, name, count):
    (path := (tmp_path / name).with_suffix(".mat")).parent.mkdir(exist_ok=True)
    savemat(path, {variable: MATLAB[:count].astype(float), "scores": np.ones((count, 1))})
    (tmp_path / "000007.mat").write_text("another image's file, which must not be read")
    assert load_boxes(tmp_path, name) == BOXES[: max(count, 1)]


def test_image_without_an_mcg_file_is_named(tmp_path):
    savemat(tmp_path / "000007.mat", {"boxes": MATLAB})
    with pytest.raises(InputError, match=r"no proposals for 000005\.jpg.*'000007'"):
        load_boxes(tmp_path)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "array",
    [INCLUSIVE.astype("u2"), INCLUSIVE.astype(">f4"), np.asfortranarray(INCLUSIVE), INCLUSIVE.tolist()],
)
def test_pickled_boxes_have_inclusive_corners(tmp_path, protocol, array):
    for ids in (
        [np.int64(5), 7],
        np.array([5, 7]),
        np.array(["000005", "7"]),
        make_cell_array(["000005", "7"]),
    ):
        content = {"indexes": ids, "boxes": [array, np.zeros((0, 4))], "scores": [np.ones(2), np.ones(0)]}
        path = write_pickle(tmp_path / "a.pkl", content, protocol)
        assert load_boxes(path) == BOXES
        assert load_boxes(path, "000007.jpg") == BOXES[:1]


def test_pickle_from_python_2_is_read(tmp_path):
    (tmp_path / "a.pkl").write_bytes(
        b"\x80\x02}(U\x07indexes]K\x05aU\x05boxes]cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x02K\x04\x86cnumpy\ndtype\nU\x02u2K\x00K\x01\x87R"
        b"(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x10"
        + INCLUSIVE.astype("<u2").tobytes()
        + b"tbau."
    )
    assert load_boxes(tmp_path / "a.pkl") == BOXES


def test_pickle_cannot_run_code(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="mkdir"):
        load_boxes(write_pickle(tmp_path / "a.pkl", {"indexes": [5], "boxes": [MkdirPayload()]}))
    np.savez(tmp_path / "a.npz", **{"000005.jpg": make_cell_array([MkdirPayload()])})
    with pytest.raises(InputError, match="cannot be read"):
        load_boxes(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "image_id"),
    [
        ("2008_000001.jpg", 2008000001),
        ("2008_000001.jpg", 20080000001),
        ("COCO_val2014_000000000139.jpg", 139),
        ("train2017/000000000139.jpg", 139),
        ("cats/a.b.png", "cats/a.b"),
    ],
)
def test_images_are_matched_by_voc_and_coco_ids(tmp_path, name, image_id):
    assert (
        load_boxes(write_pickle(tmp_path / "a.pkl", {"ids": [image_id], "boxes": [INCLUSIVE]}), name) == BOXES
    )


def test_directory_merges_its_files_and_refuses_a_conflict(tmp_path):
    write_pickle(tmp_path / "trainval.pkl", {"ids": [5], "boxes": [INCLUSIVE]})
    write_pickle(tmp_path / "test.PKL", {"ids": [7], "boxes": [INCLUSIVE[1:]]})
    (tmp_path / "._test.pkl").write_text("left by macOS")
    assert (load_boxes(tmp_path), load_boxes(tmp_path, "000007.jpg")) == (BOXES, BOXES[1:])
    write_pickle(tmp_path / "other.pkl", {"ids": [7], "boxes": [INCLUSIVE]})
    with pytest.raises(InputError, match="second, different"):
        load_boxes(tmp_path)


def test_duplicates_are_removed_and_a_one_pixel_overflow_is_clipped(tmp_path):
    content = {"ids": [5], "boxes": [[[0, 0, 200, 100], *INCLUSIVE]]}
    assert load_boxes(write_pickle(tmp_path / "a.pkl", content)) == BOXES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"boxes": [INCLUSIVE]}, "has no 'indexes'"),
        ([INCLUSIVE], "has no 'indexes'"),
        ({"ids": [], "boxes": []}, "contains no proposals"),
        ({"ids": [5, 7], "boxes": [INCLUSIVE]}, "names 2 images"),
        ({"ids": [1], "boxes": [INCLUSIVE]}, "no proposals for 000005.jpg"),
        ({"ids": [5], "boxes": [np.ones((4, 5))]}, "N x 4"),
        ({"ids": [5], "boxes": [[[0, 0, np.nan, 5]]]}, "finite"),
        ({"ids": [5], "boxes": [MATLAB]}, "does not fit"),
        ({"ids": [5], "boxes": [[[50, 50, 10, 10]]]}, "does not fit"),
    ],
)
def test_invalid_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_boxes(write_pickle(tmp_path / "a.pkl", content))


@pytest.mark.parametrize("name", ["a.mat", "a.pkl", "a.npz", "a.txt"])
def test_missing_or_corrupt_file_is_named(tmp_path, name):
    with pytest.raises(InputError, match="does not exist"):
        load_boxes(tmp_path / name)
    for content in (b"", b"<html>Not found</html>"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=name):
            load_boxes(tmp_path / name)
