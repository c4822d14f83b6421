import pytest
import torch

from micl.ops.jit import compile_kernel, parallel_for


@pytest.mark.parametrize("thread_count", [1, 3, 16])
@pytest.mark.parametrize("task_count", [0, 1, 7])
def test_every_task_runs_exactly_once(monkeypatch, thread_count, task_count):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    completed = []
    parallel_for(lambda start, stop, output: output.extend(range(start, stop)), task_count, completed)
    assert sorted(completed) == list(range(task_count))


def test_worker_thread_exception_reaches_the_caller(monkeypatch):
    def run_tasks(start, stop):
        if start > 0:
            raise KeyError(start)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(KeyError):
        parallel_for(run_tasks, 2)


def test_kernel_compiles_without_a_cache_directory_and_divides_by_zero_like_numpy():
    # numba has no cache location for a function without a source file, as in a read-only installation.
    divide = compile_kernel(eval("lambda dividend, divisor: dividend / divisor"))
    assert divide(1.0, 0.0) == float("inf")
