from dataclasses import replace

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

from micl.config.components import Partial, instantiate_class
from micl.engine.schedule import Schedule
from micl.errors import InputError
from micl.utils.devices import TrainerConfig
from tests import toy_stage as toy

FAST_RCNN = Schedule("sgd", 1e-3, 5e-4, batch=2, epochs=0, min_steps=40000, drops=(0.75,))
TOY_KEYS = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.02, "batch": 4, "epochs": 0, "min_steps": 12}


def make_scheduler_config(name, **keywords):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **keywords}


@pytest.mark.parametrize("world_size", [1, 2])
def test_schedule_is_unchanged_if_the_batch_covers_every_rank(world_size):
    assert FAST_RCNN.scale_to_world_size(world_size) == FAST_RCNN


def test_more_ranks_than_images_give_fewer_and_larger_steps():
    scaled = FAST_RCNN.scale_to_world_size(8)
    assert (scaled.batch, scaled.lr, scaled.count_steps(5011)) == (8, 4e-3, 10000)
    assert replace(FAST_RCNN, epochs=10, min_steps=1).scale_to_world_size(8).count_steps(4000) == 5000
    assert replace(FAST_RCNN, optimizer="adamw").scale_to_world_size(8).lr == 2e-3


@pytest.mark.parametrize("world_size", [4, 16, 1024])
@pytest.mark.parametrize("duration", [{"epochs": 10, "min_steps": 1}, {"epochs": 0, "min_steps": 40000}])
def test_lr_grows_at_most_fourfold_and_its_sum_over_steps_is_kept(world_size, duration):
    scaled = replace(FAST_RCNN, batch=1, **duration).scale_to_world_size(world_size)
    assert (scaled.batch, scaled.lr, scaled.count_steps(4000)) == (world_size, 4e-3, 10000)


def test_schedule_with_a_scheduler_keeps_its_lr_and_steps_on_more_ranks():
    scaled = replace(FAST_RCNN, scheduler=Partial(lr_scheduler.ConstantLR)).scale_to_world_size(8)
    assert (scaled.batch, scaled.lr, scaled.count_steps(5011)) == (8, 1e-3, 40000)


def test_accumulation_keeps_the_epochs_and_the_minimum_steps():
    assert replace(FAST_RCNN, epochs=10, min_steps=1).count_steps(4000, accumulation=4) == 5000
    assert FAST_RCNN.count_steps(4000, accumulation=4) == 40000


def test_schedule_with_milestones_warms_up_only_when_scaled():
    assert [FAST_RCNN.get_lr_factor(step, 40000) for step in (0, 29999, 30000)] == [1, 1, 0.1]
    scaled = FAST_RCNN.scale_to_world_size(8)
    assert [scaled.get_lr_factor(step, 10000) for step in (0, 499, 7500)] == [1 / 500, 1, 0.1]


def test_cosine_schedule_warms_up_to_lr_and_decays_to_zero():
    factors = [replace(FAST_RCNN, drops=None).get_lr_factor(step, 1000) for step in range(1000)]
    assert factors[:50] == sorted(factors[:50])
    assert factors[49:] == sorted(factors[49:], reverse=True)
    assert (factors[49], factors[500], factors[-1]) == pytest.approx((1, 0.5, 0), abs=0.01)


def build_warmup_then_decay(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.ExponentialLR(optimizer, 0.8)]
    return lr_scheduler.SequentialLR(optimizer, phases, [3])


@pytest.mark.parametrize(
    ("optimizer_class", "optimizer_keywords", "scheduler_config", "build_scheduler"),
    [
        (
            optim.RMSprop,
            {"momentum": 0.5},
            make_scheduler_config("CosineAnnealingLR"),
            lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
        ),
        (
            optim.Adam,
            {"betas": [0.8, 0.9]},
            make_scheduler_config("OneCycleLR", max_lr=0.05),
            lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, 12),
        ),
        (
            optim.SGD,
            {"momentum": 0.9, "nesterov": True},
            make_scheduler_config("MultiStepLR", milestones=[3, 8]),
            lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 8]),
        ),
        (
            optim.NAdam,
            {},
            make_scheduler_config(
                "SequentialLR",
                milestones=[3],
                schedulers=[
                    make_scheduler_config("LinearLR", total_iters=3),
                    make_scheduler_config("ExponentialLR", gamma=0.8),
                ],
            ),
            build_warmup_then_decay,
        ),
        (
            optim.Adagrad,
            {},
            make_scheduler_config("ReduceLROnPlateau", patience=1, factor=0.5),
            lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5),
        ),
    ],
    ids=["cosine", "one cycle", "milestones", "sequential", "plateau"],
)
def test_configured_optimizer_and_scheduler_equal_a_plain_loop_across_a_resume(
    tmp_path, optimizer_class, optimizer_keywords, scheduler_config, build_scheduler
):
    optimizer_config = {"_target_": f"torch.optim.{optimizer_class.__name__}", **optimizer_keywords}
    schedule = instantiate_class(
        Schedule, TOY_KEYS | {"optimizer": optimizer_config, "scheduler": scheduler_config}
    )
    stage = toy.interrupt_stage(toy.make_stage(tmp_path), schedule)
    trained = toy.train_stage(stage, schedule).network

    reference = toy.ToyModule(stage, toy.build_network(stage), schedule)
    optimizer = optimizer_class(reference.parameters(), lr=0.01, weight_decay=0.02, **optimizer_keywords)
    scheduler, lrs = build_scheduler(optimizer), []
    for step in range(12):
        optimizer.zero_grad()
        loss = sum(
            total / max(1, count) for total, count in reference.compute_losses(reference[step]).values()
        )
        loss.backward()
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(*[loss.item()] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else [])
    assert len(set(lrs)) > 1
    assert [float(row["rate"]) for row in toy.read_loss_rows(stage)] == pytest.approx(lrs)
    torch.testing.assert_close(trained.state_dict(), reference.network.state_dict())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": {"_target_": "torch.nn.ReLU"}}, "ReLU is not a subclass of Optimizer"),
        ({"optimizer": {"_target_": "torch.optim.Adam", "lr": 1}}, "Set schedule.lr instead"),
        ({"optimizer": {"_target_": "torch.optim.Adam", "eps": -1}}, "Invalid epsilon"),
        ({"scheduler": {"_target_": "torch.optim.Adam"}}, "Adam is not a subclass of LRScheduler"),
        ({"scheduler": make_scheduler_config("StepLR")}, "step_size"),
    ],
)
def test_invalid_optimizer_or_scheduler_is_rejected_with_the_config(keys, message):
    with pytest.raises(InputError, match=message):
        instantiate_class(Schedule, TOY_KEYS | keys)


def test_sgd_is_fused_on_cuda_unless_mixed_precision_clips_gradients(monkeypatch):
    def is_fused(accelerator, **keys):
        config = TrainerConfig(accelerator, precision="bf16-mixed", **keys)
        return bool(FAST_RCNN.build_optimizer([torch.zeros(1, requires_grad=True)], config).defaults["fused"])

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert (is_fused("cuda"), is_fused("cuda", gradient_clip_val=1), is_fused("cpu")) == (True, False, False)
