import socket

import pytest

import micl
from micl.data.cache import CacheNamespace
from tests import small_runs


@pytest.mark.slow
def test_training_after_prepare_needs_no_network_and_adds_nothing_to_the_cache(tmp_path, monkeypatch):
    overrides = [
        *small_runs.make_overrides(tmp_path, small_runs.PAPER),
        "backbone.cached=true",
        "curriculum.max_rounds=1",
    ]
    overrides.append(f"out={tmp_path / 'run'}")
    micl.prepare(*overrides)
    assert {path.name.split("-")[0] for path in (tmp_path / "store").iterdir()} == {"proposals", "vgg"}
    assert not (tmp_path / "run").exists()
    monkeypatch.delattr(CacheNamespace, "put")
    monkeypatch.delattr(socket, "getaddrinfo")
    micl.train(*overrides)
    assert (tmp_path / "run/metrics.json").exists()
