"""Starts the ranks of a run once, or joins the ranks that torchrun or srun started."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from micl.distributed import cluster, collectives, device_checks, memory, rendezvous, signals
from micl.distributed.cluster import ClusterEnvironment
from micl.errors import InputError
from micl.utils import progress
from micl.utils.devices import TrainerConfig

SHUTDOWN_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.05
JOB_FILE = "job.pickle"
WORKER_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from micl.distributed.launch import run_worker; run_worker(*sys.argv[1:3])"
)


def launch(config: TrainerConfig, function: Callable[[], object]) -> None:
    """Calls the picklable `function` on every rank, and waits for all. A rank's error is raised here."""
    if dist.is_initialized():  # The caller owns the process group.
        environment = ClusterEnvironment(range(1), 1)
    else:
        environment = cluster.detect_environment(config, os.environ)
    if environment.world_size == 1:
        if error := device_checks.find_cuda_error(config, os.environ):
            raise InputError(error)
        if config.cuda:
            torch.cuda.set_device(config.device)
        _log_device(config)
        function()
    elif len(environment.ranks) == 1:
        _run_rank(config, environment, function)
    else:
        with signals.defer_signals() as received_signals, TemporaryDirectory(prefix="micl-") as directory:
            _supervise_workers(config, environment, function, Path(directory), received_signals)
        if received_signals:
            raise SystemExit(128 + received_signals[0])


def _log_device(config: TrainerConfig) -> None:
    message = f"Device: {config.describe_device()}, world size {collectives.get_world_size()}."
    # The count comes from NVML, which also works with a driver that is too old for this CUDA build.
    if config.accelerator == "auto" and not config.cuda and (gpu_count := torch.cuda.device_count()):
        message += (
            f" PyTorch cannot initialize the {gpu_count} GPUs of this machine. Check the driver version."
        )
    progress.log_info(message)


def _run_rank(
    config: TrainerConfig,
    environment: ClusterEnvironment,
    function: Callable[[], object],
    launcher_directory: Path | None = None,
) -> None:
    """Joins the process group as the one rank in `environment`, and calls `function`."""
    os.environ["LOCAL_RANK"] = str(environment.local_rank)
    if thread_count := cluster.get_torchrun_thread_count(os.environ):
        torch.set_num_threads(thread_count)
    if config.cuda and torch.cuda.is_available():
        torch.cuda.set_device(config.device)
    device = device_checks.inspect_device(config, os.environ)
    store, interface = rendezvous.join_rendezvous(environment, device, launcher_directory)
    with ExitStack() as stack:
        stack.enter_context(_select_gloo_interface(interface))
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if config.cuda else "gloo",  # Flags use gloo, so they never wait for a GPU.
            store=store,
            rank=environment.ranks[0],
            world_size=environment.world_size,
            timeout=timedelta(seconds=config.collective_timeout_seconds),
        )
        stack.enter_context(collectives.create_object_group())
        include_parent = launcher_directory is not None and environment.local_rank == 0
        with memory.share_peak_memory(store, include_parent):
            _log_device(config)
            function()
        collectives.barrier()
    dist.destroy_process_group()


@contextmanager
def _select_gloo_interface(interface: str | None) -> Iterator[None]:
    """Gloo otherwise binds to the address of the host name, which may be loopback. The user's choice wins."""
    if interface is None or "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]


def _supervise_workers(
    config: TrainerConfig,
    environment: ClusterEnvironment,
    function: Callable[[], object],
    directory: Path,
    received_signals: Sequence[int],
) -> None:
    import cloudpickle  # Unlike pickle, it serializes the classes that a script or a notebook defines.

    (directory / JOB_FILE).write_bytes(cloudpickle.dumps((config, environment, function)))
    thread_count = str(max(1, torch.get_num_threads() // len(environment.ranks)))
    env = os.environ | dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), thread_count
    )
    with ExitStack() as stack:
        workers = []
        for local_rank in range(len(environment.ranks)):
            arguments = [str(directory), str(local_rank), *map(str, sys.path)]
            command = [sys.executable, "-c", WORKER_SCRIPT, *arguments]
            workers.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=env)))
            stack.callback(workers[-1].kill)
        exit_code = _wait_for_workers(workers, received_signals)
    if received_signals:
        return
    # After the first error, or after a rank was killed, the other ranks report only a closed connection.
    if exit_code > 0 and (error_files := sorted(directory.glob("error-*"))):
        raise pickle.loads(error_files[0].read_bytes())
    if exit_code:
        cause = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
        raise InputError(
            f"A rank terminated with {cause}. If it ran out of memory, lower trainer.devices. "
            "Run the same command to resume."
        )


def _wait_for_workers(workers: Sequence[subprocess.Popen[bytes]], received_signals: Sequence[int]) -> int:
    """Returns 0, or the exit code of a failed worker. After a signal, the workers get time to checkpoint."""
    while not received_signals:
        exit_codes = [worker.poll() for worker in workers]
        if exit_codes == [0] * len(workers):
            return 0
        if any(exit_codes):
            # A killed rank's sockets close, which terminates its peers, before it has an exit code itself.
            time.sleep(1)
            return min(filter(None, (worker.poll() for worker in workers)))
        time.sleep(POLL_INTERVAL_SECONDS)
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
    while all(worker.poll() is None for worker in workers) and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
    return 0


def run_worker(directory: str, local_rank: str) -> None:
    """The entry point of a worker process that `launch` started."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher receives Ctrl-C too, and forwards SIGTERM.
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        config, environment, function = pickle.loads(Path(directory, JOB_FILE).read_bytes())
        index = int(local_rank)
        environment = replace(environment, ranks=environment.ranks[index : index + 1], local_rank=index)
        _run_rank(config, environment, function, Path(directory))
    except Exception as error:
        if not isinstance(error, InputError | OSError):
            error = RuntimeError(f"Local rank {local_rank} failed:\n{traceback.format_exc()}")
        temporary_path = Path(directory, f"partial-{local_rank}")
        temporary_path.write_bytes(pickle.dumps(error))
        temporary_path.rename(Path(directory, f"error-{time.time_ns()}-{local_rank}"))
        os._exit(1)  # A normal exit would wait for collectives that never complete.


def _exit_with_launcher() -> None:
    """Standard input closes however the launcher terminates. An orphaned rank would keep the run's lock."""
    os.read(0, 1)
    os._exit(1)
