import json
import subprocess
import sys
from pathlib import Path

import pytest

from micl.data.synthetic import compose_scenes
from tests import small_runs

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_detector_is_trained_on_the_ground_truth_boxes(tmp_path, monkeypatch):
    monkeypatch.setenv("MICL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    compose_scenes(tmp_path / "VOC2007", trainval=7, test=2)
    overrides = [
        *small_runs.FAST,
        "trainer.accelerator=cpu",
        f"data.root={tmp_path}",
        f"out={tmp_path / 'run'}",
    ]
    subprocess.run([sys.executable, ROOT / "tools/ceiling", *overrides], check=True)
    (round_metrics,) = json.loads((tmp_path / "run/metrics.json").read_bytes())["rounds"]
    assert round_metrics["corloc_selected"] == 100
