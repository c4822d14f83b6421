import csv
import json
import random
import re
import shutil

import pytest
import timm
import torch
from PIL import Image

import micl
from micl.cli import main as cli
from micl.data.formats.detections import read_detections, write_detections
from micl.data.voc import VOC
from micl.errors import InputError
from micl.structures import Detections
from tests import small_runs

RECIPE = [*small_runs.FAST, "detector.collages.share=0.2"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The overrides and the directory of a finished run."""
    directory = tmp_path_factory.mktemp("finished")
    overrides = small_runs.make_overrides(directory, RECIPE)
    micl.train(*overrides, out=directory / "run")
    return overrides, directory / "run"


def read_metrics(run):
    return json.loads((run / "metrics.json").read_bytes())


def read_weights(run):
    return (run / "model/weights.safetensors").read_bytes()


def test_a_run_writes_its_artifacts_and_removes_its_copy_paste_images(finished_run):
    _, run = finished_run
    assert {"config.yaml", "metrics.json", "pseudo_labels.json", "report.html", "model"} <= {
        path.name for path in run.iterdir()
    }
    assert {"map", "corloc", "corloc_with_difficult", "seconds", "peak_memory_mb"} <= read_metrics(run).keys()
    assert {"selected", "corloc_detector", "corloc_segmenter", "corloc_selected"} <= read_metrics(run)[
        "rounds"
    ][0].keys()
    assert not list(run.rglob("collages"))


def test_scrambled_training_boxes_change_the_score_and_nothing_that_is_learned(finished_run, tmp_path):
    overrides, run = finished_run
    scenes, generator = shutil.copytree(run.parent / "scenes", tmp_path / "scenes"), random.Random(0)
    for name in (scenes / "ImageSets/Main/trainval.txt").read_text().split():
        path = scenes / f"Annotations/{name}.xml"
        text = re.sub(
            r"(<[xy]min>)\d+", lambda match: f"{match[1]}{generator.randint(1, 9)}", path.read_text()
        )
        path.write_text(
            re.sub(r"(<[xy]max>)\d+", lambda match: f"{match[1]}{generator.randint(10, 30)}", text)
        )
    micl.train(*overrides, f"data.root={scenes}", out=tmp_path / "run")
    assert small_runs.read_outputs(tmp_path / "run") == small_runs.read_outputs(run)
    assert read_metrics(tmp_path / "run")["rounds"] != read_metrics(run)["rounds"]


@pytest.mark.parametrize("change", ["images", "no scoring", "test", "trainval", "year"])
def test_a_finished_run_rejects_other_evaluation_data(finished_run, tmp_path, change):
    overrides, original = finished_run
    scenes, run = (shutil.copytree(original.parent / name, tmp_path / name) for name in ("scenes", "run"))
    overrides, splits = [*overrides, f"data.root={scenes}"], scenes / "ImageSets/Main"
    micl.train(*overrides, out=run)
    before = (run / "config.yaml").read_bytes()
    if change == "images":
        (splits / "val.txt").write_text((splits / "test.txt").read_text().split()[0])
    if change in ("test", "trainval"):
        path = scenes / f"Annotations/{(splits / f'{change}.txt').read_text().split()[0]}.xml"
        path.write_text(re.sub(r"min>\d+<", "min>1<", path.read_text()))
    extra_overrides = {
        "images": ["data.eval_split=val"],
        "no scoring": ["data.eval_split=null"],
        "year": ["data.year=2012"],
    }
    with pytest.raises(InputError, match="scored on other"):
        micl.train(*overrides, *extra_overrides.get(change, []), out=run)
    assert (run / "config.yaml").read_bytes() == before and read_metrics(run) == read_metrics(original)


def test_a_committee_that_rejects_no_tag_gives_the_model_of_the_plain_loss(finished_run, tmp_path):
    overrides, run = finished_run
    micl.train(*overrides, loss="bce", out=tmp_path)
    assert (run / "stages/start/committee").exists() and read_weights(tmp_path) == read_weights(run)


def test_false_tags_are_listed_first_and_give_no_pseudo_box(tmp_path):
    for index in range(48):
        color = "red" if index < 16 else "blue"
        Image.new("RGB", (48, 48), color).rotate(index, fillcolor="grey").save(tmp_path / f"{index}.png")
    rows = [f"{index}.png,{'red' if index < 16 or index % 6 == 0 else ''}" for index in range(48)]
    (tmp_path / "tags.csv").write_text("\n".join(["image,tags", *rows]))
    data = ["data=tags", f"data.root={tmp_path}", f"data.tags={tmp_path / 'tags.csv'}", "data.holdout=0"]
    steps = ["initializer.msc.schedule.min_steps=30", "initializer.msc.schedule.batch=16"]
    extra_overrides = [
        "initializer.msc.schedule.lr=0.02",
        "curriculum.max_rounds=1",
        f"store.root={tmp_path / 'store'}",
    ]
    micl.train(*data, *RECIPE, *steps, *extra_overrides, out=tmp_path / "run")
    with (tmp_path / "run/suspect_tags.csv").open() as file:
        suspects = list(csv.DictReader(file))
    assert {row["image"] for row in suspects[:5]} == {f"{index}.png" for index in range(18, 48, 6)}
    rejected_count = sum(float(row["confidence"]) < 0.5 for row in suspects)
    assert 0 < rejected_count <= 5
    assert read_metrics(tmp_path / "run")["rounds"][0]["selected"] == pytest.approx(1 - rejected_count / 21)


def test_another_seed_gives_other_weights(finished_run, tmp_path):
    overrides, run = finished_run
    micl.train(*overrides, seed=1, out=tmp_path)
    assert read_weights(tmp_path) != read_weights(run)


@pytest.mark.parametrize("precision", ["32", "int16", "bf16-mixed", "auto"])
def test_the_saved_model_predicts_the_runs_detections(finished_run, tmp_path, precision):
    scenes, run = finished_run[1].parent / "scenes", tmp_path / "run"
    data = ["data=voc07", f"data.root={scenes}", "coco=false"]
    trainer_config = ["trainer.accelerator=cpu", f"trainer.precision={precision}"]
    micl.train(*finished_run[0], *trainer_config, out=run)
    detections = micl.predict(
        *trainer_config,
        model=run,
        allow_custom_code=True,
        images=scenes / "JPEGImages",
        out=tmp_path / "predicted.json",
    )
    for source in ({"detections": detections}, {"model": run, "allow_custom_code": True}):
        metrics = micl.evaluate(*data, *trainer_config, **source, out=tmp_path / "scores.json")
        assert metrics["ap"] == pytest.approx(read_metrics(run)["ap"])
    evaluation = VOC(root=scenes).evaluation()
    predicted, expected = (
        read_detections(path, evaluation.photos, evaluation.classes)
        for path in (detections, run / "detections.json")
    )
    assert all(map(len, expected))
    torch.testing.assert_close(*(vars(Detections.join(boxes)) for boxes in (predicted, expected)))


def test_the_paper_recipe_trains_in_a_cpus_bfloat16(tmp_path):
    overrides, run = small_runs.make_overrides(tmp_path, small_runs.PAPER), tmp_path / "run"
    detector = micl.train(*overrides, "trainer.precision=bf16-mixed", out=run)
    detections = detector.predict(min(tmp_path.rglob("*.jpg")), min_score=0)
    assert len(detections.scores) and detections.scores.isfinite().all() and detections.boxes.isfinite().all()


def test_until_stops_early_and_from_copies_only_matching_stages(finished_run, tmp_path, capsys):
    overrides, run = finished_run
    assert micl.train(*overrides, until="start", out=tmp_path / "a") is None
    assert [path.name for path in (tmp_path / "a/stages").iterdir()] == ["start"]
    micl.train(*overrides, out=tmp_path / "a")
    assert read_weights(tmp_path / "a") == read_weights(run)
    capsys.readouterr()
    micl.train(*overrides, "curriculum.policy=segmenter_only", f"from={run}", out=tmp_path / "b")
    assert re.findall(r"(\S+): copied from", capsys.readouterr().err) == ["start", "round1/segmenter"]
    micl.train(*overrides, "curriculum.policy=segmenter_only", out=tmp_path / "c")
    assert read_weights(tmp_path / "b") == read_weights(tmp_path / "c") != read_weights(run)


def test_one_class_among_mostly_untagged_images_gets_boxes_only_on_its_tagged_images(finished_run, tmp_path):
    micl.train(*finished_run[0], "data.classes=[cup]", out=tmp_path)
    data = VOC(root=finished_run[1].parent / "scenes", classes=("cup",)).training()
    detections = read_detections(tmp_path / "pseudo_labels.json", data.photos, data.classes)
    assert [len(boxes) > 0 for boxes in detections] == (data.tags[:, 0] == 1).tolist()


def test_a_coco_sets_category_ids_are_kept_in_the_runs_files(finished_run, tmp_path):
    overrides, run = finished_run
    source = VOC(root=run.parent / "scenes")
    data, ids = source.training(), [90, 7, 31, 2]
    boxes = [
        Detections(truth.boxes, torch.ones(len(truth.boxes)), truth.labels) for truth in source.truth(data)
    ]
    write_detections(tmp_path / "set.json", data.photos, data.classes, boxes, ids)
    coco = [
        "data=coco",
        f"data.root={run.parent / 'scenes/JPEGImages'}",
        f"data.annotations={tmp_path / 'set.json'}",
    ]
    micl.train(*overrides, *coco, "curriculum.max_rounds=1", out=tmp_path / "run")
    categories = json.loads((tmp_path / "run/pseudo_labels.json").read_bytes())["categories"]
    assert {entry["name"]: entry["id"] for entry in categories} == dict(zip(data.classes, ids, strict=True))


@pytest.mark.parametrize("loss", ["bce", "noisy_or", "isr", "generalized_mean", "confidence_rated"])
def test_every_bag_loss_trains_the_initializer(finished_run, tmp_path, loss):
    micl.train(*finished_run[0], loss=loss, false_tags=0.2, until="start", out=tmp_path)
    assert (tmp_path / "stages/start/result.safetensors").exists()
    assert (tmp_path / "stages/start/committee").exists() == (loss == "confidence_rated")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=5", "other settings (seed is 0 there, and 5 here)"),
        ("sead=5", "Did you mean 'seed'"),
        ("data.root=nowhere", "does not exist"),
        ("data.eval_split=trainval", "also training images"),
        ("until=round9/detector", "Unknown stage"),
        ("from=nowhere", "has no config.yaml"),
    ],
)
def test_an_invalid_override_gets_a_message_and_overwrites_nothing(finished_run, capsys, override, message):
    overrides, run = finished_run
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert cli.main(["train", *overrides, override, f"out={run}"]) == 2
    assert message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_evaluate_refuses_training_images_and_a_runs_own_metrics_file(finished_run, tmp_path):
    _, run = finished_run
    data = ["data=voc07", f"data.root={run.parent / 'scenes'}", f"model={run}", "allow_custom_code=true"]
    with pytest.raises(micl.InputError, match="also training images"):
        micl.evaluate(*data, "data.eval_split=trainval", out=tmp_path / "scores.json")
    with pytest.raises(micl.InputError, match="belongs to the run"):
        micl.evaluate(*data, out=run / "metrics.json")


def test_weights_that_cannot_be_downloaded_are_named_with_the_fix(tmp_path, monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", raise_connection_error)
    with pytest.raises(micl.InputError, match=r"(?s)weights of 'vit_small.*no route.*micl prepare"):
        micl.train(*small_runs.make_overrides(tmp_path, []), out=tmp_path / "run")


def test_a_logger_gets_each_rounds_validation_map_and_does_not_change_the_model(finished_run, tmp_path):
    overrides, run = finished_run
    micl.train(*overrides, logger="csv", out=tmp_path)
    (path,) = (tmp_path / "logs").rglob("metrics.csv")
    with path.open() as file:
        rows = list(csv.DictReader(file))
    validation = {int(row["step"]): float(row["validation/map"]) for row in rows if row["validation/map"]}
    assert list(validation) == [1, 2] and validation[2] == pytest.approx(read_metrics(run)["map"])
    assert float(rows[-1]["final/corloc"]) == pytest.approx(read_metrics(run)["corloc"])
    assert read_weights(tmp_path) == read_weights(run)


def test_a_fast_dev_run_is_never_reused_by_a_real_run(finished_run, tmp_path):
    overrides, run = finished_run
    assert micl.train(*overrides, "trainer.fast_dev_run=true", out=tmp_path / "a").classes
    assert not (tmp_path / "a/metrics.json").exists()
    micl.train(*overrides, f"from={tmp_path / 'a/.fast_dev_run'}", out=tmp_path / "b")
    micl.train(*overrides, until="start", out=tmp_path / "a")
    assert read_weights(tmp_path / "b") == read_weights(run)
    assert not (tmp_path / "a/.fast_dev_run").exists()
