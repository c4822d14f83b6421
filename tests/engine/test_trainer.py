"""The training loop and the `trainer.*` keys, against plain PyTorch loops."""

import os
import signal
from dataclasses import dataclass

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from micl.engine import stage as stage_module
from micl.engine.tracking import Tracker
from micl.engine.trainer import fit
from micl.errors import InputError
from tests import toy_stage as toy


def compute_reference_gradient(network, batch):
    features, is_positive = batch
    scores = network(features)
    positive_errors = (scores[..., 1] - 1)[is_positive].square()
    loss = scores[..., 0].square().sum(1).mean() + positive_errors.sum() / max(1, len(positive_errors))
    return torch.cat([item.flatten() for item in torch.autograd.grad(loss, list(network.parameters()))])


def flatten_parameters(network):
    return nn.utils.parameters_to_vector(network.parameters()).detach()


@pytest.mark.parametrize("accumulation", [1, 3])
def test_gradient_is_that_of_each_terms_mean_averaged_over_accumulated_batches(tmp_path, accumulation):
    stage = toy.make_stage(tmp_path, accumulate_grad_batches=accumulation)
    module = toy.train_stage(stage, toy.make_schedule(batch_size=5, steps=2, optimizer="sgd", lr=1e-12))
    expected = [
        compute_reference_gradient(module.network, module[index]) for index in range(2 * accumulation)
    ]
    torch.testing.assert_close(
        torch.stack(module.gradients), torch.stack(expected).view(2, accumulation, -1).mean(1)
    )
    assert [int(row["photos"]) for row in toy.read_loss_rows(stage)] == [5 * accumulation, 10 * accumulation]


def test_every_image_appears_once_per_epoch_in_a_new_order(tmp_path):
    module = toy.train_stage(toy.make_stage(tmp_path), toy.make_schedule(batch_size=2, steps=toy.IMAGE_COUNT))
    indices = [index for batch in module.loaded_indices for index in batch]
    first_epoch, second_epoch = indices[: toy.IMAGE_COUNT], indices[toy.IMAGE_COUNT :]
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(toy.IMAGE_COUNT))
    assert first_epoch != second_epoch


def test_weights_depend_only_on_the_seed_and_the_global_generator_is_preserved(tmp_path):
    stages = [toy.make_stage(tmp_path / str(index), seed=seed) for index, seed in enumerate([0, 0, 1])]
    for stage in stages:
        torch.rand(1)
        rng_state = torch.get_rng_state()
        toy.train_stage(stage, dropout=0.5)
        assert torch.equal(torch.get_rng_state(), rng_state)
    first, same_seed, other_seed = map(toy.read_weights, stages)
    assert torch.equal(first, same_seed)
    assert not torch.equal(first, other_seed)


def test_fit_reads_weights_only_for_a_stage_that_is_already_complete(tmp_path, monkeypatch):
    stage, schedule = toy.make_stage(tmp_path), toy.make_schedule()
    with monkeypatch.context() as patch:
        patch.delattr(stage_module, "read_tensors")
        trained = fit(
            stage, toy.build_network(stage), lambda network: toy.ToyModule(stage, network, schedule)
        )
    restored = fit(stage, toy.build_network(stage), lambda _: pytest.fail("The stage trained again."))
    assert torch.equal(flatten_parameters(trained), flatten_parameters(restored))
    assert not trained.training and not restored.training


def test_truncated_weights_file_is_named_in_the_error(tmp_path):
    toy.train_stage(stage := toy.make_stage(tmp_path))
    stage.weights_path.write_bytes(stage.weights_path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"weights\.safetensors"):
        toy.train_stage(stage)


def test_divergence_raises_and_writes_no_weights(tmp_path):
    with pytest.raises(InputError, match="diverged in toy"):
        toy.train_stage(stage := toy.make_stage(tmp_path), toy.make_schedule(optimizer="sgd", lr=1e9))
    assert not stage.weights_path.exists()


def test_long_stage_logs_window_means_up_to_its_last_step(tmp_path, monkeypatch):
    per_step, windowed = toy.make_stage(tmp_path / "per_step"), toy.make_stage(tmp_path / "windowed")
    toy.train_stage(per_step, toy.make_schedule(steps=11))
    monkeypatch.setattr("micl.engine.callbacks.MAX_LOSS_ROWS", 3)
    toy.train_stage(windowed, toy.make_schedule(steps=11))
    rows = toy.read_loss_rows(windowed)
    assert list(rows[0]) == ["step", "photos", "rate", "loss/all", "loss/positive"]
    assert [row["step"] for row in rows] == ["4", "8", "11"]
    last_losses = [float(row["loss/all"]) for row in toy.read_loss_rows(per_step)[8:]]
    assert float(rows[-1]["loss/all"]) == pytest.approx(sum(last_losses) / 3, rel=1e-4)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize(("algorithm", "norm_order"), [("norm", 2), ("value", torch.inf)])
def test_gradients_are_clipped_in_every_precision(tmp_path, precision, optimizer, algorithm, norm_order):
    clipping = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
    norms = []

    class RecordClippedNorm(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            gradient = torch.cat([item.grad.flatten() for item in module.parameters()])
            norms.append(float(gradient.norm(norm_order)))

    stage = toy.make_stage(tmp_path, tracker=Tracker([RecordClippedNorm()]), precision=precision, **clipping)
    toy.train_stage(stage, toy.make_schedule(steps=2, optimizer=optimizer))
    assert norms == pytest.approx([0.01, 0.01], rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "step_count"),
    [({"fast_dev_run": True}, 1), ({"fast_dev_run": 3}, 3), ({"max_steps": 5}, 5), ({"max_steps": 99}, 12)],
)
def test_step_limits_shorten_a_stage_and_count_as_result_settings(tmp_path, keys, step_count):
    stage = toy.make_stage(tmp_path, **keys)
    assert len(toy.train_stage(stage).gradients) == step_count
    assert stage.context.trainer_config.result_settings == keys


def test_callback_that_sets_should_stop_completes_the_stage_early(tmp_path):
    class StopAtStepThree(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    stage = toy.make_stage(tmp_path, tracker=Tracker([StopAtStepThree()]))
    assert len(toy.train_stage(stage).gradients) == len(toy.read_loss_rows(stage)) == 3
    assert stage.weights_path.exists()


@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_profiler_writes_its_report_in_the_stage_directory(tmp_path, profiler):
    toy.train_stage(stage := toy.make_stage(tmp_path, profiler=profiler), toy.make_schedule(steps=6))
    assert "FIT Profiler Report" in (stage.directory / "fit-profile-rank0.txt").read_text()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (True, False, False)),
        ({"benchmark": False, "detect_anomaly": True}, (False, False, True)),
        ({"deterministic": True}, (False, True, False)),
    ],
)
def test_torch_flags_are_set_only_during_training(tmp_path, monkeypatch, keys, expected):
    def get_flags():
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return torch.backends.cudnn.benchmark, is_deterministic, torch.is_anomaly_enabled()

    class RecordFlags(toy.ToyModule):
        def on_after_backward(self):
            self.flags = get_flags()

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")  # Lightning sets it, and this restores it.
    assert toy.train_stage(toy.make_stage(tmp_path, **keys), module_class=RecordFlags).flags == expected
    assert get_flags() == (False, False, False)


def test_model_summary_replaces_the_progress_bar_on_request(tmp_path, capsys):
    toy.train_stage(toy.make_stage(tmp_path, enable_model_summary=True, enable_progress_bar=False))
    output = capsys.readouterr()
    assert "Linear" in output.out
    assert "12/12" not in output.err


def test_worker_processes_give_the_same_weights_and_survive_a_signal_to_the_process_group(tmp_path):
    class SignalFromWorker(toy.ToyModule):
        def load(self, indices, generators):
            assert torch.utils.data.get_worker_info() is not None
            os.kill(os.getpid(), signal.SIGTERM)
            return super().load(indices, generators)

    inline, forked = toy.make_stage(tmp_path / "inline"), toy.make_stage(tmp_path / "forked", num_workers=2)
    toy.train_stage(inline, dropout=0.5)
    toy.interrupt_stage(forked, dropout=0.5, module_class=SignalFromWorker)
    toy.train_stage(forked, dropout=0.5, module_class=SignalFromWorker)
    assert torch.equal(toy.read_weights(forked), toy.read_weights(inline))


def test_input_error_in_a_worker_process_keeps_its_message(tmp_path):
    class UnreadableImage(toy.ToyModule):
        def load(self, indices, generators):
            raise InputError("a.jpg is truncated.")

    with pytest.raises(InputError, match=r"^a\.jpg is truncated\.$"):
        toy.train_stage(toy.make_stage(tmp_path, num_workers=1), module_class=UnreadableImage)


@dataclass(frozen=True)
class Batch:
    boxes: torch.Tensor
    sizes: list[int]


def test_batch_transfer_traverses_frozen_dataclasses_and_keeps_dtypes(tmp_path):
    module = toy.ToyModule(toy.make_stage(tmp_path), nn.Identity(), toy.make_schedule())
    (batch,) = module.transfer_batch_to_device([Batch(torch.zeros(1, 4), [3])], torch.device("meta"), 0)
    assert (batch.boxes.is_meta, batch.boxes.dtype, batch.sizes) == (True, torch.float32, [3])


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("mode", ["threads", "processes", "none"])
def test_gpu_steps_equal_the_cpus_and_never_synchronize(tmp_path, optimizer, mode):
    class ForbidSynchronization(toy.ToyModule):
        prefetch = mode

        def on_before_zero_grad(self, optimizer):
            torch.cuda.set_sync_debug_mode("error" if 2 <= self.step < self.steps - 1 else "default")

    stage = toy.make_stage(tmp_path / "cuda", accelerator="cuda", devices=1)
    schedule = toy.make_schedule(optimizer=optimizer)
    try:
        module = toy.train_stage(stage, schedule, module_class=ForbidSynchronization)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    reference = toy.train_stage(toy.make_stage(tmp_path / "cpu"), schedule)
    torch.testing.assert_close(
        torch.stack(module.gradients).cpu(), torch.stack(reference.gradients), atol=1e-3, rtol=1e-3
    )
