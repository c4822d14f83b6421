"""The agreement checks of tools/bench, which must be able to fail."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch


@pytest.fixture
def import_step(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_call_order_alternates_and_a_disagreement_fails_the_run(import_step, monkeypatch, capsys):
    harness, calls = import_step("harness"), []

    def make_implementation(name):
        return lambda case: calls.append(name) or f"{name}{case}"

    def check(candidate, baseline):
        return candidate == baseline, " ".join(candidate + baseline)

    row = harness.Comparison(
        "step", "baseline", make_implementation("a"), make_implementation("b"), [1, 2], check
    )
    monkeypatch.setitem(
        sys.modules, "benchmarks.toy", SimpleNamespace(generate_comparisons=lambda options: [row])
    )
    assert not harness.run_steps(["toy"], harness.Options(None, torch.get_num_threads()))
    assert "".join(calls) == "ab" + "ab" + "ba"
    assert "DISAGREE: a1 a2 b1 b2" in capsys.readouterr().out


def test_search_check_fails_on_lower_recall_or_more_boxes(import_step):
    check_recall, objects = import_step("search").check_recall, [torch.tensor([[0.0, 0, 10, 10]])]
    tight, loose = np.float32([[0, 0, 10, 10]]), np.float32([[0, 0, 10, 6]])
    assert check_recall(objects, [tight], [tight])[0]
    assert not check_recall(objects, [loose], [tight])[0]
    assert not check_recall(objects, [np.vstack([tight, loose])], [tight])[0]


def test_encoder_features_match_timm(import_step, monkeypatch):
    features = import_step("features")
    monkeypatch.setattr(features, "BACKBONE", features.DinoV2(features.BACKBONE.name, 56, (8, 12)))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    rows = list(
        features.generate_comparisons(import_step("harness").Options(None, image_count=2, weights="random"))
    )
    assert len(rows) == 3
    for row in rows:
        candidate, baseline = (
            [function(case) for case in row.cases] for function in (row.candidate, row.baseline)
        )
        assert row.check(candidate, baseline)[0]
        assert not row.check(candidate, baseline[::-1])[0]
