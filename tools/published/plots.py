"""Plots the paper's Figures 5 and 6."""

from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from published import layout, paper_results
from published.runs import Study

from micl.utils.files import atomic_write


def plot_figure_5(study: Study, path: Path) -> None:
    axes = Figure((6, 4), layout="constrained").subplots()
    for name, label in (("MICL", "with the curriculum"), ("MIL", "random subsets")):
        if not (points := np.array(layout.get_corloc_curve(study.read_metrics(name)))).size:
            continue
        steps = range(len(points))
        (line,) = axes.plot(steps, points.mean(1), "o-", label=f"{name}: {label}")
        axes.fill_between(
            steps, points.min(1), points.max(1), color=line.get_color(), alpha=0.15, linewidth=0
        )
        axes.axhline(
            paper_results.TABLE_4[name][0],
            color=line.get_color(),
            linestyle=":",
            label=f"{name}: paper, final",
        )
        axes.set_xticks(steps)
    axes.axhline(paper_results.TABLE_5["MSC"][0], color="gray", linestyle=":", label="paper, initial")
    axes.set(xlabel="completed rounds (the band spans the seeds)", ylabel="the detector's CorLoc (%)")
    _save_figure(axes.figure, path)


def plot_figure_6(study: Study, path: Path) -> None:
    axes, positions = Figure((6, 4), layout="constrained").subplots(), np.arange(len(layout.ERROR_TYPES))
    for offset, name in ((-0.2, "SSG"), (0.2, "MSC")):
        percentages = [
            fmean(layout.get_error_percentages(study.read_metrics("MICL"), name, error_type) or [np.nan])
            for error_type in layout.ERROR_TYPES
        ]
        axes.bar_label(axes.bar(positions + offset, percentages, 0.4, label=name), fmt="%.0f")
    axes.set_xticks(positions, layout.ERROR_TYPES.values())
    axes.set(ylabel="mislocalized boxes (%)", ylim=(0, 105))
    _save_figure(axes.figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    figure.legend(loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
