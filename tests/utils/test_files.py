import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from micl.commands import dispatch
from micl.data.cache import CacheNamespace
from micl.errors import InputError
from micl.utils.files import write_tensors, write_text
from tests import toy_stage as toy

resource = pytest.importorskip("resource")


@contextmanager
def limit_file_size(size):
    """The kernel truncates every write at `size` bytes and then fails it, as on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original_limits[1]))
    try:
        with dispatch.translate_os_errors():
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize(
    "write",
    [
        lambda directory, size: write_text(directory / "file", "x" * size),
        lambda directory, size: write_tensors(directory / "file", {"x": torch.ones(size)}),
        lambda directory, size: CacheNamespace(directory).put("key", np.ones(size)),
    ],
    ids=["text", "tensors", "cache"],
)
def test_a_write_to_a_full_disk_names_its_file_and_keeps_the_old_one(tmp_path, write):
    write(tmp_path, 1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError) as error, limit_file_size(200):
        write(tmp_path, 300)
    assert str(*before) in str(error.value)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("max_bytes", [10, 400, 3000])
def test_a_stage_resumed_after_a_full_disk_ends_with_the_uninterrupted_weights(tmp_path, max_bytes):
    uninterrupted, interrupted = (
        toy.make_stage(tmp_path / "uninterrupted"),
        toy.make_stage(tmp_path / "interrupted", checkpoint_seconds=0),
    )
    toy.train_stage(uninterrupted, toy.make_schedule())
    with pytest.raises(KeyboardInterrupt):
        toy.train_stage(interrupted, toy.make_schedule(), signal_at=(0, 2, signal.SIGINT))
    with pytest.raises(InputError, match="run the same command again"), limit_file_size(max_bytes):
        toy.train_stage(interrupted, toy.make_schedule())
    toy.train_stage(interrupted, toy.make_schedule())
    assert torch.equal(toy.read_weights(interrupted), toy.read_weights(uninterrupted))
