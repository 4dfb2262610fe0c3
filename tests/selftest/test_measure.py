"""A seeded slice of the measurement."""

import json
import os
import sys
from dataclasses import replace

import pytest

from parity.cli import main
from parity.judge import compare
from parity.selftest.measure import Extent, prepare
from parity.selftest.pytorch.host import pytorch
from parity.selftest.scores import LOSS_CURVE, OURS, PYTORCH, TRAINING, Faulty, Honest, Scores


@pytest.fixture
def measure(pool, monkeypatch):
    def run(extent, torch=None, only="", **settings):
        monkeypatch.setattr(pool, "settings", replace(pool.settings, **settings))
        scores, jobs = prepare(pool, extent, torch)
        for job in jobs:
            if only in job.label:
                scores.add(job)
        assert not scores.lost
        return scores

    return run


def test_the_faults_of_one_op_are_caught_and_no_honest_kernel(measure):
    scores = measure(Extent(per_kind=2), ops=("tanh",), precisions=("bfloat16",))
    changing = [row for row in scores.faulty if row.changed]
    assert len({row.kind for row in changing}) >= 16
    assert [row.spec for row in changing if OURS not in row.caught["full"]] == []
    caught = {row.spec: row.caught["quick"] for row in scores.faulty}
    assert OURS in caught["tanh_grad@bfloat16:truncate"]
    assert "1e-2" not in caught["tanh_grad@bfloat16:truncate"]
    assert "1e-2" in caught["tanh@bfloat16:scale"]
    assert sum(OURS in row.caught["smoke"] for row in changing) >= 0.9 * len(changing)
    left_out = {row.spec: row.caught for row in scores.faulty if not row.changed}
    assert left_out["tanh@bfloat16:clamp"] == {"smoke": [], "quick": [], "full": []}  # tanh(64) is one already
    assert {row.implementation for row in scores.honest} == {"plain", "ulp"}
    assert all(row.samples > 15 and row.verdict == "pass" for row in scores.honest)


def test_a_judge_that_fails_the_honest_device_catches_nothing(measure, monkeypatch):
    monkeypatch.setattr(compare, "MARGIN", 0)
    monkeypatch.setattr("parity.calls.judge.inherits", lambda *arguments: False)
    scores = measure(Extent(kinds=("scale",)), ops=("atan_grad",), precisions=("float32",))
    (row,) = scores.faulty
    assert row.changed
    assert OURS not in row.caught["full"]
    assert all(outcome.false_alarm for outcome in scores.honest)


@pytest.mark.slow
def test_a_loss_curve_misses_what_lockstep_catches(measure):
    scores = measure(Extent(per_kind=0, runs=600), only="optimizer-Adam-", precisions=("float32",))
    assert [(row.verdict, row.alarms) for row in scores.honest] == [("pass", {})] * 6
    caught = [row.caught[TRAINING] for row in scores.faulty if row.changed]
    assert caught
    assert all(OURS in rules for rules in caught)
    assert any(LOSS_CURVE not in rules for rules in caught)


@pytest.mark.skipif("PARITY_TORCH" not in os.environ, reason="PARITY_TORCH names no interpreter with PyTorch")
def test_pytorch_is_honest_but_where_it_is_listed(measure):
    with pytorch(os.environ["PARITY_TORCH"], 300) as torch:
        scores = measure(Extent(per_kind=0), torch, ops=("atan2_grad",), precisions=("float16",))
    assert sum(row.samples for row in scores.honest if row.implementation == PYTORCH) > 15
    assert any(row.messages for row in scores.honest)
    assert not any(row.false_alarm for row in scores.honest)


def test_the_command_adds_up_shards(tmp_path, capsys):
    setting = {"paddle": "3.3.1", "pytorch": None, "seed": 0}
    rows = [Faulty("tail", f"k{i}:tail", "op", False, i > 0, {"quick": [], "full": [OURS] * (i > 1)}) for i in range(5)]
    alarm = Honest("fma", "sum-float32", "quick", False, "fail", 7, {OURS: 1}, ["[bold] is off"])
    files = [tmp_path / "1.json", tmp_path / "2.json"]
    for file, part in zip(files, [Scores(setting, rows[:2]), Scores(setting, rows[2:], [alarm])], strict=True):
        file.write_text(json.dumps(part.document()))
    assert main(["selftest", "--show", *map(str, files)]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "| full, all | 1 | 4 | 75.0% | 0.0% |" in printed
    assert "missed: k1:tail in op false alarm: fma in sum-float32, 1×: [bold] is off" in printed
    assert "PyTorch's kernels were not tried" in printed


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--kind", "trunkate"], "truncate"),
        (["--per-kind", "-1"], "whole number"),
        (["--json", "no/such/file.json"], "folder"),
        (["--show", __file__], "is not what"),
        (["--torch", sys.executable + "-absent"], "cannot"),
    ],
)
def test_bad_usage_names_its_cause(arguments, error, capsys):
    assert main(["selftest", *arguments]) == 4
    assert error in capsys.readouterr().err
