import importlib
import re
from functools import partial
from pathlib import Path

import pytest

import micl
from micl.cli import main as cli
from micl.commands import dispatch
from micl.data.synthetic import compose_scenes
from tests import small_runs
from tests.tools.test_boost_figures import TINY_BOOSTING

EXTRA_OVERRIDES = {
    "train": small_runs.FAST,
    "prepare": small_runs.FAST,
    "demo": [*small_runs.FAST, "scenes=9"],
    "boost": [*TINY_BOOSTING, "method.committee.members=2", "method.committee.stumps=3"],
    # The tiny backbone is defined in the tests.
    **{command: ["allow_custom_code=true"] for command in ("predict", "evaluate", "export")},
}


@pytest.mark.slow
def test_timing_table_covers_every_command_and_public_function(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    monkeypatch.setenv("MICL_CACHE", str(tmp_path))
    timings, harness = map(importlib.import_module, ("benchmarks.commands", "benchmarks.harness"))
    compose_scenes(voc := tmp_path / "VOC2007", trainval=1, test=100)
    for path in voc.glob("Annotations/*.xml"):
        path.write_text(path.read_text().replace(">cup<", ">car<"))
    load_settings, run_in_subprocess = dispatch.load_settings, timings.run_in_subprocess

    def load_tiny_settings(command, overrides, keywords):
        return load_settings(command, [*overrides, *EXTRA_OVERRIDES.get(command, ())], keywords)

    def run_in_process(overrides):
        """A subprocess per row would spend minutes on imports."""
        assert cli.main(overrides) == 0
        return run_in_subprocess(["--help"])

    monkeypatch.setattr(dispatch, "load_settings", load_tiny_settings)
    monkeypatch.setattr(micl, "load", partial(micl.load, allow_custom_code=True))
    monkeypatch.setattr(timings, "run_in_subprocess", run_in_process)
    timings.time_commands(harness.Options(voc, image_count=100))
    rows = set(re.findall(r"^\| `([\w-]+)", capsys.readouterr().out, re.M))
    assert rows == {"--help", *cli.COMMANDS, *micl.__all__} - {"InputError", "__version__"}
