"""Measures the wall time and peak memory of every command and public function.

"Shell" times a new process. "Python" times a call in this process, whose imports are complete.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import psutil
from benchmarks.harness import Options, print_row
from benchmarks.workloads import CAMERA_SIZE, Workloads

import micl
from micl.commands import dispatch
from micl.data.cache import ArrayCache
from micl.distributed.memory import get_private_bytes

DEFAULT_IMAGE_COUNT = 2000
CAMERA_LABEL = "{} x {}".format(*CAMERA_SIZE)
COLUMNS = ["Call", "Input", "Shell", "Peak memory", "Python"]


@dataclass(frozen=True)
class TimingTable:
    temporary_directory: Path

    def time_command(
        self, name: str, description: str, *overrides: str, out: str = "out", in_process: bool = True
    ) -> Path:
        """Prints a command's time in a subprocess, and returns that call's output path.

        If `in_process`, the command is also timed in this process, from the same cache state.
        """
        shell_output = self.temporary_directory / out
        python_output = self.temporary_directory / f"python-{out}"
        for path in (shell_output, python_output):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        seconds, peak_bytes = run_in_subprocess([name, *overrides, f"out={shell_output}"])
        if "cold" in description and in_process:
            shutil.rmtree(ArrayCache().root)
        call = partial(dispatch.run_command, name, [*overrides, f"out={python_output}"], {})
        python_time = format_call_time(call) if in_process else ""
        print_row([f"`{name}`", description, f"{seconds:.1f} s", f"{peak_bytes / 1e9:.2f} GB", python_time])
        return shell_output

    def time_function(self, name: str, description: str, call: Callable[[], Any]) -> None:
        print_row([f"`{name}`", description, "", "", format_call_time(call)])


def run_in_subprocess(overrides: Sequence[str]) -> tuple[float, int]:
    start, peak_bytes = time.perf_counter(), 0
    with TemporaryFile() as log:
        child = subprocess.Popen([sys.executable, "-m", "micl", *overrides], stdout=log, stderr=log)
        while (status := child.poll()) is None:
            peak_bytes = max(peak_bytes, get_private_bytes([psutil.Process(child.pid)]))
            time.sleep(0.01)
        if status:
            log.seek(0)
            sys.exit(f"{log.read().decode()}\nmicl {' '.join(overrides)} ended with status {status}.")
    return time.perf_counter() - start, peak_bytes


def format_call_time(call: Callable[[], Any]) -> str:
    start = time.perf_counter()
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        call()
    return f"{time.perf_counter() - start:.2f} s"


def time_commands(options: Options) -> None:
    large_count = options.image_count or DEFAULT_IMAGE_COUNT
    with TemporaryDirectory() as temporary_path:
        os.environ["MICL_CACHE"] = f"{temporary_path}/cache"
        print(f"\n{options.thread_count} thread(s), wall clock, one call each.\n")
        print_row(COLUMNS)
        print_row(["---"] * len(COLUMNS))
        directory = Path(temporary_path)
        CommandTimings(TimingTable(directory), Workloads(options.voc, directory), large_count).print_all()


class CommandTimings:
    """The rows of the table, with one method per group of commands."""

    def __init__(self, table: TimingTable, workloads: Workloads, large_count: int) -> None:
        self.table, self.workloads = table, workloads
        self.large_count, self.medium_count = large_count, large_count // 4
        self.small_count, self.tiny_count = large_count // 10, max(2, large_count // 100)
        self.one_class_data = workloads.make_one_class_data(self.small_count)
        self.large_directory = workloads.make_image_directory(large_count)
        self.camera_directory = workloads.make_camera_images(self.tiny_count)
        self.image_path = workloads.data.photos[0].path
        self.single_images = {
            "1 image": self.image_path,
            f"1 image of {CAMERA_LABEL}": min(self.camera_directory.iterdir()),
        }

    def print_all(self) -> None:
        seconds, peak_bytes = run_in_subprocess(["--help"])
        print_row(["`--help`", "", f"{seconds:.2f} s", f"{peak_bytes / 1e9:.2f} GB", ""])
        one_class_run, many_class_run = self.time_training()
        detection_file = self.time_prediction(one_class_run, many_class_run)
        self.time_export(one_class_run, many_class_run, detection_file)
        self.time_evaluation(one_class_run)
        self.time_proposals()
        self.time_boosting()

    def time_training(self) -> tuple[Path, Path]:
        """Returns the run directories of a one-class model and a 200-class model."""
        time_shell = partial(self.table.time_command, in_process=False)
        small, medium = f"{self.small_count} images", f"{self.medium_count} images"
        many_class_data = self.workloads.make_many_class_data(self.medium_count)
        one_class_run = time_shell("train", f"{small}, 1 class, cold", *self.one_class_data, out="one-class")
        time_shell("prepare", f"{medium}, cold", *many_class_data)
        micl.load(one_class_run)  # Completes the imports before the in-process timings.
        dispatch.load_settings("prepare", [], {})
        self.table.time_command("prepare", f"{medium}, warm", *many_class_data)
        many_class_run = time_shell(
            "train", f"{medium}, 200 classes, warm", *many_class_data, out="many-class"
        )
        train = partial(micl.train, *self.one_class_data, out=self.table.temporary_directory / "warm")
        self.table.time_function("train", f"{small}, 1 class, warm", train)
        time_shell("demo", "128 scenes, cold", out="demo")
        return one_class_run, many_class_run

    def time_prediction(self, one_class_run: Path, many_class_run: Path) -> Path:
        """Returns the detection file of `large_directory`."""
        time_predict = partial(self.table.time_command, "predict", out="detections.json")
        one_class, many_class = f"model={one_class_run}", f"model={many_class_run}"
        tiny_images = f"images={self.workloads.make_image_directory(self.tiny_count)}"
        camera_images = f"images={self.camera_directory}"
        visualizations = f"pictures={self.table.temporary_directory / 'visualizations'}"
        time_predict("1 image", one_class, f"images={self.image_path}")
        time_predict(f"{self.tiny_count} images, 1 class", one_class, tiny_images)
        time_predict(f"{self.tiny_count} images, 200 classes", many_class, tiny_images)
        time_predict(f"{self.tiny_count} images of {CAMERA_LABEL}", many_class, camera_images)
        time_predict("the same, with visualizations", many_class, camera_images, visualizations)
        description = f"{self.large_count:,} images, 200 classes"
        detection_file = time_predict(
            description, many_class, f"images={self.large_directory}", in_process=False
        )
        self.table.time_function("load", "200 classes", partial(micl.load, many_class_run))
        predictor = micl.load(many_class_run)
        for description, path in self.single_images.items():
            self.table.time_function("load(...).predict", description, partial(predictor.predict, path))
        return detection_file

    def time_export(self, one_class_run: Path, many_class_run: Path, detection_file: Path) -> None:
        time_export = partial(self.table.time_command, "export", out="export")
        time_export(f"YOLO, {self.small_count} images", f"model={one_class_run}", "format=yolo")
        inputs = f"model={many_class_run}", f"images={self.large_directory}", f"detections={detection_file}"
        for export_format in ("yolo", "coco", "voc", "voc_results"):
            time_export(f"{export_format}, {self.large_count:,} images", *inputs, f"format={export_format}")
        time_export("onnx", f"model={many_class_run}", "format=onnx", out="model.onnx", in_process=False)

    def time_evaluation(self, run_directory: Path) -> None:
        time_evaluate = partial(self.table.time_command, "evaluate", out="metrics.json")
        tiny_data = self.workloads.make_evaluation_data(self.tiny_count)
        time_evaluate(f"a model, {self.tiny_count} images", *tiny_data, f"model={run_directory}")
        large_data = self.workloads.make_evaluation_data(self.large_count)
        detections = f"detections={self.workloads.make_detection_file(self.large_count)}"
        time_evaluate(f"a file, {self.large_count:,} images", *large_data, detections)
        time_evaluate("the same, `coco=false`", *large_data, detections, "coco=false")

    def time_proposals(self) -> None:
        time_proposals = partial(self.table.time_command, "proposals", out="proposals.npz")
        large_images = f"images={self.large_directory}"
        micl.propose(self.image_path)  # Compiles the kernels before timing.
        time_proposals("1 image, cold", f"images={self.image_path}")
        time_proposals(f"{self.tiny_count} images of {CAMERA_LABEL}, cold", f"images={self.camera_directory}")
        time_proposals(f"{self.large_count:,} images, cold", large_images, in_process=False)
        time_proposals(f"{self.large_count:,} images, warm", large_images)
        for description, path in self.single_images.items():
            self.table.time_function("propose", description, partial(micl.propose, path))

    def time_boosting(self) -> None:
        description = f"{self.small_count} images"
        run = self.table.time_command(
            "boost", description, *self.one_class_data, "class_name=car", out="boosted"
        )
        inputs = f"model={run}", f"images={self.workloads.make_image_directory(self.small_count)}"
        self.table.time_command("predict", f"{description}, boosted model", *inputs, out="detections.json")
