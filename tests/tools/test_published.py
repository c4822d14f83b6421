"""tools/tables, tools/reproduce and tools/paper-speed."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest

from micl.commands import dispatch
from micl.data.synthetic import compose_scenes
from micl.utils.files import write_json, write_text

TOOLS = Path(__file__).parents[2] / "tools"
TINY = ["+experiment=paper_tiny", "trainer.accelerator=cpu"]


def write_run(out, seed, name="micl", corloc=60.5, mean_ap=42.6, round_corlocs=(42.4,)):
    error_types = {"mislocalized": {"too_large": 10, "too_small": 70, "other": 20}}
    first_round = {
        "corloc_segmenter": 53.2,
        "corloc_selected": 72.9,
        "errors": {"detector": error_types, "segmenter": None},
    }
    metrics = {"map": mean_ap, "ap": {"cat": mean_ap}, "corloc": corloc, "corloc_per_class": {"cat": corloc}}
    directory = out / f"seed{seed}" / name
    write_json(
        directory / "metrics.json",
        metrics | {"rounds": [first_round | {"corloc_detector": s} for s in round_corlocs]},
    )
    write_text(
        directory / "config.yaml", "backbone: {name: vgg16}\ndata: {train_split: train, eval_split: val}"
    )


def test_published_per_class_results_average_to_the_published_means(run_tool):
    from published import paper_results

    for row, mean in (
        paper_results.TABLE_1,
        paper_results.TABLE_2,
        paper_results.TABLE_3_AP,
        paper_results.TABLE_3_CORLOC,
    ):
        # Table 2's printed row averages to 60.6.
        assert len(row) == 20 and fmean(row) == pytest.approx(mean, abs=0.15)


def test_experiment_configs_match_the_variants_that_the_tool_trains(run_tool):
    from published.runs import VARIANTS, VOC12

    experiments = {"table4_msc": "MSC", "table4_ssg": "SSG", "table4_mil": "MIL", "table5_subset": "Subset"}
    for experiment, variant_overrides in [
        *((name, VARIANTS[variant]) for name, variant in experiments.items()),
        ("table3", VOC12),
    ]:
        from_experiment, from_variant, default = (
            dispatch.load_settings("train", ["recipe=paper", "out=unused", *overrides], {})
            for overrides in ([f"+experiment={experiment}"], variant_overrides, [])
        )
        assert from_experiment == from_variant != default
        assert (
            replace(
                from_experiment, data=default.data, curriculum=default.curriculum, pipeline=default.pipeline
            )
            == default
        )


@pytest.mark.parametrize(
    ("mean_ap", "status", "row"),
    [
        (40.6, 0, "-2.0 | |"),
        (40.5, 1, "-2.1 | BELOW"),
        (44.7, 1, "+2.1 | ABOVE"),
        (None, 1, "| NOT MEASURED"),
    ],
)
def test_reproduce_flags_differences_above_two_points(run_tool, tmp_path, mean_ap, status, row):
    for seed in range(3):
        write_run(tmp_path, seed, mean_ap=mean_ap)
    actual_status, output = run_tool("reproduce", "--out", tmp_path, "--no-train")
    assert actual_status == status and f"| 42.6 | {row}" in output
    assert "| CorLoc of SSG | 53.2 ± 0.0 | 53.2 | +0.0 | |" in output


def test_tables_show_mean_and_standard_deviation_and_mark_missing_runs(run_tool, tmp_path):
    write_run(tmp_path, 0, corloc=50, mean_ap=30, round_corlocs=(40, 44))
    write_run(tmp_path, 1, corloc=54, mean_ap=32, round_corlocs=(42,))
    write_run(tmp_path, 0, "subset", mean_ap=25)
    status, output = run_tool("tables", "--out", tmp_path, "--no-train")
    assert status == 0 and "vgg16, trained on `train`" in output and "seeds: 2" in output
    for row in (
        "| cat | 31.0 ± 1.4 | 71.0 |",
        "| MICL | 52.0 ± 2.8 | 60.5 | 31.0 ± 1.4 | 42.6 |",
        "| MIL | n/a | 54.4 | n/a | 38.3 |",
        "| Subset | 72.9 ± 0.0 | 72.9 | 25.0 | 38.0 |",
        "| MICL | 41.0 ± 1.4 | 49.0 ± 7.1 | 52.0 ± 2.8 | 42.4 to 60.5 |",
        "| MSC | 10.0 ± 0.0 | 70.0 ± 0.0 | 20.0 ± 0.0 |",
    ):
        assert row in output
    assert {path.name for path in tmp_path.glob("*.*")} == {"tables.md", "figure5.png", "figure6.png"}


def test_reserved_overrides_and_an_empty_output_directory_are_rejected(run_tool, tmp_path):
    status, output = run_tool("tables", "--out", tmp_path, "seed=4")
    assert status == 2 and "remove seed=4" in output
    assert "holds no finished run" in run_tool("reproduce", "--out", tmp_path, "--no-train")[0]


@pytest.fixture
def devkit(tmp_path, monkeypatch):
    """VOC2007, and a VOC2012 with names such as 2008_000001, a val split and no boxes for its test images."""
    monkeypatch.setenv("MICL_CACHE", str(tmp_path / "cache"))
    compose_scenes(tmp_path / "VOC2007", trainval=7, test=2)
    compose_scenes(voc12_root := tmp_path / "VOC2012", seed=1, trainval=7, test=2)
    for path in [*voc12_root.glob("*/*.jpg"), *voc12_root.glob("*/*.xml")]:
        path.rename(path.with_name(f"2008_{path.name}"))
    for split, numbers in {"trainval": range(7), "val": range(3, 7), "test": (7, 8)}.items():
        write_text(
            voc12_root / "ImageSets" / "Main" / f"{split}.txt", "".join(f"2008_{n:06}\n" for n in numbers)
        )
    for number in (7, 8):
        (voc12_root / "Annotations" / f"2008_{number:06}.xml").unlink()
    return tmp_path


def run_tool_in_subprocess(name, *overrides):
    process = subprocess.run(
        [sys.executable, TOOLS / name, *map(str, overrides)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.slow
def test_one_command_trains_every_table_with_voc12(devkit):
    process = run_tool_in_subprocess(
        "tables", "--out", devkit / "out", "--seeds", 1, "--voc12", devkit, f"data.root={devkit}", *TINY
    )
    runs = devkit / "out" / "seed0"
    voc12, transfer = (
        json.loads((runs / name / "metrics.json").read_bytes()) for name in ("voc12", "transfer")
    )
    assert voc12["map"] is None and 0 <= voc12["corloc"] <= 100
    assert transfer["map"] == transfer["map_area"] is not None
    lines = [
        line.split()
        for path in (runs / "voc12-results").rglob("comp4_det_test_*.txt")
        for line in path.open()
    ]
    assert {line[0] for line in lines} == {"2008_000007", "2008_000008"}
    assert re.search(rf"VOC07 model on val +\| {transfer['map']:.1f} +\| 37.8", process.stdout)
    assert process.stderr.count("start: copied from") == 4
    assert (
        len(
            re.findall(
                r"^\| (MSC|SSG|MIL|MICL) +\| [\d.]+ +\| [\d.]+ +\| [\d.]+ +\| [\d.]+ +\|$",
                process.stdout,
                re.M,
            )
        )
        >= 5
    )


@pytest.mark.slow
def test_speed_is_measured_for_every_network(devkit):
    output = run_tool_in_subprocess("paper-speed", "--steps", 2, f"data.root={devkit}", *TINY).stdout
    rows = {cells[1].strip(): cells[2:] for line in output.splitlines() if len(cells := line.split("|")) > 1}
    for stage in ("start/classifier", "start/msc", "start/gap", "round1/segmenter", "round1/detector"):
        assert float(rows[stage][0]) > 0 and float(rows[stage][3]) > 0
