"""Interrupted and resumed stages, against uninterrupted ones."""

import errno
import signal
import threading

import pytest
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from micl.engine import checkpoint
from micl.engine.tracking import Tracker
from micl.utils.devices import TrainerConfig
from micl.utils.files import read_tensors
from tests import toy_stage as toy


@pytest.mark.parametrize("accumulation", [1, 3])
def test_ctrl_c_saves_its_step_and_the_resume_gives_the_same_weights_and_logs(tmp_path, accumulation):
    uninterrupted, resumed = (
        toy.make_stage(tmp_path / name, accumulate_grad_batches=accumulation) for name in "ab"
    )
    toy.train_stage(uninterrupted, dropout=0.5)
    toy.interrupt_stage(resumed, dropout=0.5)
    assert len(toy.train_stage(resumed, dropout=0.5).gradients) == 12 - 5
    assert torch.equal(toy.read_weights(resumed), toy.read_weights(uninterrupted))
    rows = toy.read_loss_rows(resumed)
    assert rows == toy.read_loss_rows(uninterrupted)
    assert not resumed.checkpoint_path.exists()
    events = EventAccumulator(str(resumed.directory)).Reload().Scalars("loss/positive")
    assert [event.step for event in events] == list(range(1, 13))
    assert [event.value for event in events] == pytest.approx([float(row["loss/positive"]) for row in rows])


def test_training_continues_when_a_signal_handler_returns(tmp_path):
    stage, checkpoint_existed = toy.make_stage(tmp_path), []
    original_handler = signal.signal(
        signal.SIGTERM, lambda *_: checkpoint_existed.append(stage.checkpoint_path.exists())
    )
    try:
        module = toy.train_stage(stage, signal_at=(0, 4, signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, original_handler)
    assert checkpoint_existed == [True]
    assert len(module.gradients) == 12


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_truncated_checkpoint_restarts_the_stage(tmp_path, fraction):
    uninterrupted, resumed = (
        toy.make_stage(tmp_path / "a"),
        toy.interrupt_stage(toy.make_stage(tmp_path / "b")),
    )
    content = resumed.checkpoint_path.read_bytes()
    resumed.checkpoint_path.write_bytes(content[: int(fraction * len(content))])
    for stage in uninterrupted, resumed:
        toy.train_stage(stage)
    assert torch.equal(toy.read_weights(resumed), toy.read_weights(uninterrupted))


def test_format_1_checkpoint_resumes_exactly(tmp_path):
    uninterrupted, resumed = (
        toy.make_stage(tmp_path / "a"),
        toy.interrupt_stage(toy.make_stage(tmp_path / "b")),
    )
    state = torch.load(resumed.checkpoint_path)
    del state["optimizer"]["param_groups"][0]["initial_lr"]
    state["optimizer"]["param_groups"][0]["lr"] = state["rows"][-1]["rate"]
    format_1_state = {key: state[key] for key in ("weights", "optimizer", "rows")} | {"photos": 5 * 4}
    torch.save(format_1_state, resumed.checkpoint_path)
    toy.train_stage(uninterrupted)
    assert len(toy.train_stage(resumed).gradients) == 12 - 5
    assert torch.equal(toy.read_weights(resumed), toy.read_weights(uninterrupted))
    assert toy.read_loss_rows(resumed) == toy.read_loss_rows(uninterrupted)


def test_resume_keeps_the_rows_of_a_loss_term_that_was_renamed(tmp_path):
    class RenamedTerms(toy.ToyModule):
        def compute_losses(self, batch):
            return {name.upper(): term for name, term in super().compute_losses(batch).items()}

    stage = toy.interrupt_stage(toy.make_stage(tmp_path))
    toy.train_stage(stage, module_class=RenamedTerms)
    has_values = [(bool(row["loss/all"]), bool(row["loss/ALL"])) for row in toy.read_loss_rows(stage)]
    assert has_values == [(True, False)] * 5 + [(False, True)] * 7


def test_resume_with_a_scaled_schedule_continues_at_the_same_fraction_with_the_new_lr(tmp_path):
    schedule = toy.make_schedule(batch_size=1, steps=24, optimizer="sgd")
    stage, scaled = (
        toy.interrupt_stage(toy.make_stage(tmp_path), schedule, step=11),
        schedule.scale_to_world_size(8),
    )
    expected = [0.04 * scaled.get_lr_factor(step, 6) for step in (3, 4, 5)]
    assert toy.train_stage(stage, scaled).lrs == pytest.approx(expected)


def test_float16_resume_keeps_the_loss_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainerConfig, "dtype", torch.float16)  # As on a GPU.
    uninterrupted, resumed = (toy.make_stage(tmp_path / name, gradient_clip_val=1) for name in "ab")
    toy.train_stage(uninterrupted)
    toy.interrupt_stage(resumed)
    assert torch.load(resumed.checkpoint_path)["precision_plugin"]["scale"] < 2**16
    toy.train_stage(resumed)
    assert torch.equal(toy.read_weights(resumed), toy.read_weights(uninterrupted))


class LearnedWeighting(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(()))

    def forward(self, loss):
        return loss * torch.exp(-self.log_variance) + self.log_variance


class WeightedModule(toy.ToyModule):
    def __init__(self, *arguments, weighting, **options):
        super().__init__(*arguments, **options)
        self.weighting = weighting

    def get_parameter_groups(self):
        return [{"params": self.network.parameters(), "lr": 0.02}]

    def compute_losses(self, batch):
        return {
            name: (self.weighting(total), count)
            for name, (total, count) in super().compute_losses(batch).items()
        }


def test_loss_parameters_are_optimized_and_checkpointed_but_reset_after_the_stage(tmp_path):
    uninterrupted, resumed = toy.make_stage(tmp_path / "a"), toy.make_stage(tmp_path / "b")
    weighting = LearnedWeighting()
    toy.train_stage(uninterrupted, module_class=WeightedModule, weighting=weighting)
    assert weighting.log_variance == 0
    toy.interrupt_stage(resumed, module_class=WeightedModule, weighting=weighting)
    (saved_log_variance,) = torch.load(resumed.checkpoint_path)["auxiliary_weights"].values()
    assert saved_log_variance != 0
    module = toy.train_stage(resumed, module_class=WeightedModule, weighting=LearnedWeighting())
    assert torch.equal(toy.read_weights(resumed), toy.read_weights(uninterrupted))
    assert read_tensors(resumed.weights_path).keys() == module.network.state_dict().keys()


def test_training_continues_during_a_write_and_the_checkpoint_is_a_snapshot(tmp_path, monkeypatch):
    next_step_done, written_states = threading.Event(), []

    def write_after_next_step(path, state):
        assert next_step_done.wait(60)
        written_states.append(state)

    class RecordWeights(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 1:
                self.first_weights = module.network[0].weight.clone()
            else:
                next_step_done.set()

    monkeypatch.setattr(checkpoint, "write_checkpoint", write_after_next_step)
    recorder = RecordWeights()
    stage = toy.make_stage(tmp_path, tracker=Tracker([recorder]), checkpoint_seconds=0)
    toy.train_stage(stage, toy.make_schedule(steps=2))
    first_state = written_states[0]
    assert torch.equal(first_state["weights"]["0.weight"], recorder.first_weights)
    assert (first_state["optimizer"]["state"][0]["step"], len(first_state["rows"])) == (1, 1)


@pytest.mark.parametrize("step_count", [1, 12], ids=["last step", "earlier step"])
def test_error_of_a_background_write_is_raised(tmp_path, monkeypatch, step_count):
    def fail_with_full_disk(path, _):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(checkpoint, "write_bytes", fail_with_full_disk)
    stage = toy.make_stage(tmp_path, checkpoint_seconds=0)
    with pytest.raises(OSError, match=r"checkpoint\.pt"):
        toy.train_stage(stage, toy.make_schedule(steps=step_count))
    assert len(toy.read_loss_rows(stage)) <= 2
