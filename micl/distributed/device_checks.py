"""Rejects, before any work, device assignments on which a job would fail late, hang or run on the CPU."""

import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from micl.errors import InputError
from micl.utils.devices import TrainerConfig

DEVICE_FILE_DIRECTORY = Path("/dev")


@dataclass(frozen=True)
class RankDevice:
    """What one rank reports to the others about its device."""

    host: str
    device_type: str
    frozen_dtype: str
    gpu_uuid: str = ""
    accessible_gpu_count: int = 0
    """The GPUs that SLURM lets this rank open, or 0 if that is unknown."""
    error: str = ""


def find_cuda_error(config: TrainerConfig, env: Mapping[str, str]) -> str:
    """Returns an error message if this process is meant to use a GPU that PyTorch cannot initialize."""
    if config.accelerator in ("cpu", "mps") or torch.cuda.is_available():
        return ""
    if config.cuda:
        cause = f"trainer.accelerator={config.accelerator}"
    elif _has_slurm_gpus(env):
        cause = f"SLURM allocated GPUs on {socket.gethostname()}"
    else:
        return ""
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    return (
        f"{cause}, but PyTorch cannot initialize CUDA. torch {torch.__version__} is built for {build}. "
        "Install a build that the driver supports (see nvidia-smi), or set trainer.accelerator=cpu."
    )


def inspect_device(config: TrainerConfig, env: Mapping[str, str]) -> RankDevice:
    host, device_type = socket.gethostname(), config.device.type
    if error := find_cuda_error(config, env):
        return RankDevice(host, device_type, "", error=error)
    if not config.cuda:
        return RankDevice(host, device_type, str(config.frozen_dtype))
    gpu_uuid = str(torch.cuda.get_device_properties(config.device).uuid)
    accessible_count = _count_accessible_gpus() if "SLURM_JOB_ID" in env else 0
    return RankDevice(host, device_type, str(config.frozen_dtype), gpu_uuid, accessible_count)


def check_devices(devices: Sequence[RankDevice]) -> None:
    """Raises an InputError if the ranks with these `devices` cannot train together."""
    for device in devices:
        if device.error:
            raise InputError(device.error)
    if len({device.device_type for device in devices}) > 1:
        hosts = ", ".join(dict.fromkeys(f"{device.host}: {device.device_type}" for device in devices))
        raise InputError(f"The ranks have different device types ({hosts}). Set one trainer.accelerator.")
    for host, rank_count in Counter(device.host for device in devices if device.gpu_uuid).items():
        host_devices = [device for device in devices if device.host == host]
        if (gpu_count := len({device.gpu_uuid for device in host_devices})) < rank_count:
            raise InputError(
                f"{rank_count} ranks on {host} share {gpu_count} GPUs, and NCCL requires one GPU per rank. "
                f"Start at most {gpu_count} tasks on that node, or one task per node."
            )
        if any(0 < device.accessible_gpu_count < rank_count for device in host_devices):
            raise InputError(
                f"SLURM isolates the GPUs of the {rank_count} tasks on {host} from each other, so NCCL "
                "cannot connect them. Replace --gpus-per-task with --gpus-per-node, or add --gpu-bind=none."
            )
    if len(dtypes := {device.frozen_dtype for device in devices}) > 1:
        raise InputError(
            f"The ranks would compute features in different dtypes ({', '.join(sorted(dtypes))}), and could "
            "not share the cache. Set one trainer.precision, such as 32."
        )


def _has_slurm_gpus(env: Mapping[str, str]) -> bool:
    if "SLURM_GPUS_ON_NODE" in env:
        return env["SLURM_GPUS_ON_NODE"] != "0"
    return bool(env.get("SLURM_STEP_GPUS" if "SLURM_STEP_ID" in env else "SLURM_JOB_GPUS"))


def _count_accessible_gpus() -> int:
    """Counts the GPU device files that the task's cgroup allows, regardless of CUDA_VISIBLE_DEVICES."""
    gpu_count = 0
    for path in DEVICE_FILE_DIRECTORY.glob("nvidia[0-9]*"):
        with suppress(OSError):
            os.close(os.open(path, os.O_RDWR))
            gpu_count += 1
    return gpu_count
