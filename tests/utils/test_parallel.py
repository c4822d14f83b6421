import os
import subprocess
import sys
import threading

import pytest
import torch

from micl.utils.parallel import thread_map


def test_thread_map_yields_in_order_with_bounded_lookahead():
    started_items, second_item_done = [], threading.Event()

    def complete_out_of_order(item):
        started_items.append(item)
        if item == 0:
            assert second_item_done.wait(30)
        second_item_done.set()
        return item

    for expected, result in enumerate(thread_map(complete_out_of_order, range(50), threads=2)):
        assert result == expected
        assert max(started_items) <= result + 4


def test_worker_error_is_raised_and_the_thread_count_is_restored():
    thread_count = torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        list(thread_map(lambda item: 1 / item, [2, 1, 0, 3], threads=2))
    assert torch.get_num_threads() == thread_count


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only the Linux build of torch uses GNU OpenMP")
@pytest.mark.parametrize(
    ("user_env", "expected"), [({}, 10000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_openmp_spins_briefly_unless_the_user_configures_it(user_env, expected):
    env = {
        name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")
    }
    env |= user_env | {"OMP_DISPLAY_ENV": "verbose"}
    result = subprocess.run(
        [sys.executable, "-c", "import micl, torch"], env=env, capture_output=True, text=True
    )
    assert f"GOMP_SPINCOUNT = '{expected}'" in result.stderr
