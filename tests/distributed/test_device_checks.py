"""GPU assignments, with mocked device counts."""

import os
from types import SimpleNamespace

import pytest
import torch

from micl.distributed import device_checks
from micl.distributed.device_checks import RankDevice, check_devices, inspect_device
from micl.distributed.launch import launch
from micl.errors import InputError
from micl.utils.devices import TrainerConfig


@pytest.fixture
def inspect_task(monkeypatch, tmp_path):
    """Returns a function that inspects a SLURM task, given its visible GPUs and accessible device files."""

    def inspect(local_rank, visible_uuids, accessible_count):
        device_directory = tmp_path / f"task{local_rank}"
        device_directory.mkdir()
        for name in ["nvidiactl", *(f"nvidia{index}" for index in range(accessible_count))]:
            (device_directory / name).touch()
        (device_directory / "nvidia7").mkdir()  # Opening it fails, as for a device that the cgroup denies.
        monkeypatch.setattr(device_checks, "DEVICE_FILE_DIRECTORY", device_directory)
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible_uuids))
        monkeypatch.setattr(
            torch.cuda,
            "get_device_properties",
            lambda device: SimpleNamespace(uuid=visible_uuids[device.index]),
        )
        return inspect_device(TrainerConfig(precision="32"), {"SLURM_JOB_ID": "1"})

    return inspect


@pytest.mark.parametrize("visible_uuids", [["ab", "ab"], ["a", "b"]], ids=["shared", "CUDA_VISIBLE_DEVICES"])
def test_one_task_per_gpu_is_accepted(inspect_task, visible_uuids):
    devices = [inspect_task(rank, uuids, 2) for rank, uuids in enumerate(visible_uuids)]
    check_devices(devices)
    assert [device.gpu_uuid for device in devices] == ["a", "b"]


def test_more_tasks_than_gpus_are_rejected(inspect_task):
    with pytest.raises(InputError, match=r"3 ranks on .* share 2 GPUs"):
        check_devices([inspect_task(rank, "ab", 2) for rank in range(3)])


def test_gpus_that_slurm_isolates_are_rejected_with_the_options_that_work(inspect_task):
    with pytest.raises(InputError, match=r"--gpus-per-node.*--gpu-bind=none"):
        check_devices([inspect_task(0, "a", 1), inspect_task(1, "b", 1)])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (RankDevice("b", "cuda", "torch.float32", "uuid"), r"device types \(a: cpu, b: cuda\)"),
        (RankDevice("b", "cpu", "torch.int16"), r"dtypes \(torch.float32, torch.int16\)"),
        (RankDevice("b", "cpu", "", error="No driver on b."), "No driver on b"),
    ],
)
def test_heterogeneous_ranks_are_rejected(other, message):
    with pytest.raises(InputError, match=message):
        check_devices([RankDevice("a", "cpu", "torch.float32"), other])


@pytest.fixture
def outdated_driver(monkeypatch):
    """NVML counts two GPUs, but CUDA does not initialize."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("accelerator", "env"),
    [
        ("auto", {"SLURM_GPUS_ON_NODE": "2"}),
        ("auto", {"SLURM_JOB_GPUS": "0"}),
        ("auto", {"SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "0,1"}),
        ("cuda", {}),
    ],
)
def test_allocated_gpus_that_torch_cannot_use_are_rejected(outdated_driver, monkeypatch, accelerator, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="cannot initialize CUDA"):
        launch(TrainerConfig(accelerator, devices=1), lambda: pytest.fail("The job started."))


def test_cpu_fallback_is_printed_with_its_cause(outdated_driver, capsys):
    launch(TrainerConfig(precision="32"), int)
    assert (
        "Device: cpu, float32, world size 1. PyTorch cannot initialize the 2 GPUs" in capsys.readouterr().err
    )


def test_explicit_cpu_is_accepted_in_a_gpu_allocation(outdated_driver, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    launch(TrainerConfig("cpu", precision="32"), int)
    assert capsys.readouterr().err == "Device: cpu, float32, world size 1.\n"
