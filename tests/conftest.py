import signal

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and several tests stop a stage with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
