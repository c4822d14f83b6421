"""`-m`: runs one job per parameter combination, through any of Hydra's sweepers and launchers."""

import hashlib
import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from micl.cli import sweep_summary, sweep_values
from micl.commands import dispatch
from micl.config import composition
from micl.config.arguments import Arguments, Override, expand_user, parse_arguments, parse_override
from micl.config.hydra_loader import ConfigLoader
from micl.config.tree import escape, iterate_nodes
from micl.errors import InputError, make_unknown_name_error
from micl.utils.files import write_json

SWEEP_COMMANDS = ("train", "demo", "boost")
DEFAULT_HYDRA_OVERRIDES = ("hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null")
MAX_REQUEUES = 100
"""How often a SLURM job is requeued at its time limit. The launcher's default is 0."""
MAX_FILE_NAME_LENGTH = 255
LAUNCHER_DIRECTORY = ".launcher"
OPTIMIZATION_FILE = "optimization_results.yaml"


@dataclass(frozen=True)
class Sweep:
    """What every job needs. A launcher pickles it to the process that runs the job."""

    command: str
    fixed_arguments: Sequence[str]
    output_directory: Path
    metric_names: Sequence[str]
    """Dotted keys of `metrics.json`, whose values a job returns to the sweeper."""
    grid: Sequence[Mapping[str, str]] | None = None
    """The parameters of each job. None if a sweeper plugin chooses them."""
    status_directory: Path = Path()
    """Receives a file per job, because not every sweeper returns its jobs' results."""

    def get_run_directory(self, parameters: Mapping[str, str]) -> Path:
        name = ",".join(
            f"{sweep_summary.normalize_key(key)}={quote(value, safe='[],')}"
            for key, value in parameters.items()
        )
        if len(name) > MAX_FILE_NAME_LENGTH:
            name = f"{name[: MAX_FILE_NAME_LENGTH - 17]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        return self.output_directory / name

    def build_arguments(self, parameters: Mapping[str, str]) -> list[str]:
        return [
            *self.fixed_arguments,
            *_format_parameters(parameters),
            f"out={self.get_run_directory(parameters)}",
        ]

    def run_job(self, overrides: Sequence[str]) -> float | list[float] | None:
        """Runs the job that a launcher starts with `overrides`, and returns its objective values."""
        parameters = dict(override.split("=", 1) for override in overrides)
        if self.grid is None:
            parameters = {key: sweep_values.unquote(value) for key, value in parameters.items()}
        else:
            parameters = dict(self.grid[int(parameters["job"])])
        index, directory = HydraConfig.get().job.num, self.get_run_directory(parameters)
        print(
            f"Job {index + 1}{f' of {len(self.grid)}' if self.grid else ''}: out={directory}", file=sys.stderr
        )
        message = None
        try:
            # A sampler can choose the same parameters for parallel jobs. The later one then reuses the run.
            with FileLock(self.status_directory / directory.name):
                dispatch.run_command(self.command, self.build_arguments(parameters), {})
        except InputError as error:
            message = str(error)
        write_json(self.status_directory / f"{index:06}.status", {"parameters": parameters, "error": message})
        if self.grid is not None:  # One job's invalid input does not stop the others.
            return None
        if message:
            raise InputError(f"{directory.name}: {message}")
        values = _read_objectives(directory, self.metric_names)
        return values[0] if len(values) == 1 else values


def run_sweep(command: str, arguments: Arguments) -> None:
    """Runs each job in `out/<its parameters>/`, then writes and prints the table of their metrics."""
    if command not in SWEEP_COMMANDS:
        raise InputError(f"-m is available for these commands only: {', '.join(SWEEP_COMMANDS)}.")
    schema = dispatch.load_schema(command)
    fixed = [override for override in arguments.overrides if not sweep_values.is_swept(override)]
    # The last override of a key wins, whether or not it is swept.
    last_overrides = {override.key: override for override in arguments.overrides}
    swept = [override for override in last_overrides.values() if override not in fixed]
    hydra_arguments = replace(arguments, overrides=(*map(parse_override, DEFAULT_HYDRA_OVERRIDES), *fixed))
    with composition.open_composition(command, schema, hydra_arguments) as (loader, config, _):
        swept = [*_pop_sweeper_parameters(config, last_overrides), *swept]
        fixed = [
            item for item in fixed if not item.is_hydra_setting and item.key not in {s.key for s in swept}
        ]
        is_grid = config.hydra.sweeper._target_.endswith(".BasicSweeper")
        if is_grid and not swept:
            raise InputError("-m requires a key with several values, such as seed=0,1,2.")
        values = {item.prefix + item.key: sweep_values.list_values(item, loader, is_grid) for item in swept}
        checked_jobs = _build_grid(values) if is_grid else _build_covering_jobs(values)
        sweep = _create_sweep(command, [*arguments.format_flags(), *map(str, fixed)], checked_jobs[0])
        for parameters in checked_jobs:  # An invalid key must not wait in a cluster's queue to be reported.
            dispatch.load_settings(command, sweep.build_arguments(parameters), {})
        _configure_hydra(config.hydra, sweep, last_overrides)
        if is_grid:  # Hydra sweeps over job indices alone, because its grammar rejects many paths.
            _launch(loader, config, replace(sweep, grid=checked_jobs), [f"job=range({len(checked_jobs)})"])
        else:
            _launch(loader, config, sweep, list(map(str, swept)))


def _pop_sweeper_parameters(config: DictConfig, overridden_keys: Iterable[str]) -> list[Override]:
    """Removes `hydra.sweeper.params`, and returns those that the command line does not override."""
    if not (parameters := config.hydra.sweeper.get("params")):
        return []
    nodes = iterate_nodes(OmegaConf.to_container(parameters))  # type: ignore[arg-type]
    config.hydra.sweeper.params = None
    overrides = [parse_override(f"{key}={value}") for key, value in nodes if not isinstance(value, dict)]
    return [override for override in overrides if override.key not in overridden_keys]


def _build_grid(values: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    return [dict(zip(values, combination, strict=True)) for combination in product(*values.values())]


def _build_covering_jobs(values: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Returns the fewest jobs in which every value occurs."""
    job_count = max(map(len, values.values()), default=1)
    return [{key: items[index % len(items)] for key, items in values.items()} for index in range(job_count)]


def _format_parameters(parameters: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in parameters.items()]


def _create_sweep(command: str, fixed_arguments: Sequence[str], first_job: Mapping[str, str]) -> Sweep:
    arguments = parse_arguments([*fixed_arguments, *_format_parameters(first_job)], {})
    config = composition.compose_config(command, dispatch.load_schema(command), arguments)
    if not config.get("out"):
        raise InputError("'out' is not set. Add out=DIRECTORY, which receives a run directory for each job.")
    output_directory = expand_user(config["out"])
    if (output_directory / "config.yaml").exists():
        raise InputError(f"out={output_directory} contains a single run. Choose another `out` for the sweep.")
    sweep_summary.check_summary_path(output_directory)
    metric = config.get("optimized_metric") or "map"
    return Sweep(command, fixed_arguments, output_directory, metric if isinstance(metric, list) else [metric])


def _configure_hydra(hydra: DictConfig, sweep: Sweep, overridden_keys: Iterable[str]) -> None:
    """Replaces those of Hydra's and its plugins' defaults that do not suit micl."""
    hydra.job.name = f"micl-{sweep.command}"
    if "hydra.sweep.dir" not in overridden_keys:
        hydra.sweep.dir = escape(str(sweep.output_directory.absolute() / LAUNCHER_DIRECTORY))
    if hydra.launcher.get("max_num_timeout") == 0 and "hydra.launcher.max_num_timeout" not in overridden_keys:
        hydra.launcher.max_num_timeout = MAX_REQUEUES
    # Optuna's default, to minimize, is an enum member. A direction that a user sets is a string.
    if isinstance(hydra.sweeper.get("direction"), Enum):
        directions = ["minimize" if name == "seconds" else "maximize" for name in sweep.metric_names]
        hydra.sweeper.direction = directions[0] if len(directions) == 1 else directions


def _launch(loader: ConfigLoader, config: DictConfig, sweep: Sweep, sweeps: Sequence[str]) -> None:
    launcher_directory = Path(config.hydra.sweep.dir)
    launcher_directory.mkdir(parents=True, exist_ok=True)
    (launcher_directory / OPTIMIZATION_FILE).unlink(missing_ok=True)
    with TemporaryDirectory(dir=launcher_directory, prefix="status-") as status_directory:
        try:
            loader.run_sweeper(
                config, replace(sweep, status_directory=Path(status_directory)).run_job, sweeps
            )
        finally:
            statuses = [
                json.loads(path.read_bytes()) for path in sorted(Path(status_directory).glob("*.status"))
            ]
            jobs = {sweep.get_run_directory(status["parameters"]): status for status in statuses}
            if finished := {path: job["parameters"] for path, job in jobs.items() if not job["error"]}:
                sweep_summary.write_summary(finished, sweep.output_directory, sweep.metric_names)
    if (launcher_directory / OPTIMIZATION_FILE).exists():
        print((launcher_directory / OPTIMIZATION_FILE).read_text(encoding="utf-8"), end="")
        with suppress(shutil.SameFileError):
            shutil.copy(launcher_directory / OPTIMIZATION_FILE, sweep.output_directory)
    if failures := [f"{path.name}: {job['error']}" for path, job in jobs.items() if job["error"]]:
        raise InputError("\n  ".join([f"{len(failures)} of {len(jobs)} jobs failed:", *failures]))


def _read_objectives(run_directory: Path, names: Sequence[str]) -> list[float]:
    metrics = sweep_summary.read_metrics(run_directory)
    for name in names:
        if name not in metrics:
            error = make_unknown_name_error("optimized_metric", name, metrics)
            raise InputError(f"{run_directory} has no value to optimize. {error}")
    return [metrics[name] for name in names]
