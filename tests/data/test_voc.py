import re
import shutil

import pytest
from torchvision import datasets

from micl.data.voc import VOC
from micl.errors import InputError
from tests.data.dataset_files import write_files
from tests.data.image_files import format_tags, write_images

BOX = "<bndbox><xmin>5</xmin><ymin>6</ymin><xmax>20</xmax><ymax>30</ymax></bndbox>"
PERSON = f"<object><name>person</name><difficult>0</difficult>{BOX}</object>"
HEADER = "<filename>000001.jpg</filename><size><width>60</width><height>40</height></size>"
CLEAN = f"<annotation>{HEADER}{PERSON}</annotation>"
VARIANTS = {
    "clean": CLEAN,
    "floats": CLEAN.replace(">5<", ">5.0<").replace(">20<", "> 2e1\n<"),
    "no difficult": CLEAN.replace("<difficult>0</difficult>", ""),
    "another order": CLEAN.replace("<xmin>5</xmin>", "").replace("</ymax>", "</ymax><xmin>5</xmin>"),
    "size 0": CLEAN.replace(">60<", ">0<").replace(">40<", ">0<"),
    "a wrong filename": CLEAN.replace("000001.jpg", "IMG_7.png"),
    "parts": CLEAN.replace("<object>", f"<object><part><name>hand</name>{BOX.replace('5', '9')}</part>"),
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("><", ">\r\n<"),
    "a namespace": CLEAN.replace("<annotation>", '<annotation xmlns="urn:voc" verified="yes">'),
    "spaces in the name": CLEAN.replace("person", "\n person "),
}


def write_dataset(directory, trainval, test=()):
    write_images(
        directory / "JPEGImages", [f"{offset:06}.jpg" for offset in range(1, len(trainval) + len(test) + 1)]
    )
    (directory / "Annotations").mkdir()
    (directory / "ImageSets/Main").mkdir(parents=True)
    for split, files, first_index in (("trainval", trainval, 1), ("test", test, len(trainval) + 1)):
        for index, text in enumerate(files, first_index):
            (directory / f"Annotations/{index:06}.xml").write_text(text, encoding="utf-8")
        (directory / f"ImageSets/Main/{split}.txt").write_text(
            "".join(f"{first_index + offset:06}\r\n" for offset in range(len(files)))
        )
    return VOC(root=directory)


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variant_is_read_like_the_clean_file(tmp_path, variant):
    source = write_dataset(tmp_path, [VARIANTS[variant]])
    data = source.training()
    assert format_tags(data) == {"000001.jpg": "person"} and data.photos[0].size == (60, 40)
    (truth,) = source.truth(data)
    assert (truth.boxes.tolist(), truth.difficult.tolist()) == ([[4, 5, 20, 30]], [False])


@pytest.mark.parametrize(
    ("xmax", "cause"), [("2", "swapped"), ("5", "empty"), ("", "four numbers"), ("20,5", "four numbers")]
)
def test_invalid_box_is_reported_and_dropped(tmp_path, capsys, xmax, cause):
    source = write_dataset(
        tmp_path, [f"<annotation>{PERSON}{PERSON.replace('>20<', f'>{xmax}<')}</annotation>"]
    )
    assert format_tags(source.training()) == {"000001.jpg": "person"}
    assert source.truth(source.training())[0].boxes.tolist() == [[4, 5, 20, 30]]
    assert re.search(rf"000001\.xml, object 2 .*{cause}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(CLEAN[:-9], "not valid XML"), ("<html/>", "not a VOC"), (CLEAN.replace("person", ""), "no <name>")],
)
def test_malformed_file_is_rejected(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"000002\.xml.*{cause}"):
        write_dataset(tmp_path, [CLEAN, text]).training()


def test_class_with_only_difficult_objects_is_neither_present_nor_absent(tmp_path):
    difficult = PERSON.replace(">0<", ">1<")
    files = [f"<annotation>{objects}</annotation>" for objects in (difficult, PERSON + difficult, "")]
    assert list(format_tags(write_dataset(tmp_path, files).training()).values()) == ["person?", "person", ""]


@pytest.mark.parametrize("root", ["", "VOCdevkit", "VOCdevkit/VOC2007"])
def test_root_may_be_any_of_three_levels(tmp_path, root):
    write_dataset(tmp_path / "VOCdevkit/VOC2007", [CLEAN], [CLEAN])
    assert format_tags(VOC(root=tmp_path / root).evaluation()) == {"000002.jpg": "person"}


def test_missing_directory_or_split_is_reported(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        VOC(root=tmp_path / "no").training()
    write_dataset(tmp_path, [CLEAN])
    with pytest.raises(InputError, match=r"'val' needs.*\(test, trainval\)"):
        VOC(root=tmp_path, eval_split="val").evaluation()


def test_test_images_with_withheld_annotations_have_no_ground_truth(tmp_path):
    write_dataset(tmp_path, [CLEAN], [CLEAN, CLEAN])
    (tmp_path / "Annotations/000003.xml").unlink()
    source = VOC(2012, tmp_path)
    assert set(format_tags(source.evaluation()).values()) == {"person?"}
    assert source.truth(source.evaluation()) is None


def test_each_archive_is_downloaded_once(tmp_path, monkeypatch):
    write_dataset(tmp_path / "archive", [CLEAN], [CLEAN])
    downloads = []

    def extract_archive(url, root, **_):
        downloads.append(url.rpartition("/")[2])
        shutil.copytree(tmp_path / "archive", f"{root}/VOCdevkit/VOC2007", dirs_exist_ok=True)

    monkeypatch.setenv("MICL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.voc, "download_and_extract_archive", extract_archive)
    assert [len(VOC().training()), len(VOC().evaluation())] == [1, 1]
    assert downloads == ["VOCtrainval_06-Nov-2007.tar", "VOCtest_06-Nov-2007.tar"]


def test_download_error_suggests_data_root(tmp_path, monkeypatch):
    def raise_error(*_, **__):
        raise OSError("no route")

    monkeypatch.setenv("MICL_CACHE", str(tmp_path))
    monkeypatch.setattr(datasets.voc, "download_and_extract_archive", raise_error)
    with pytest.raises(InputError, match=r"no route.*data\.root"):
        VOC().training()


def get_tags_by_file_name(data):
    return {name.rpartition("/")[2]: tags for name, tags in format_tags(data).items()}


@pytest.mark.parametrize(
    ("image_directory", "xml_directory"),
    [
        (".", "."),
        ("images", "images"),
        ("images", "annotations"),
        ("JPEGImages", "Annotations"),
        ("JPEGImages", "JPEGImages"),
        ("camera/roll", "outputs"),
        (".", "outputs"),
    ],
)
def test_dataset_without_lists_uses_all_images(tmp_path, image_directory, xml_directory):
    image_names = [f"{image_directory}/{name}" for name in ("a.jpg", "b.JPG.jpg", "c.png", "d.jpg")]
    texts = {f"{xml_directory}/{name}": CLEAN for name in ("a.xml", "b.JPG.xml", "c.png.XML")}
    write_files(tmp_path, image_names, texts)
    source = VOC(root=tmp_path, eval_split=None)
    expected = {"a.jpg": "person", "b.JPG.jpg": "person", "c.png": "person", "d.jpg": ""}
    assert get_tags_by_file_name(source.training()) == expected
    assert [len(truth.boxes) for truth in source.truth(source.training())] == [1, 1, 1, 0]
    assert "d.jpg" in source.get_reading_notes()[0]


@pytest.mark.parametrize(
    "directories",
    [
        ("IMAGES", "ANNOTATIONS", "Validation_Images", "Validation_Annotations"),
        ("train", "train", "valid", "valid"),
        ("images/train", "annotations/train", "images/val", "annotations/val"),
        ("train/images/person", "train/annotations", "validation/images/dog", "validation/annotations"),
    ],
)
def test_splits_are_inferred_from_directory_names(tmp_path, directories):
    train_images, train_xml, val_images, val_xml = directories
    texts = {f"{train_xml}/a.xml": CLEAN, f"{val_xml}/a.xml": "<annotation/>"}
    write_files(tmp_path, [f"{train_images}/a.jpg", f"{val_images}/a.jpg"], texts)
    for source in VOC(None, tmp_path, "train", "val", holdout=0.5), VOC(root=tmp_path, eval_split="val"):
        assert format_tags(source.training()) == {f"{train_images}/a.jpg": "person"}
        assert format_tags(source.evaluation()) == {f"{val_images}/a.jpg": ""}


def test_directory_without_annotations_is_reported_as_unused(tmp_path):
    write_files(tmp_path, ["images/a.jpg", "masks/a.png"], {"annotations/a.xml": CLEAN})
    source = VOC(root=tmp_path, eval_split=None)
    assert format_tags(source.training()) == {"images/a.jpg": "person"}
    assert source.list_unused_images() == ["masks/a.png"]


def test_holdout_replaces_a_missing_val_split_but_not_a_misspelled_one(tmp_path):
    write_files(tmp_path, ["a.jpg", "b.jpg"], {"a.xml": CLEAN, "b.xml": CLEAN})
    source = VOC(None, tmp_path, "train", "val", holdout=0.5)
    assert sorted(format_tags(source.training()) | format_tags(source.evaluation())) == ["a.jpg", "b.jpg"]
    assert len(source.truth(source.evaluation())) == 1
    with pytest.raises(InputError, match="'tset' needs"):
        VOC(None, tmp_path, "train", "tset", holdout=0.5).evaluation()


def test_nested_dataset_of_another_year_is_not_read_without_its_lists(tmp_path):
    write_dataset(tmp_path / "VOC2012", [CLEAN], [CLEAN])
    with pytest.raises(InputError, match=r"contains .*VOC2012"):
        VOC(root=tmp_path, eval_split=None).training()


def test_listed_image_without_xml_file_has_no_class(tmp_path):
    source = write_dataset(tmp_path, [CLEAN, CLEAN], [CLEAN, CLEAN])
    for stem in "000002", "000004":
        (tmp_path / f"Annotations/{stem}.xml").unlink()
    assert format_tags(source.training()) == {"000001.jpg": "person", "000002.jpg": ""}
    assert [len(truth.boxes) for truth in source.truth(source.evaluation())] == [1, 0]


@pytest.mark.parametrize("has_split_list", [True, False])
@pytest.mark.parametrize("has_xml", [True, False])
def test_class_lists_provide_tags(tmp_path, has_xml, has_split_list):
    texts = {
        "ImageSets/Main/red_fox_default.txt": "a  1\r\nb c -1\r\nd  0\r\n",
        "ImageSets/Main/owl_default.txt": "b c\t1\n",
        "ImageSets/Main/small_default.txt": "a\n",
    }
    texts |= {"ImageSets/Main/default.txt": "a\nb c\nd\n"} if has_split_list else {}
    texts |= {f"Annotations/{stem}.xml": "<annotation/>" for stem in ("a", "b c", "d") if has_xml}
    write_files(tmp_path, [f"JPEGImages/{stem}.jpg" for stem in ("a", "b c", "d")], texts)
    source = VOC(root=tmp_path, train_split="default", eval_split=None)
    assert format_tags(source.training()) == {"a.jpg": "red_fox", "b c.jpg": "owl", "d.jpg": "red_fox?"}
    assert source.truth(source.training()) is None


def test_class_list_that_only_repeats_xml_objects_is_ignored(tmp_path):
    source = write_dataset(tmp_path, [CLEAN, "<annotation/>"])
    (tmp_path / "ImageSets/Main/old_name_trainval.txt").write_text("000001  1\n000002 -1\n")
    assert format_tags(source.training()) == {"000001.jpg": "person", "000002.jpg": ""}


def test_malformed_class_list_line_is_rejected(tmp_path):
    source = write_dataset(tmp_path, ["<annotation/>"] * 2)
    (tmp_path / "ImageSets/Main/fox_trainval.txt").write_text("000001 1\n000002 yes\n")
    with pytest.raises(InputError, match=r"fox_trainval\.txt.*000002 yes"):
        source.training()
