import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_installed_package_learns_the_demo_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, REPOSITORY], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(site), "MICL_CACHE": str(tmp_path / "cache")}

    def run_python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            check=True,
            capture_output=True,
            text=True,
        )

    assert run_python(
        "-c", "import micl.config.composition; print(micl.config.composition.CONFIG_DIRECTORY)"
    ).stdout.startswith(str(site))
    result = run_python(site / "bin/micl", "demo")
    assert "synthetic" in result.stderr and "report.html" in result.stdout
    metrics = json.loads((tmp_path / "runs/demo/metrics.json").read_bytes())
    assert metrics["map"] > 80 and metrics["corloc"] > 80
    (scenes,) = (tmp_path / "cache/datasets").iterdir()
    run_python(site / "bin/micl", "evaluate", f"data.root={scenes}", "model=runs/demo", "out=scores.json")
    assert json.loads((tmp_path / "scores.json").read_bytes())["ap"] == pytest.approx(metrics["ap"])
