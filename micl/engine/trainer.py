"""Trains a StageModule with a Lightning Trainer, in the process group that `launch` created."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning import profilers
from pytorch_lightning.callbacks import ModelCheckpoint, ProgressBar, RichModelSummary
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from micl.distributed import collectives, signals
from micl.engine.callbacks import (
    CheckpointCallback,
    LossLoggingCallback,
    make_divergence_error,
    restore_module,
)
from micl.engine.checkpoint import read_checkpoint
from micl.engine.data_loading import open_loader
from micl.engine.module import StageModule
from micl.engine.stage import Network, Stage
from micl.engine.stage_logger import StageLogger
from micl.engine.tracking import Tracker
from micl.utils import progress

PROFILERS = {
    "simple": profilers.SimpleProfiler,
    "advanced": profilers.AdvancedProfiler,
    "pytorch": profilers.PyTorchProfiler,
}


def fit(stage: Stage, network: Network, build_module: Callable[[Network], StageModule]) -> Network:
    """Returns `network` trained, on the device and in eval mode.

    An interrupted stage resumes from its checkpoint. A completed stage loads its weights, and does not call
    `build_module`.
    """
    if collectives.run_on_rank_zero(stage.weights_path.exists):
        stage.restore(network)
    else:
        tracker = stage.context.tracker or Tracker()
        module = build_module(network.train())
        with _reset_on_exit(module.get_auxiliary_modules()):
            while not _train_module(module, tracker):
                pass  # A signal interrupted training, and its handler did not end the process.
        if not all(parameter.isfinite().all() for parameter in network.parameters()):
            raise make_divergence_error(stage)
        network.zero_grad()
        collectives.broadcast_buffers(network)
        tracker.save_callback_states(stage.directory)
        stage.save(network)
    collectives.run_on_rank_zero(lambda: stage.checkpoint_path.unlink(missing_ok=True))
    return network.to(stage.context.trainer_config.device).eval()


def build_seeded(stage: Stage, build: Callable[[], Network]) -> Network:
    """Returns `build()`, with initial weights that depend only on the run's seed and the stage name."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(stage.generator("weights").integers(2**62)))
        return build()


def _train_module(module: StageModule, tracker: Tracker) -> bool:
    """Trains from the checkpoint, if there is one. Returns False if a signal interrupted training."""
    stage, config = module.stage, module.stage.context.trainer_config
    checkpoint: dict[str, Any] = {}
    if collectives.run_on_rank_zero(stage.checkpoint_path.exists):
        checkpoint = read_checkpoint(stage.checkpoint_path)
    if checkpoint:
        restore_module(module, checkpoint)
    if module.step >= module.steps:
        tracker.load_callback_states(checkpoint.get("callbacks", {}))
        return True
    collectives.barrier()  # Ranks may arrive far apart, and training collectives have a short timeout.
    accumulation = config.accumulate_grad_batches
    batch_indices = range(module.step * accumulation, module.steps * accumulation)
    # Lightning's progress bars take the terminal for themselves.
    show_progress = config.enable_progress_bar and not _contains(tracker.callbacks, ProgressBar)
    with ExitStack() as stack:
        enter = stack.enter_context
        received_signals = enter(signals.defer_signals())
        advance = enter(progress.progress_bar(stage.name, module.steps - module.step if show_progress else 0))
        enter(_silence_lightning())
        enter(_preserve_torch_state())
        logger = enter(StageLogger(stage, tracker, checkpoint))
        loss_logging = LossLoggingCallback(module, logger, advance)
        checkpointing = enter(closing(CheckpointCallback(module, checkpoint, loss_logging, received_signals)))
        loader = enter(open_loader(module.__getitem__, batch_indices, config, module.prefetch))
        _build_trainer(module, logger, [loss_logging, *tracker.callbacks, checkpointing]).fit(module, loader)
    return not checkpointing.interrupted


class _ExternalEnvironment(LightningEnvironment):
    """Presents each existing rank as a node with one device, so Lightning launches and requeues nothing."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return collectives.get_rank()

    def teardown(self) -> None:
        """The inherited method deletes WORLD_SIZE, which belongs to the job's launcher."""


def _build_trainer(module: StageModule, logger: StageLogger, callbacks: list[pl.Callback]) -> pl.Trainer:
    config, directory = module.stage.context.trainer_config, module.stage.directory
    plugins: list[Any] = [_ExternalEnvironment()]
    if config.dtype != torch.float32:
        is_float16 = config.dtype == torch.float16
        plugins.append(MixedPrecision("16-mixed" if is_float16 else "bf16-mixed", config.device.type))
    ddp = DDPStrategy(
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=config.strategy == "ddp_find_unused_parameters_true",
    )
    profile_name = f"profile-rank{collectives.get_rank()}"
    trainer = pl.Trainer(
        accelerator=config.device.type,
        devices=[config.device.index] if config.cuda else 1,
        num_nodes=collectives.get_world_size(),
        strategy=ddp if collectives.get_world_size() > 1 else "auto",
        plugins=plugins,
        max_epochs=1,
        max_steps=module.steps,
        use_distributed_sampler=False,
        default_root_dir=directory,
        logger=logger,
        log_every_n_steps=config.log_every_n_steps,
        callbacks=[RichModelSummary(2), *callbacks] if config.enable_model_summary else callbacks,
        enable_checkpointing=_contains(callbacks, ModelCheckpoint),
        enable_progress_bar=_contains(callbacks, ProgressBar),
        enable_model_summary=False,
        accumulate_grad_batches=config.accumulate_grad_batches,
        gradient_clip_val=config.gradient_clip_val,
        gradient_clip_algorithm=config.gradient_clip_algorithm,
        profiler=PROFILERS[config.profiler](directory, profile_name) if config.profiler else None,
        detect_anomaly=config.detect_anomaly,
        deterministic=config.deterministic or None,
        benchmark=not config.deterministic if config.benchmark is None else config.benchmark,
    )
    _patch_private_state(trainer, module.step)
    return trainer


def _patch_private_state(trainer: pl.Trainer, step: int) -> None:
    """Every use of Lightning's private API. pyproject.toml bounds the version for this function."""
    epoch_loop = trainer.fit_loop.epoch_loop
    # Lightning's SIGTERM handler calls a collective on one rank, which hangs the job, and the loop polls for
    # that signal by reading a GPU tensor in every step. Neither has a switch. CheckpointCallback does both.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    # `trainer.global_step` and the step of logged metrics continue from the checkpoint.
    epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    epoch_loop._batches_that_stepped = step


def _contains(callbacks: Sequence[pl.Callback], callback_type: type) -> bool:
    return any(isinstance(callback, callback_type) for callback in callbacks)


@contextmanager
def _reset_on_exit(modules: torch.nn.Module) -> Iterator[None]:
    """Restores the state of `modules`. Stages share a loss, and a resumed run skips the completed ones."""
    initial_state = deepcopy(modules.state_dict())
    try:
        yield
    finally:
        modules.load_state_dict(initial_state)
        modules.zero_grad()


@contextmanager
def _preserve_torch_state() -> Iterator[None]:
    """Restores the CPU generator and the global flags that a Trainer sets.

    Inference sees a new input shape with most images, and `cudnn.benchmark` would search for each.
    """
    benchmark, deterministic = torch.backends.cudnn.benchmark, torch.get_deterministic_debug_mode()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        torch.set_deterministic_debug_mode(deterministic)


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Suppresses Lightning's banners and tips, which would repeat for every stage."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            # DDP also compares the strides of dimensions of size 1, which depthwise convolutions have.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            # A resume positions the scheduler before the first optimizer step, and GradScaler may skip it.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
