"""Connects the ranks through a key-value store, and validates the job before the process group exists."""

import ipaddress
import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from micl.distributed.cluster import ClusterEnvironment
from micl.distributed.device_checks import RankDevice, check_devices
from micl.errors import InputError

RENDEZVOUS_TIMEOUT = timedelta(minutes=15)
LOOPBACK_ADDRESS = "127.0.0.1"

_launch_counter = count()


def join_rendezvous(
    environment: ClusterEnvironment, device: RankDevice, directory: Path | None
) -> tuple[dist.Store, str | None]:
    """Returns the job's store, and the name of the network interface that reaches the other ranks.

    `environment` holds one rank. `directory` holds the store's file if the job has no master address.
    Every rank raises the same InputError if the nodes or devices do not fit together.
    """
    try:
        store = _open_store(environment, directory)
        if environment.node_count:
            _check_nodes(store, environment, device)
        master_ip = _resolve_address(environment.master_address or LOOPBACK_ADDRESS)
        entries = _exchange(
            store, "rank", environment.ranks[0], environment.world_size, [asdict(device), master_ip]
        )
    except (dist.DistError, socket.gaierror) as error:
        raise InputError(
            f"Rank {environment.ranks[0]} of {environment.world_size} could not reach the other ranks at "
            f"'{environment.master_address}:{environment.master_port}': {str(error).splitlines()[0]}"
        ) from error
    with _raise_on_all_ranks(store, environment.world_size):
        check_devices([RankDevice(**fields) for fields, _ in entries])
    return store, find_interface([master_ip, *(address for _, address in entries)])


def find_interface(master_addresses: Sequence[str]) -> str | None:
    """Returns the local interface that routes to rank 0, given each rank's IP address for it, own first.

    On rank 0's node its name often resolves to loopback, so another node's result takes precedence there.
    """
    routable = (address for address in master_addresses if not ipaddress.ip_address(address).is_loopback)
    master_ip = next(routable, master_addresses[0])
    with socket.socket(socket.AF_INET6 if ":" in master_ip else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master_ip, 1))  # For UDP this only looks up the route, and sends nothing.
        local_ip = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs()
    return next(
        (name for name in interfaces if any(item.address == local_ip for item in interfaces[name])), None
    )


def _open_store(environment: ClusterEnvironment, directory: Path | None) -> dist.Store:
    store: dist.Store
    if environment.master_address:
        is_server = environment.ranks[0] == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        # The server gets no world size to wait for, because the nodes may disagree about it.
        store = dist.TCPStore(
            environment.master_address,
            environment.master_port,
            is_master=is_server,
            timeout=RENDEZVOUS_TIMEOUT,
            wait_for_workers=False,
            multi_tenant=True,
        )
    else:
        store = dist.FileStore(f"{directory}/store", environment.world_size)
        store.set_timeout(RENDEZVOUS_TIMEOUT)
    # torchrun's store outlives a restart, and each job of a sweep.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"micl/{restart_count}/{next(_launch_counter)}", store)


def _resolve_address(host: str) -> str:
    """Returns an IP address of `host`, IPv4 if it has one."""
    results = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(results, key=lambda result: result[0] != socket.AF_INET)[4][0])


def _check_nodes(store: dist.Store, environment: ClusterEnvironment, device: RankDevice) -> None:
    """Compares the nodes' rank counts. If they differ, the global ranks overlap or have gaps."""
    own_entry = [
        device.host,
        environment.world_size // environment.node_count,
        device.device_type,
        device.error,
    ]
    nodes = _exchange(store, "node", environment.node_rank, environment.node_count, own_entry)
    rank_counts = [rank_count for _, rank_count, _, _ in nodes]
    if len(set(rank_counts)) > 1:
        summary = ", ".join(
            f"{host}: {rank_count} {device_type}" for host, rank_count, device_type, _ in nodes
        )
        message = (
            f"The nodes have different device counts ({summary}). "
            f"Allocate equal nodes, or set trainer.devices={min(rank_counts)}."
        )
        with _raise_on_all_ranks(store, sum(rank_counts)):
            raise InputError(next((error for *_, error in nodes if error), message))


def _exchange(store: dist.Store, prefix: str, index: int, entry_count: int, entry: Any) -> list[Any]:
    """Publishes the JSON-serializable `entry` at `index`, and returns all `entry_count` entries."""
    store.set(f"{prefix}/{index}", json.dumps(entry))
    return list(map(json.loads, store.multi_get([f"{prefix}/{other}" for other in range(entry_count)])))


@contextmanager
def _raise_on_all_ranks(store: dist.Store, process_count: int) -> Iterator[None]:
    """Delays an InputError until every process has raised it, because the store ends with rank 0."""
    try:
        yield
    except InputError:
        with suppress(dist.DistError):
            if store.add("failed_count", 1) == process_count:
                store.set("all_failed", "")
            store.wait(["all_failed"])
        raise
