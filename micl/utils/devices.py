"""The `trainer.*` config keys: devices, precision, and the options passed on to Lightning's Trainer."""

import os
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from micl.errors import InputError

RESULT_KEYS = (
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "accumulate_grad_batches",
    "max_steps",
    "fast_dev_run",
)
"""The keys that change the optimization, and therefore must not change when a run resumes."""


@dataclass(frozen=True)
class TrainerConfig:
    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto"
    """`auto` is `cuda` if PyTorch can use a GPU, else `cpu`."""
    devices: PositiveInt | tuple[NonNegativeInt, ...] | Literal["auto", -1] = "auto"
    """Ranks per node, or a list of GPU indices. `auto` and -1 are every visible GPU, or one CPU rank."""
    num_nodes: PositiveInt = 1
    """Required only when the nodes are started without srun or torchrun."""
    precision: Literal["auto", "32", "32-true", "bf16-mixed", "16-mixed", "int16"] = "auto"
    """`auto` is the fastest dtype that the hardware supports natively."""
    checkpoint_seconds: NonNegativeFloat = 120
    """The checkpoint interval, which bounds the training time that SIGKILL discards."""
    gradient_clip_val: NonNegativeFloat | None = None
    """The gradient clipping threshold."""
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    """Whether to clip the global norm or each element."""
    accumulate_grad_batches: PositiveInt = 1
    """Batches per optimizer step."""
    max_steps: PositiveInt | Literal[-1] = -1
    """The maximum number of optimizer steps of each network, or -1 for no limit."""
    fast_dev_run: bool | NonNegativeInt = False
    """Trains each network for this many steps (`true` is 1), to check a config."""
    log_every_n_steps: PositiveInt = 50
    """The logging interval of the metrics that callbacks log."""
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    """Writes a Lightning profiler's report to the directory of each network."""
    detect_anomaly: bool = False
    """Enables autograd's anomaly detection."""
    deterministic: bool | Literal["warn"] = False
    """Restricts training to PyTorch's deterministic algorithms."""
    benchmark: bool | None = None
    """`cudnn.benchmark` during training. By default it is enabled unless `deterministic` is."""
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] = "auto"
    """Several ranks always use DDP. The last choice allows parameters that receive no gradient."""
    enable_progress_bar: bool = True
    """Shows a progress bar while a network trains."""
    enable_model_summary: bool = False
    """Prints the modules and parameter counts of each network."""
    num_workers: NonNegativeInt | Literal["auto"] = "auto"
    """Batch loading workers per rank. `auto` is none on the CPU, and follows the core count on a GPU."""
    collective_timeout_seconds: PositiveFloat = 1800
    """How long a training step waits for the other ranks before it fails."""

    def __post_init__(self) -> None:
        if isinstance(self.devices, tuple):
            if not self.cuda and not (self.accelerator == "mps" and self.devices == (0,)):
                raise InputError(
                    f"trainer.devices={list(self.devices)} lists CUDA device indices, but the device type is "
                    f"{self.device.type}. Set trainer.devices to a rank count."
                )
            if not self.devices or len(set(self.devices)) < len(self.devices):
                raise InputError(f"trainer.devices={list(self.devices)} must list distinct GPU indices.")
        if self.cuda:
            self._check_gpu_count()
        if self.accelerator == "mps" and not torch.backends.mps.is_available():
            raise InputError("trainer.accelerator=mps, but PyTorch finds no MPS device. Set it to cpu.")
        if self.accelerator == "mps" and self.local_world_size * self.num_nodes > 1:
            raise InputError("trainer.accelerator=mps supports one rank. Set trainer.devices=1.")
        if self.precision == "int16" and self.device.type != "cpu":
            raise InputError("trainer.precision=int16 requires the CPU. Set trainer.accelerator=cpu.")

    def _check_gpu_count(self) -> None:
        gpu_count = torch.cuda.device_count()
        if gpu_count == 0:
            raise InputError(
                f"trainer.accelerator={self.accelerator}, but no GPU is visible to PyTorch. "
                "Set trainer.accelerator=cpu."
            )
        if isinstance(self.devices, tuple) and max(self.devices) >= gpu_count:
            raise InputError(
                f"trainer.devices={list(self.devices)} exceeds the {gpu_count} visible GPUs. "
                f"List indices from 0 to {gpu_count - 1}."
            )
        if self.local_world_size > gpu_count:
            raise InputError(
                f"trainer.devices={self.devices} exceeds the {gpu_count} visible GPUs. "
                f"Set trainer.devices to at most {gpu_count}."
            )

    @property
    def cuda(self) -> bool:
        if self.accelerator == "auto":
            return torch.cuda.is_available()
        return self.accelerator in ("cuda", "gpu")

    @property
    def uses_all_devices(self) -> bool:
        return self.devices in ("auto", -1)

    @property
    def local_world_size(self) -> int:
        """The number of ranks on this node."""
        if self.uses_all_devices:
            return torch.cuda.device_count() if self.cuda else 1
        return len(self.devices) if isinstance(self.devices, tuple) else int(self.devices)

    @property
    def device(self) -> torch.device:
        """The device of this rank."""
        if not self.cuda:
            return torch.device("mps" if self.accelerator == "mps" else "cpu")
        indices = self.devices if isinstance(self.devices, tuple) else range(torch.cuda.device_count())
        # With `srun --gpus-per-task=1`, each rank sees only its own GPU, at index 0.
        return torch.device("cuda", indices[int(os.environ.get("LOCAL_RANK", 0)) % len(indices)])

    def describe_device(self) -> str:
        """Returns a description such as `cuda (NVIDIA H100), bfloat16`, for the log and the run's record."""
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.cuda else ""
        return f"{self.device.type}{name}, {str(self.dtype).removeprefix('torch.')}"

    @property
    def dtype(self) -> torch.dtype:
        """The autocast dtype of trainable networks. `auto` avoids emulated bfloat16, which is slow."""
        device_type = self.device.type
        if self.precision == "16-mixed":  # As in Lightning, the CPU falls back to bfloat16.
            return torch.bfloat16 if device_type == "cpu" else torch.float16
        if self.precision != "auto":
            use_bfloat16 = self.precision == "bf16-mixed"
        elif device_type == "cuda":
            use_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            use_bfloat16 = device_type == "cpu" and _has_cpu_extension("avx512_bf16")
        return torch.bfloat16 if use_bfloat16 else torch.float32

    @property
    def frozen_dtype(self) -> torch.dtype:
        """The compute dtype of a frozen backbone."""
        is_automatic = self.precision == "auto" and self.device.type == "cpu"
        return torch.int16 if self.precision == "int16" or (is_automatic and _prefers_int16()) else self.dtype

    @property
    def token_dtype(self) -> torch.dtype:
        """The dtype of a frozen backbone's tokens, so that evaluation and `predict` see identical values."""
        return torch.float32 if self.frozen_dtype == torch.float32 else torch.float16

    def autocast(self) -> torch.autocast:
        """Returns the autocast context for inference outside a Trainer."""
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled=enabled)

    @property
    def step_limit(self) -> int | None:
        """The maximum number of optimizer steps of a network, if there is one."""
        return int(self.fast_dev_run) or (self.max_steps if self.max_steps > 0 else None)

    @property
    def result_settings(self) -> dict[str, Any]:
        """The `RESULT_KEYS` that differ from their defaults, with their values."""
        values = {key: getattr(self, key) for key in RESULT_KEYS}
        return {key: value for key, value in values.items() if value != getattr(TrainerConfig, key)}


def _prefers_int16() -> bool:
    """False with AMX, which accelerates bfloat16, and on older AVX-512 cores with two wide vector units."""
    if _has_cpu_extension("avx512_bf16"):
        return not _has_cpu_extension("amx_tile")
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def _has_cpu_extension(name: str) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(name))
    # The torch releases that predate the public function all have these private ones.
    return bool(getattr(torch.cpu, f"_is_{name}_supported")())
