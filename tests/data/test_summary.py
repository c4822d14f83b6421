import shutil
from types import SimpleNamespace

from micl.data.summary import summarize_dataset
from micl.data.tag_sources import ClassDirectories, TagTable
from tests.data.image_files import write_images


def test_table_summary_has_counts_unlisted_images_and_skipped_columns(tmp_path):
    write_images(tmp_path, [f"{name}.png" for name in "abcdef"])
    (tmp_path / "tags.csv").write_text("image,tags,site\na,cat,x\nb,cat;dog,x\nc,empty,y\nd,NA,y\n")
    assert summarize_dataset(TagTable(root=tmp_path, tags=tmp_path / "tags.csv")) == [
        "Training images: 4, of which 1 have no class and 1 have unknown tags.",
        "  Images per class: 'cat' 2, 'dog' 1.",
        "Images under data.root that are not used: 2 (e.png, f.png).",
        "Tag columns: tags.",
        "Skipped columns: site.",
        "Tags read as no class: empty. To train one, list it in data.classes.",
        "Tags read as unknown: NA. To train one, list it in data.classes.",
    ]


def test_merged_duplicates_are_not_reported_as_unused(tmp_path):
    write_images(tmp_path, ["cat/a.png", "dog/b.png", "outside.png"])
    shutil.copy(tmp_path / "cat/a.png", tmp_path / "dog")
    assert summarize_dataset(ClassDirectories(root=tmp_path))[-1].endswith("not used: 1 (outside.png).")


def test_any_source_is_summarized_by_split(tmp_path):
    write_images(tmp_path, ["cat/a.png", "cat/b.png", "outside.png"])
    directories = ClassDirectories(root=tmp_path, holdout=0.5)
    source = SimpleNamespace(training=directories.training, evaluation=directories.evaluation)
    assert summarize_dataset(source)[2:] == [
        "Evaluation images: 1, of which 0 have no class.",
        "  Images per class: 'cat' 1.",
    ]
    source.root = tmp_path
    assert summarize_dataset(source)[-1].endswith("not used: 1 (outside.png).")
