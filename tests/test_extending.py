"""The package in docs/extending.md, written outside the checkout."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from tests import small_runs
from tests.manual import ROOT, read_blocks, write_file_block

INTERRUPT_CALLBACK = """
import os
import signal

import pytorch_lightning as pl


class Interrupt(pl.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if (module.stage.name, module.step) == ("start/msc", 1):
            os.kill(os.getpid(), signal.SIGINT)
"""


def test_each_file_of_the_example_is_under_40_lines():
    files = [block for _, block in read_blocks("docs/extending.md") if block.startswith("# my_method/")]
    assert len(files) == 5 and all(block.count("\n") < 40 for block in files)


@pytest.mark.slow
def test_the_example_resumes_on_two_ranks_and_matches_an_uninterrupted_run(tmp_path):
    for _, block in read_blocks("docs/extending.md"):
        write_file_block(block, tmp_path)
    (tmp_path / "interrupt.py").write_text(INTERRUPT_CALLBACK)
    experiment = ["--config-dir", "my_method/conf", "+experiment=mine"]
    overrides = [
        *experiment,
        *small_runs.make_overrides(tmp_path, small_runs.FAST),
        "initializer.msc.schedule.lr=0.1",
    ]

    def train(*extra_overrides):
        command = [sys.executable, "-m", "micl", "train", *overrides, *extra_overrides]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    def read_step_counts(result):
        assert result.returncode == 0, result.stderr
        return dict(re.findall(r"rank (\d): (\d+) steps after detector", result.stdout))

    (step_count,) = read_step_counts(train("out=whole")).values()
    assert train("out=resumed", "+callbacks.interrupt._target_=interrupt.Interrupt").returncode == 130
    assert (tmp_path / "resumed/stages/start/msc/checkpoint.pt").exists()
    assert read_step_counts(train("out=resumed", "trainer.devices=2")) == {"0": step_count, "1": step_count}

    config = yaml.safe_load((tmp_path / "resumed/config.yaml").read_text())
    assert all(config[key]["_target_"].startswith("my_method.") for key in ("pipeline", "detector", "loss"))
    assert {path.name for path in (tmp_path / "resumed/stages").iterdir()} == {"start", "detector"}
    expected, actual = (
        [
            box["score"]
            for box in json.loads((tmp_path / run / "detections.json").read_text())["annotations"][:3]
        ]
        for run in ("whole", "resumed")
    )
    assert len(actual) == 3 and actual == pytest.approx(expected, rel=0.02)
