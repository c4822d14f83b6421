"""Models and runs that release 0.1.0 stored open in this version.

`format1.tar.xz` holds 16 synthetic images, the runs that 0.1.0 trained on them with one thread, and the
overrides of each in `commands.json`. Reports, event files and the frozen model's DINOv2 weights are left out.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from safetensors.torch import load_file, save_file

import micl
from micl.backbones.dinov2 import DinoV2

CPU = ["trainer.accelerator=cpu", "trainer.precision=32"]
RUNS = ["frozen", "vgg16", "boosted"]
INTERRUPTIONS = {"frozen": ("round1/detector", 4), "vgg16": ("round1/segmenter", 2)}
"""The stage in which each stopped run was interrupted, and the number of steps that it had completed."""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format1")
    with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as tar:
        tar.extractall(directory, filter="data")
    path = directory / "frozen/model/weights.safetensors"
    encoder = DinoV2("vit_small_patch14_reg4_dinov2.lvd142m", 84, (2,)).build()
    encoder_weights = {f"encoder.{name}": value.contiguous() for name, value in encoder.state_dict().items()}
    save_file({name: value.clone() for name, value in load_file(path).items()} | encoder_weights, path)
    return directory


@pytest.fixture
def commands(archive, tmp_path, monkeypatch):
    """Changes into a copy of the archive, and returns the command of each run."""
    shutil.copytree(archive, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MICL_CACHE", str(archive.parent / "format1-cache"))
    return json.loads(Path("commands.json").read_text())


def read_top_detections(path, count=3):
    """Returns rows of (category, x, y, width, height, 1000 * score) for each image's `count` best boxes."""
    content = json.loads(Path(path).read_text())
    rows = {image["id"]: [] for image in content["images"]}
    for box in sorted(content["annotations"], key=lambda box: -box["score"]):
        rows[box["image_id"]].append([box["category_id"], *box["bbox"], 1000 * box["score"]])
    return {image["file_name"]: torch.tensor(rows[image["id"]][:count]) for image in content["images"]}


class StepRecorder(pl.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, trainer, module, *_):
        self.steps.append(module.step)


def compute_distance(first, second):
    """Returns the Euclidean distance between two state dicts."""
    return torch.cat([(first[name] - second[name]).flatten() for name in second]).norm()


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_model_predicts_the_stored_boxes(commands, run):
    expected = read_top_detections(f"{run}/detections.json")
    Path("images").mkdir()
    for name in expected:
        shutil.copy(f"scenes/JPEGImages/{name}", "images")
    micl.predict(*CPU, model=run, images="images", out="predicted.json")
    predicted = read_top_detections("predicted.json", count=100)
    is_reproduced = torch.cat(
        [(rows[:, None] - predicted[name]).abs().amax(2).amin(1) < 0.05 for name, rows in expected.items()]
    )
    # Another OpenCV version rounds the pyramid's pixels differently, which can flip a stump in a few windows.
    assert len(is_reproduced) >= 10 and is_reproduced.float().mean() >= (0.8 if run == "boosted" else 1)


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_model_evaluates_to_the_stored_ap(commands, run):
    metrics = micl.evaluate(*CPU, "data.root=scenes", model=run, out="scores.json", coco=False)
    expected = json.loads(Path(run, "metrics.json").read_text())["ap"]
    assert {name: metrics["ap"][name] for name in expected} == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_exports_all_its_pseudo_labels(commands, run):
    micl.export(model=run, format="coco", images="scenes/JPEGImages", min_score=0, out="exported.json")
    expected = read_top_detections(f"{run}/pseudo_labels.json")
    torch.testing.assert_close(read_top_detections("exported.json"), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("run", RUNS)
def test_repeating_the_command_of_a_finished_run_changes_no_file(commands, run):
    command, *overrides = commands[run]
    before = read_files(run)
    assert getattr(micl, command)(*overrides, out=run).classes
    assert read_files(run) == before


@pytest.mark.parametrize("run", INTERRUPTIONS)
def test_a_stopped_run_resumes_from_its_checkpoint(commands, run):
    (stage, next_step), stopped, overrides = INTERRUPTIONS[run], f"{run}-stopped", commands[run][1:]
    checkpoint = torch.load(f"{stopped}/stages/{stage}/checkpoint.pt")
    recorder = StepRecorder()
    micl.train(*overrides, until=stage, callbacks=[recorder], out=stopped)
    assert recorder.steps[0] == next_step
    resumed, expected = (load_file(f"{name}/stages/{stage}/weights.safetensors") for name in (stopped, run))
    # Other library versions round differently, and AdamW amplifies that.
    assert compute_distance(resumed, expected) < 0.25 * compute_distance(checkpoint["weights"], expected)
    micl.train(*overrides, out=stopped)
    assert Path(stopped, "metrics.json").exists()


def test_a_stopped_run_rejects_other_settings(commands):
    with pytest.raises(micl.InputError, match=r"detector\.training\.layout\.width is 16 there"):
        micl.train(*commands["frozen"][1:], "detector.training.layout.width=8", out="frozen-stopped")


def test_from_copies_every_stage_of_a_stored_run(commands):
    micl.train(*commands["frozen"][1:], "from=frozen", out="copy")
    keys = [
        {path.relative_to(run): path.read_text() for path in Path(run).rglob("lineage.txt")}
        for run in ("frozen", "copy")
    ]
    assert keys[0] == keys[1] and len(keys[0]) == 5
    assert not list(Path("copy").rglob("losses.csv"))


def test_a_run_of_a_later_format_is_rejected(commands):
    path = Path("frozen/config.yaml")
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"format": 99}))
    with pytest.raises(micl.InputError, match="run format 99"):
        micl.train(*commands["frozen"][1:], out="frozen")
