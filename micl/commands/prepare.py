"""`micl prepare`: downloads the data and the weights of a run, and fills its cache."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from micl.commands import train
from micl.distributed import collectives
from micl.distributed.launch import launch
from micl.utils import progress


@dataclass(frozen=True, kw_only=True)
class Settings(train.Settings):
    out: Path | None = None  # type: ignore[assignment]
    """Unused. It is accepted so that `prepare` and `train` take the same overrides."""


def run(settings: Settings) -> None:
    launch(settings.trainer, partial(_prepare_on_rank, settings))


def _prepare_on_rank(settings: Settings) -> None:
    inputs = collectives.run_on_rank_zero(settings.read_inputs)
    settings.create_pipeline(inputs).prepare(settings.create_context(inputs), inputs.images)
    progress.log_info(
        f"{len(inputs.images)} images are cached in {settings.store.root}. Training on them needs no network."
    )
