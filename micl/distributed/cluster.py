"""The ranks of this process within a job, from the variables that torchrun, srun or the user set."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import psutil

from micl.errors import InputError
from micl.utils.devices import TrainerConfig

SLURM_PORTS = range(15000, 25000)
"""A SLURM step derives its port from its job and step ids, so that jobs on one node do not collide."""


@dataclass(frozen=True)
class ClusterEnvironment:
    ranks: range
    """The global ranks of this process. If there are several, it starts one worker process for each."""
    world_size: int
    local_rank: int = 0
    master_address: str = ""
    """The host of rank 0. It is empty if this process starts all ranks."""
    master_port: int = 0
    node_rank: int = 0
    node_count: int = 0
    """Nonzero if `ranks` and `world_size` assume that all these nodes have this node's device count."""


def detect_environment(config: TrainerConfig, env: Mapping[str, str]) -> ClusterEnvironment:
    local_size = config.local_world_size
    # `srun --pty` sets the step's variables in every task, but only the first task runs the shell.
    task_count = 1 if "SLURM_PTY_PORT" in env else int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if "RANK" in env and int(env.get("WORLD_SIZE", 1)) > 1:
        environment = _describe_rank(int(env["RANK"]), int(env["WORLD_SIZE"]), env)
    elif task_count > 1:
        port_index = int(env["SLURM_JOB_ID"]) + 97 * int(env["SLURM_STEP_ID"])
        slurm_env = {
            "MASTER_ADDR": parse_first_host(env["SLURM_STEP_NODELIST"]),
            "MASTER_PORT": str(SLURM_PORTS[port_index % len(SLURM_PORTS)]),
            **env,
            "LOCAL_RANK": env["SLURM_LOCALID"],
        }
        if task_count == int(env["SLURM_STEP_NUM_NODES"]):
            environment = _describe_node(int(env["SLURM_PROCID"]), task_count, local_size, slurm_env)
        else:
            environment = _describe_rank(int(env["SLURM_PROCID"]), task_count, slurm_env)
    elif config.num_nodes > 1:
        environment = _describe_node(int(_get_variable(env, "NODE_RANK")), config.num_nodes, local_size, env)
    else:
        environment = ClusterEnvironment(range(local_size), local_size)
    if environment.world_size < config.num_nodes * (1 if config.uses_all_devices else local_size):
        raise InputError(
            f"trainer.num_nodes={config.num_nodes} with trainer.devices={config.devices} exceeds the "
            f"{environment.world_size} processes of this job. Start one per device, or omit both keys."
        )
    return environment


def parse_first_host(host_list: str) -> str:
    """Returns the first host of a SLURM host list: `gpu07` for `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", host_list).split(",")[0]


def get_torchrun_thread_count(env: Mapping[str, str]) -> int | None:
    """Returns this rank's fraction of the cores if torchrun, and not the user, set OMP_NUM_THREADS=1."""
    if "TORCHELASTIC_RUN_ID" not in env or env.get("OMP_NUM_THREADS") != "1":
        return None
    process = psutil.Process()
    try:
        if "OMP_NUM_THREADS" in process.parent().environ():  # The environment that torchrun started with.
            return None
    except psutil.Error:
        return None
    core_count = psutil.cpu_count(logical=False) or 1
    if hasattr(process, "cpu_affinity"):
        core_count = min(core_count, len(process.cpu_affinity()))
    return max(1, core_count // int(env["LOCAL_WORLD_SIZE"]))


def _describe_rank(rank: int, world_size: int, env: Mapping[str, str]) -> ClusterEnvironment:
    address, port = _get_variable(env, "MASTER_ADDR"), int(_get_variable(env, "MASTER_PORT"))
    return ClusterEnvironment(range(rank, rank + 1), world_size, int(env.get("LOCAL_RANK", 0)), address, port)


def _describe_node(
    node_rank: int, node_count: int, local_size: int, env: Mapping[str, str]
) -> ClusterEnvironment:
    if not 0 <= node_rank < node_count:
        raise InputError(f"NODE_RANK={node_rank} must be between 0 and {node_count - 1}.")
    ranks = range(node_rank * local_size, (node_rank + 1) * local_size)
    first_rank = _describe_rank(ranks[0], node_count * local_size, env)
    return replace(first_rank, ranks=ranks, local_rank=0, node_rank=node_rank, node_count=node_count)


def _get_variable(env: Mapping[str, str], name: str) -> str:
    if name not in env:
        raise InputError(
            f"A multi-node job requires {name}. Start it with srun or torchrun, or run the command on "
            "each node with MASTER_ADDR, MASTER_PORT and NODE_RANK set."
        )
    return env[name]
