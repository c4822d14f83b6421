from types import SimpleNamespace

import psutil
import pytest

from micl.distributed.cluster import (
    ClusterEnvironment,
    detect_environment,
    get_torchrun_thread_count,
    parse_first_host,
)
from micl.errors import InputError
from micl.utils.devices import TrainerConfig

MASTER = {"MASTER_ADDR": "master", "MASTER_PORT": "7"}


def make_srun_env(task_count, node_count, task_id, local_id):
    values = {"STEP_NUM_TASKS": task_count, "STEP_NUM_NODES": node_count, "PROCID": task_id}
    values |= {"LOCALID": local_id, "JOB_ID": 5, "STEP_ID": 0, "STEP_NODELIST": "gpu[07-08]"}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


LAUNCH_CASES = {
    "single process": ("auto", 1, {}, (range(1), 1)),
    "sbatch without srun": (4, 1, {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, (range(4), 4)),
    "one task": (4, 1, make_srun_env(1, 1, 0, 0), (range(4), 4)),
    "interactive": (1, 1, make_srun_env(4, 1, 0, 0) | {"SLURM_PTY_PORT": "1"}, (range(1), 1)),
    "one task per GPU": (4, 2, make_srun_env(8, 2, 5, 1), (range(5, 6), 8, 1, "gpu07", 15005)),
    "one task per node": (4, 2, make_srun_env(2, 2, 1, 0), (range(4, 8), 8, 0, "gpu07", 15005, 1, 2)),
    "explicit master": ("auto", 1, make_srun_env(2, 1, 1, 1) | MASTER, (range(1, 2), 2, 1, "master", 7)),
    "manual nodes": (2, 2, MASTER | {"NODE_RANK": "1"}, (range(2, 4), 4, 0, "master", 7, 1, 2)),
    "torchrun in srun": (
        2,
        2,
        make_srun_env(2, 2, 1, 0) | MASTER | {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"},
        (range(3, 4), 4, 1, "master", 7),
    ),
}


@pytest.mark.parametrize(("devices", "num_nodes", "env", "expected"), LAUNCH_CASES.values(), ids=LAUNCH_CASES)
def test_each_launch_method_gives_its_ranks(devices, num_nodes, env, expected):
    assert detect_environment(TrainerConfig("cpu", devices, num_nodes), env) == ClusterEnvironment(*expected)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({}, "requires NODE_RANK"),
        ({"NODE_RANK": "0"}, "requires MASTER_ADDR"),
        (MASTER | {"NODE_RANK": "2"}, "between 0 and 1"),
        (make_srun_env(4, 2, 0, 0), "4 processes"),
    ],
)
def test_job_whose_rendezvous_could_never_complete_is_rejected(env, message):
    with pytest.raises(InputError, match=message):
        detect_environment(TrainerConfig("cpu", 4, 2), env)


@pytest.mark.parametrize(
    ("host_list", "expected"),
    [("a", "a"), ("a,b[1-2]", "a"), ("g[07,09-12],c", "g07"), ("r[1-2]n[03-04].ib", "r1n03.ib")],
)
def test_first_host_is_parsed_from_a_slurm_host_list(host_list, expected):
    assert parse_first_host(host_list) == expected


@pytest.mark.parametrize(
    ("torchrun_env", "allowed_cores", "expected"),
    [({}, 64, 8), ({}, 16, 4), ({}, 2, 1), ({"OMP_NUM_THREADS": "1"}, 64, None)],
    ids=["physical cores", "affinity", "at least one", "set by the user"],
)
def test_torchrun_ranks_divide_the_cores(monkeypatch, torchrun_env, allowed_cores, expected):
    torchrun = SimpleNamespace(environ=lambda: torchrun_env)
    process = SimpleNamespace(parent=lambda: torchrun, cpu_affinity=lambda: range(allowed_cores))
    monkeypatch.setattr(psutil, "Process", lambda: process)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64 if logical else 32)
    env = {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "4"}
    assert get_torchrun_thread_count(env | {"TORCHELASTIC_RUN_ID": "none"}) == expected
    assert get_torchrun_thread_count(env) is None
