import json
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import ExifTags, Image

import micl
from micl.config import components
from micl.data.classes import NO_CLASS_NAMES
from micl.data.coco import COCO
from micl.data.tag_sources import ClassDirectories, TagTable
from micl.errors import InputError
from tests import small_runs
from tests.data.image_files import format_tags, truncate_file, write_images


def make_table_source(tmp_path, text, **overrides):
    (tmp_path / "tags.csv").write_text("image,tags\n" + text)
    return TagTable(root=tmp_path / "images", tags=tmp_path / "tags.csv", **overrides)


def test_directories_are_classes_and_a_duplicate_in_two_has_both(tmp_path):
    write_images(
        tmp_path, ["cat/a.jpg", "cat/old/b.png", "Dog/c.jpg", "none/d.jpg", "outside.jpg", ".trash/e.jpg"]
    )
    shutil.copy(tmp_path / "Dog/c.jpg", tmp_path / "cat/same.jpg")
    expected = {"Dog/c.jpg": "cat Dog", "cat/a.jpg": "cat", "cat/old/b.png": "cat", "none/d.jpg": ""}
    assert format_tags(ClassDirectories(root=tmp_path).training()) == expected


def test_empty_directory_has_no_class_and_unknown_directory_has_unknown_tags(tmp_path):
    write_images(tmp_path, ["fox/a.jpg", "Empty/b.jpg", "blank/c.jpg", "unknown/d.jpg"])
    expected = {"Empty/b.jpg": "", "blank/c.jpg": "", "fox/a.jpg": "fox", "unknown/d.jpg": "fox?"}
    assert format_tags(ClassDirectories(root=tmp_path).training()) == expected
    assert ClassDirectories(root=tmp_path, negatives=()).training().classes == ("blank", "Empty", "fox")


@pytest.mark.parametrize("name", ["tags", "folders"])
def test_config_default_of_negatives_equals_the_dataclass_default(name):
    config = yaml.safe_load((Path(__file__).parents[2] / f"conf/data/{name}.yaml").read_text())
    assert tuple(config["negatives"]) == NO_CLASS_NAMES


@pytest.mark.parametrize(
    ("names", "message"),
    [(["train/cat/a.jpg", "val/cat/b.jpg"], "splits, not classes"), (["a.jpg"], "no directories")],
)
def test_root_without_class_directories_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        ClassDirectories(root=write_images(tmp_path, names)).training()


def test_missing_and_truncated_images_are_named_together(tmp_path):
    truncate_file(write_images(tmp_path / "images", ["a.jpg", "truncated.jpg"]) / "truncated.jpg")
    with pytest.raises(InputError, match=r"(?s)3 images.*absent\.jpg.*missing\.jpg.*truncated\.jpg"):
        make_table_source(tmp_path, "a.jpg,cat\ntruncated.jpg,\nabsent.jpg,\nmissing.jpg,cat\n").training()


@pytest.mark.parametrize(
    ("name", "message"), [("1.jpg", "could be a/1.jpg or b/1.jpg"), ("../2.jpg", "is not under")]
)
def test_name_never_matches_another_image(tmp_path, name, message):
    write_images(tmp_path, ["images/a/1.jpg", "images/b/1.jpg", "images/2.jpg", "2.jpg"])
    with pytest.raises(InputError, match=message):
        make_table_source(tmp_path, f"{name},cat\n").training()


def test_config_records_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = components.instantiate_class(ClassDirectories, {"root": "images"})
    assert components.to_config(source)["root"] == str(tmp_path / "images")


@pytest.fixture(params=["coco", "voc"])
def boxes_path(request, tmp_path):
    """Annotates one cat in a.jpg, and no other image."""
    write_images(tmp_path / "images", ["trip/a.jpg", "b.jpg"])
    if request.param == "coco":
        content = {
            "images": [{"id": 5, "file_name": "a.jpg"}],
            "categories": [{"id": 3, "name": "Cat"}],
            "annotations": [{"image_id": 5, "category_id": 3, "bbox": [4, 5, 16, 25]}],
        }
        (tmp_path / "boxes.json").write_text(json.dumps(content))
        return tmp_path / "boxes.json"
    corners = "<xmin>5</xmin><ymin>6</ymin><xmax>20</xmax><ymax>30</ymax>"
    (tmp_path / "a.xml").write_text(
        f"<annotation><object><name>cat</name><bndbox>{corners}</bndbox></object></annotation>"
    )
    return tmp_path


def test_ground_truth_is_matched_to_images_by_name(tmp_path, boxes_path):
    source = make_table_source(tmp_path, "trip/a.jpg,cat\nb.jpg,\n", boxes=boxes_path)
    assert [ground_truth.boxes.tolist() for ground_truth in source.truth(source.training())] == [
        [],
        [[4, 5, 20, 30]],
    ]


def test_tagged_image_without_boxes_is_not_scored_as_empty(tmp_path, boxes_path, capsys):
    source = make_table_source(tmp_path, "trip/a.jpg,cat\nb.jpg,cat\n", boxes=boxes_path)
    unannotated, annotated = source.truth(source.training())
    assert unannotated is None and len(annotated.boxes) == 1
    assert "b.jpg" in capsys.readouterr().err


@pytest.mark.slow
def test_unusual_images_and_names_pass_through_train_predict_and_export(tmp_path):
    sizes = {
        "large.jpg": (4000, 3000),
        "tiny.png": (20, 20),
        "panorama.webp": (1000, 100),
        "=rotated.JPG": (90, 60),
    }
    write_images(images := tmp_path / "images", [f"{n}.jpg" for n in range(4)])
    for name, size in sizes.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if "rotated" in name else 1
        Image.new("RGB", size, "teal").save(images / name, exif=exif)
    make_table_source(
        tmp_path, "".join(f"{name},../<script>\n" for name in sizes) + "0,../<script>\n1,\n2,\n3,\n"
    )
    overrides = [f"data.root={images}", f"data.tags={tmp_path}/tags.csv", f"store.root={tmp_path}/cache"]
    micl.train(*overrides, *small_runs.FAST_BUILT_IN, data="tags", out=(run := tmp_path / "run"))
    micl.predict(
        model=run, images=images, out=tmp_path / "a.json", pictures=tmp_path / "visualizations", min_score=0
    )
    assert Image.open(tmp_path / "visualizations/=rotated.JPG.boxes.jpg").size == (213, 320)
    exported = COCO(micl.export(model=run, format="coco", out=tmp_path / "dataset"))
    data = exported.training()
    assert {image_info.name: image_info.size for image_info in data.photos}["=rotated.jpg"] == (60, 90)
    assert sorted(format_tags(data).values()) == [""] * 3 + ["../<script>"] * 5
    for image_info, ground_truth in zip(data.photos, exported.truth(data), strict=True):
        assert (ground_truth.boxes[:, 2] <= image_info.width).all() and (
            ground_truth.boxes[:, 3] <= image_info.height
        ).all()
