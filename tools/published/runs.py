"""The runs for the paper's tables. Each is one `micl` command, which returns at once if it has finished."""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

VARIANTS = {
    "MICL": [],
    "MSC": ["curriculum.policy=detector_only"],
    "SSG": ["curriculum.policy=segmenter_only"],
    "MIL": ["curriculum.policy=random"],
    "Subset": ["curriculum.max_rounds=1", "curriculum.last_takes_all=false"],
}
VOC12 = ["data=voc12", "data.train_split=trainval", "data.eval_split=test"]
RESERVED_KEYS = ("out", "seed", "from", "until", "curriculum.policy")

Runs = list[dict[str, Any]]
"""The `metrics.json` of each seed."""


def build_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "overrides", nargs="*", type=_parse_override, metavar="KEY=VALUE", help="overrides for `micl train`"
    )
    parser.add_argument("--out", type=Path, required=True, help="the directory for all runs")
    parser.add_argument(
        "--seeds", type=_parse_positive_int, default=3, help="the number of seeds (default: 3)"
    )
    parser.add_argument("--no-train", action="store_true", help="only read finished runs")
    return parser


def _parse_positive_int(argument: str) -> int:
    if int(argument) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(argument)


def _parse_override(argument: str) -> str:
    if argument.partition("=")[0].lstrip("+") in RESERVED_KEYS:
        raise argparse.ArgumentTypeError(f"remove {argument}: this tool sets that key for each run")
    return argument


def run_micl(*overrides: object) -> None:
    """Runs `micl` in a subprocess, for its own ranks and memory.

    Standard output is reserved for the tables.
    """
    command = [sys.executable, "-m", "micl", *map(str, overrides)]
    if status := subprocess.run(command, stdout=sys.stderr).returncode:
        raise SystemExit(status)


class Study:
    def __init__(self, out: Path, seeds: int, overrides: Sequence[str]) -> None:
        self.out, self.seeds, self.overrides = out, range(seeds), overrides

    def get_run_directory(self, name: str, seed: int) -> Path:
        return self.out / f"seed{seed}" / name.lower()

    def train(self, variants: Sequence[str]) -> None:
        """Trains MICL first, so that the other `variants` reuse the stages that they share with it."""
        for seed in self.seeds:
            run_micl("train", *self.overrides, f"seed={seed}", f"out={self.get_run_directory('MICL', seed)}")
            for name in (name for name in variants if name != "MICL"):
                directories = (
                    f"from={self.get_run_directory('MICL', seed)}",
                    f"out={self.get_run_directory(name, seed)}",
                )
                run_micl("train", *self.overrides, *VARIANTS[name], f"seed={seed}", *directories)

    def train_voc12(self, root: Path) -> None:
        recipe = [
            override for override in self.overrides if override.partition("=")[0].split(".")[0] != "data"
        ]
        trainer_overrides = [
            override
            for override in self.overrides
            if override.startswith(("trainer.accelerator=", "trainer.precision="))
        ]
        for seed in self.seeds:
            run = self.get_run_directory("VOC12", seed)
            transfer = self.get_run_directory("Transfer", seed) / "metrics.json"
            run_micl("train", *recipe, *VOC12, f"data.root={root}", f"seed={seed}", f"out={run}")
            if not (results := self.get_run_directory("VOC12-results", seed)).exists():
                run_micl("export", f"model={run}", "format=voc_results", f"out={results}")
            if not transfer.exists():
                val_overrides = "data=voc12", f"data.root={root}", "data.eval_split=val", "coco=false"
                run_micl(
                    "evaluate",
                    *val_overrides,
                    *trainer_overrides,
                    f"model={self.get_run_directory('MICL', seed)}",
                    f"out={transfer}",
                )

    def read_metrics(self, name: str) -> Runs:
        paths = (self.get_run_directory(name, seed) / "metrics.json" for seed in self.seeds)
        return [json.loads(path.read_bytes()) for path in paths if path.is_file()]
