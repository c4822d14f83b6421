import pytest
import torch

from micl.config.components import instantiate_class
from micl.errors import InputError
from micl.utils import devices
from micl.utils.devices import TrainerConfig


@pytest.mark.parametrize(
    ("precision", "capability", "extensions", "expected"),
    [
        ("auto", "AVX2", (), (torch.float32, torch.int16, torch.float16)),
        ("auto", "AVX512", (), (torch.float32, torch.float32, torch.float32)),
        ("auto", "AVX512", ("avx512_bf16",), (torch.bfloat16, torch.int16, torch.float16)),
        ("auto", "AVX512", ("avx512_bf16", "amx_tile"), (torch.bfloat16, torch.bfloat16, torch.float16)),
        ("auto", "DEFAULT", (), (torch.float32, torch.float32, torch.float32)),
        ("32", "AVX2", (), (torch.float32, torch.float32, torch.float32)),
        ("bf16-mixed", "AVX512", ("avx512_bf16",), (torch.bfloat16, torch.bfloat16, torch.float16)),
        ("16-mixed", "AVX2", (), (torch.bfloat16, torch.bfloat16, torch.float16)),
        ("int16", "AVX512", ("avx512_bf16",), (torch.float32, torch.int16, torch.float16)),
    ],
)
def test_dtypes_follow_the_cpus_instruction_set(monkeypatch, precision, capability, extensions, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(devices, "_has_cpu_extension", extensions.__contains__)
    config = TrainerConfig("cpu", precision=precision)
    assert (config.dtype, config.frozen_dtype, config.token_dtype) == expected


@pytest.mark.parametrize(("precision", "expected"), [("32", torch.float32), ("bf16-mixed", torch.bfloat16)])
def test_autocast_computes_in_the_configured_dtype(precision, expected):
    with TrainerConfig("cpu", precision=precision).autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == expected


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)


def test_gpu_uses_float16_on_request_and_never_int16(four_gpus, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert TrainerConfig().frozen_dtype == torch.float32
    assert TrainerConfig(precision="16-mixed").dtype == torch.float16


@pytest.mark.parametrize(
    ("value", "expected"), [("auto", [0, 1, 2, 3]), (-1, [0, 1, 2, 3]), (2, [0, 1]), ([3, 1], [3, 1])]
)
def test_local_ranks_take_the_selected_gpus_in_order(four_gpus, monkeypatch, value, expected):
    config, indices = instantiate_class(TrainerConfig, {"devices": value}), []
    for local_rank in range(config.local_world_size):
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        indices.append(config.device.index)
    assert indices == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"devices": 5}, "at most 4"),
        ({"devices": (0, 4)}, "from 0 to 3"),
        ({"devices": (1, 1)}, "distinct"),
        ({"devices": ()}, "distinct"),
        ({"accelerator": "cpu", "devices": (0, 1)}, "rank count"),
        ({"precision": "int16"}, "requires the CPU"),
    ],
)
def test_invalid_device_selection_is_rejected(four_gpus, keys, message):
    with pytest.raises(InputError, match=message):
        TrainerConfig(**keys)


def test_mps_runs_one_rank_in_float32_if_it_is_available(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="no MPS device"):
        TrainerConfig("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    config = TrainerConfig("mps")
    assert (config.describe_device(), config.frozen_dtype, config.cuda) == (
        "mps, float32",
        torch.float32,
        False,
    )
    with pytest.raises(InputError, match="one rank"):
        TrainerConfig("mps", devices=2)


def test_result_settings_hold_only_changed_optimization_keys():
    assert TrainerConfig("cpu", 2, precision="32", profiler="simple").result_settings == {}
    assert TrainerConfig("cpu", gradient_clip_val=1).result_settings == {"gradient_clip_val": 1}
