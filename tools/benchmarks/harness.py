"""Times micl (the candidate) and a baseline alternately, and prints a Markdown table."""

import importlib
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmarks.isolation import BaselineUnavailableError, IsolatedBaseline

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
COLUMNS = ["Step", "Baseline", "micl time", "Baseline time", "Speedup (range)", "Target", "Results"]


@dataclass(frozen=True)
class Options:
    voc: Path | None
    """The VOC2007 directory. It is optional only for the features step."""
    thread_count: int = 1
    clock: str = "wall"
    image_count: int | None = None
    """The number of images. None selects the step's default."""
    weights: str | None = None
    """The backbone weights: a file path, `random`, or None for the pretrained weights."""


@dataclass(frozen=True)
class Comparison:
    """One table row. `candidate` and `baseline` are each called once as a warm-up, then once per case."""

    step: str
    baseline_name: str
    candidate: Callable[[Any], Any]
    baseline: Callable[[Any], Any] | IsolatedBaseline
    cases: Sequence[Any]
    """One input per timed call: `[batch] * 7` repeats one input, and a list of images times each once."""
    check: Callable[[list[Any], list[Any]], tuple[bool, str]] | None
    """Maps the per-case results of the candidate and the baseline to (whether they agree, a description).

    None if the two are different models, whose results need not agree.
    """
    target_speedup: float | None = None
    """Missing the target is reported, but does not change the exit status."""


@dataclass(frozen=True)
class SkippedComparison:
    """The table row of a step whose baseline or data is unavailable."""

    step: str
    baseline_name: str
    reason: str


def run_steps(steps: Sequence[str], options: Options) -> bool:
    """Prints each row when it is measured, and returns whether all results agree."""
    torch.set_num_threads(options.thread_count)
    print(
        f"{platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), torch {torch.__version__}, "
        f"{options.thread_count} thread(s), {options.clock} clock. Times are means per call, and the speedup "
        "is their ratio; the range is over single calls.\n"
    )
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    all_agree = True
    for step in steps:
        for agree, cells in _generate_rows(step, options):
            all_agree &= agree
            print_row(cells)
    return all_agree


def _generate_rows(step: str, options: Options) -> Iterator[tuple[bool, list[str]]]:
    for item in importlib.import_module(f"benchmarks.{step}").generate_comparisons(options):
        if isinstance(item, Comparison):
            try:
                yield _measure_comparison(item, options)
                continue
            except BaselineUnavailableError as error:
                item = SkippedComparison(item.step, item.baseline_name, str(error))
        yield True, [item.step, item.baseline_name, "", "", "", "", f"not run: {item.reason}"]


def _measure_comparison(comparison: Comparison, options: Options) -> tuple[bool, list[str]]:
    with ExitStack() as stack:
        timers = [
            _make_timer(function, options, stack) for function in (comparison.candidate, comparison.baseline)
        ]
        for function in timers:
            function(comparison.cases[0])
        # The order alternates, because the second call finds its input in the CPU cache.
        calls = [
            [function(case) for function in timers[::order]][::order]
            for case, order in zip(comparison.cases, cycle((1, -1)))
        ]
    seconds = np.array([[candidate[0], baseline[0]] for candidate, baseline in calls])
    agree, summary = True, "not compared"
    if comparison.check:
        agree, details = comparison.check(
            [candidate[1] for candidate, _ in calls], [baseline[1] for _, baseline in calls]
        )
        summary = f"{'agree' if agree else 'DISAGREE'}: {details}"
    candidate_mean, baseline_mean = seconds.mean(0)
    speedup, speedups = baseline_mean / candidate_mean, seconds[:, 1] / seconds[:, 0]
    target_speedup = comparison.target_speedup
    target = (
        f"{target_speedup:g}x, {'met' if speedup >= target_speedup else 'MISSED'}" if target_speedup else ""
    )
    return agree, [
        comparison.step,
        comparison.baseline_name,
        f"{candidate_mean * 1e3:,.1f} ms",
        f"{baseline_mean * 1e3:,.1f} ms",
        f"{speedup:.2f}x ({speedups.min():.2f} to {speedups.max():.2f})",
        target,
        summary,
    ]


def _make_timer(
    function: Callable[[Any], Any] | IsolatedBaseline, options: Options, stack: ExitStack
) -> Callable[[Any], tuple[float, Any]]:
    clock = CLOCKS[options.clock]
    if isinstance(function, IsolatedBaseline):
        return stack.enter_context(function.start(options.thread_count, clock.__name__))

    def time_call(case: Any) -> tuple[float, Any]:
        start = clock()
        result = function(case)
        return clock() - start, result

    return time_call


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |", flush=True)
