"""Formats measured metrics and the paper's as Markdown tables."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

import yaml
from published import paper_results
from published.runs import Runs, Study

from micl.data.voc import CLASSES

ERROR_TYPES = {"too_large": "Too large", "too_small": "Too small", "other": "Other"}


def get_metric_values(runs: Runs, *path: str | int) -> list[float]:
    """Returns the metric at `path` from each run that has it."""
    nodes: list[Any] = runs
    for key in path:
        nodes = [node[key] if isinstance(key, int) else node.get(key) for node in nodes if node]
    return [value for value in nodes if value is not None]


def format_mean_std(measured: Sequence[float]) -> str:
    if len(measured) < 2:
        return f"{measured[0]:.1f}" if measured else "n/a"
    return f"{fmean(measured):.1f} ± {stdev(measured):.1f}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        [f"## {title}\n", *(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells), ""]
    )


def format_heading(study: Study) -> str:
    """Returns the backbone and splits, since only the paper's are comparable with its results."""
    configs = sorted(study.out.glob("seed*/micl/config.yaml"))
    if not configs or not study.read_metrics("MICL"):
        raise SystemExit(f"{study.out} holds no finished run. Check --out, or omit --no-train.")
    config = yaml.safe_load(configs[0].read_bytes())
    data = config["data"]
    return (
        f"micl: {config['backbone']['name']}, trained on `{data.get('train_split')}` and scored on "
        f"`{data.get('eval_split')}`; mean ± standard deviation, seeds: {len(study.read_metrics('MICL'))}.\n"
        "The paper: VGG16, trained on VOC07 `trainval` and scored on `test`.\n"
    )


def format_per_class_table(
    title: str, runs: Runs, key: str, mean: str, paper: tuple[list[float], float]
) -> str:
    paper_values = dict(zip(CLASSES, paper[0], strict=True))
    names = [name for run in runs[:1] for name in run[key]] or CLASSES
    rows = [
        [name, format_mean_std(get_metric_values(runs, key, name)), paper_values.get(name, "")]
        for name in names
    ]
    return table(
        title,
        ["Class", "micl", "Paper"],
        [*rows, ["mean", format_mean_std(get_metric_values(runs, mean)), paper[1]]],
    )


def format_tables_1_and_2(study: Study) -> list[str]:
    runs = study.read_metrics("MICL")
    return [
        format_per_class_table("Table 1: AP", runs, "ap", "map", paper_results.TABLE_1),
        format_per_class_table("Table 2: CorLoc", runs, "corloc_per_class", "corloc", paper_results.TABLE_2),
    ]


def format_table_3(study: Study) -> list[str]:
    if not (runs := study.read_metrics("VOC12")):
        return ["## Table 3: VOC12\n\nNot run. Add --voc12 DIR.\n"]
    rows = [
        ["VOC12 model on test", "send seed*/voc12-results to the server", paper_results.TABLE_3_AP[1]],
        [
            "VOC07 model on val",
            format_mean_std(get_metric_values(study.read_metrics("Transfer"), "map")),
            paper_results.VOC07_ON_VOC12_VAL,
        ],
    ]
    return [
        format_per_class_table(
            "Table 3: CorLoc on VOC12", runs, "corloc_per_class", "corloc", paper_results.TABLE_3_CORLOC
        ),
        table("Table 3: mAP on VOC12", ["", "micl", "Paper"], rows),
    ]


def format_tables_4_and_5(study: Study) -> list[str]:
    def make_row(name: str, corloc: list[float], paper: tuple[float, float]) -> list[object]:
        return [
            name,
            format_mean_std(corloc),
            paper[0],
            format_mean_std(get_metric_values(study.read_metrics(name), "map")),
            paper[1],
        ]

    header = ["Boxes", "CorLoc", "Paper", "mAP", "Paper"]
    policies = [
        make_row(name, get_metric_values(study.read_metrics(name), "corloc"), paper)
        for name, paper in paper_results.TABLE_4.items()
    ]
    sources = [
        make_row(name, get_first_round_corloc(study.read_metrics("MICL"), name), paper)
        for name, paper in paper_results.TABLE_5.items()
    ]
    return [
        table("Table 4: the detector that each policy trains", header, policies),
        table("Table 5: the first round's boxes, and a detector trained on them", header, sources),
    ]


def get_first_round_corloc(runs: Runs, source: str) -> list[float]:
    return get_metric_values(runs, "rounds", 0, f"corloc_{paper_results.TABLE_5_SOURCES[source]}")


def get_corloc_curve(runs: Runs) -> list[list[float]]:
    """Returns each seed's CorLoc at the start and after each round. A shorter run repeats its last value."""
    curves = [[*(round_["corloc_detector"] for round_ in run["rounds"]), run["corloc"]] for run in runs]
    curves = [points for points in curves if None not in points]
    length = max(map(len, curves), default=0)
    return [[points[min(index, len(points) - 1)] for points in curves] for index in range(length)]


def get_error_percentages(runs: Runs, source: str, error_type: str) -> list[float]:
    return get_metric_values(
        runs, "rounds", 0, "errors", paper_results.TABLE_5_SOURCES[source], "mislocalized", error_type
    )


def format_figures_5_and_6(study: Study) -> list[str]:
    curves = {
        name: list(map(format_mean_std, get_corloc_curve(study.read_metrics(name))))
        for name in ("MICL", "MIL")
    }
    length = max(1, *map(len, curves.values()))
    steps = ["Start", *(f"Round {number}" for number in range(1, length))]
    rounds = [
        [
            name,
            *points,
            *[""] * (length - len(points)),
            f"{paper_results.TABLE_5['MSC'][0]} to {paper_results.TABLE_4[name][0]}",
        ]
        for name, points in curves.items()
    ]
    error_rows = [
        [
            name,
            *(
                format_mean_std(get_error_percentages(study.read_metrics("MICL"), name, error_type))
                for error_type in ERROR_TYPES
            ),
            finding,
        ]
        for name, finding in (("SSG", "tends to be too large"), ("MSC", "tends to be too small"))
    ]
    return [
        table("Figure 5: the detector's CorLoc by round", ["", *steps, "Paper"], rounds),
        table("Figure 6: percent of mislocalized boxes", ["", *ERROR_TYPES.values(), "Paper"], error_rows),
    ]
