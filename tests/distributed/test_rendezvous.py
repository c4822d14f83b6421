"""The rendezvous of several nodes: threads on loopback, and processes in private network namespaces."""

import itertools
import os
import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from micl.distributed import rendezvous
from micl.distributed.cluster import detect_environment
from micl.distributed.device_checks import RankDevice
from micl.errors import InputError
from micl.utils.devices import TrainerConfig

REPOSITORY = Path(__file__).parents[2]


def join_nodes(monkeypatch, device_counts, node_count=2):
    """Returns the future of each rank's rendezvous, for nodes with the given numbers of devices."""
    monkeypatch.setattr(rendezvous, "_launch_counter", itertools.repeat(0))
    with socket.create_server(("127.0.0.1", 0)) as server:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    futures = []
    with ThreadPoolExecutor(sum(device_counts)) as executor:
        for node_rank, device_count in enumerate(device_counts):
            config = TrainerConfig("cpu", device_count, node_count)
            node = detect_environment(config, master | {"NODE_RANK": str(node_rank)})
            for rank in node.ranks:
                device = RankDevice(f"node{node_rank}", "cuda", "torch.bfloat16", f"uuid{rank}")
                environment = replace(node, ranks=range(rank, rank + 1))
                futures.append(executor.submit(rendezvous.join_rendezvous, environment, device, None))
    return futures


def test_equal_nodes_share_one_store_and_use_the_interface_of_the_master_address(monkeypatch):
    stores, interfaces = zip(*(future.result() for future in join_nodes(monkeypatch, [2, 2])), strict=True)
    stores[0].set("key", "value")
    assert [store.get("key") for store in stores] == [b"value"] * 4
    assert set(interfaces) <= {"lo", "lo0"}


@pytest.mark.parametrize("device_counts", [(1, 2), (4, 2)])
def test_nodes_with_different_gpu_counts_are_rejected_on_every_rank(monkeypatch, device_counts):
    summary = "node0: {} cuda, node1: {} cuda".format(*device_counts)
    for future in join_nodes(monkeypatch, device_counts):
        with pytest.raises(InputError, match=rf"{summary}.*trainer\.devices={min(device_counts)}"):
            future.result()


def test_missing_node_gives_an_input_error_after_the_timeout(monkeypatch):
    monkeypatch.setattr(rendezvous, "RENDEZVOUS_TIMEOUT", timedelta(seconds=1))
    (future,) = join_nodes(monkeypatch, [1])
    with pytest.raises(InputError, match="Rank 0 of 2 could not reach the other ranks"):
        future.result()


NODE_SCRIPT = """
import torch
from micl.distributed.collectives import all_reduce_sum
from micl.distributed.launch import launch
from micl.utils.devices import TrainerConfig
launch(TrainerConfig("cpu", num_nodes=2), lambda: print(int(all_reduce_sum(torch.tensor(21)))))
"""


def can_create_namespaces():
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])) or os.geteuid() != 0:
        return False
    command = ["unshare", "--net", "--mount", "--uts", "ip", "link", "add", "type", "veth"]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.slow
def test_nodes_whose_host_names_resolve_to_loopback_connect(tmp_path):
    """Each node is a private namespace, with Debian's /etc/hosts entry for its own name."""
    if not can_create_namespaces():
        pytest.skip("requires root, util-linux and iproute2")
    with ExitStack() as stack:
        nodes = []
        for rank in range(2):
            hosts_file = tmp_path / f"hosts{rank}"
            hosts_file.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 node{rank}\n192.0.2.{2 - rank} node{1 - rank}\n"
            )
            script = f"""set -e
                hostname node{rank}; mount --bind {shlex.quote(str(hosts_file))} /etc/hosts
                echo ready; read -r link_created
                ip address add 192.0.2.{1 + rank}/24 dev veth{rank}
                ip link set veth{rank} up; ip link set lo up
                exec "$@"
            """
            command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", script, "sh"]
            env = os.environ | {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "NODE_RANK": str(rank)}
            env.pop("GLOO_SOCKET_IFNAME", None)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            node = subprocess.Popen(
                [*command, sys.executable, "-c", NODE_SCRIPT], cwd=REPOSITORY, env=env, **pipes
            )
            nodes.append(stack.enter_context(node))
            stack.callback(node.kill)
            assert node.stdout.readline() == b"ready\n"
        add_link = f"ip link add veth0 type veth peer name veth1 netns {nodes[1].pid}"
        subprocess.run(["nsenter", f"--target={nodes[0].pid}", "--net", *add_link.split()], check=True)
        for node in nodes:
            os.write(node.stdin.fileno(), b"\n")
        assert [node.communicate(timeout=300)[0] for node in nodes] == [b"42\n"] * 2
