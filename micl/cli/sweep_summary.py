"""The table of a sweep: the mean and standard deviation over seeds of each setting's metrics."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from rich.console import Console
from rich.table import Table

from micl.config.tree import iterate_nodes
from micl.errors import InputError
from micl.utils.files import write_csv

SUMMARY_FILE = "sweep.csv"
METRIC_NAMES = ("map", "corloc", "seconds")


def check_summary_path(output_directory: Path) -> None:
    """Raises `InputError` if the summary would replace a file that no sweep wrote."""
    path = output_directory / SUMMARY_FILE
    header = ",".join(_build_header(METRIC_NAMES)).encode()
    if path.exists() and not path.read_bytes().removeprefix(b"\xef\xbb\xbf").startswith(header):
        raise InputError(f"{path} is not the table of a sweep, and would be replaced. Choose another `out`.")


def read_metrics(run_directory: Path) -> dict[str, float]:
    """Returns the numbers in a run's `metrics.json` by dotted key. A run that `until` stopped has none."""
    path = run_directory / "metrics.json"
    nodes = iterate_nodes(json.loads(path.read_bytes()) if path.exists() else {})
    return {key: value for key, value in nodes if isinstance(value, int | float)}


def write_summary(
    runs: Mapping[Path, Mapping[str, str]], output_directory: Path, extra_metric_names: Sequence[str]
) -> None:
    """Writes `sweep.csv` and prints it. `runs` maps each run directory to its swept parameters."""
    metric_names = list(dict.fromkeys([*METRIC_NAMES, *extra_metric_names]))
    metrics_by_setting = defaultdict(list)
    for directory, parameters in runs.items():
        pairs = [
            f"{normalize_key(key)}={value}"
            for key, value in parameters.items()
            if normalize_key(key) != "seed"
        ]
        metrics_by_setting[",".join(pairs) or "all"].append(read_metrics(directory))
    rows, table = [_build_header(metric_names)], Table("setting", "runs", *metric_names, box=None)
    table.columns[0].overflow = "fold"
    for setting, metrics in metrics_by_setting.items():
        statistics = [
            _compute_statistics([run[name] for run in metrics if name in run]) for name in metric_names
        ]
        rows.append([setting, str(len(metrics)), *(value for pair in statistics for value in pair)])
        table.add_row(
            setting, str(len(metrics)), *(" ± ".join(filter(None, pair)) or "-" for pair in statistics)
        )
    write_csv(output_directory / SUMMARY_FILE, rows)
    Console(markup=False, emoji=False, highlight=False).print(table)


def normalize_key(key: str) -> str:
    """Returns a swept key in the form that directory names and the table use."""
    return key.lstrip("+").replace("/", ".")


def _build_header(metric_names: Sequence[str]) -> list[str]:
    return ["setting", "runs", *(f"{name}_{suffix}" for name in metric_names for suffix in ("mean", "std"))]


def _compute_statistics(values: Sequence[float]) -> tuple[str, str]:
    """Returns the formatted mean and standard deviation. Each is empty if there are too few values."""
    return f"{fmean(values):.2f}" if values else "", f"{stdev(values):.2f}" if len(values) > 1 else ""
