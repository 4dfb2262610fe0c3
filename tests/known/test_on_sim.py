"""Entries that need the device itself: to audit a call, to withhold one, or to see that it gives garbage."""

import contextlib
from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.generators import samples
from parity.cases.ops import catalogue
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.diagnose.doctor import Doctor
from parity.known.entries import load
from parity.known.update import update


def check_of(name, patterns, faults="", dtype="float32", variant=""):
    op = catalogue()[name]
    drawn = tuple(
        one for pattern in patterns for one in samples(op, dtype, "quick", 0, bool(variant), "eager", pattern)
    )
    return OpCheck(name=name, op=op, target=Target(sim(faults=faults), "eager", dtype), variant=variant, given=drawn)


@pytest.mark.parametrize(("faults", "verdict"), [("", "known"), ("log@float16:scale,factor=1.1", "fail")])
def test_a_bug_of_paddles_python_is_known_only_if_each_kernel_is_right(pool, faults, verdict):
    check = check_of("soft_margin_loss", ["wide"], faults, "float16")
    with contextlib.closing(pool.worker(check.target)):
        assert execute(check, pool).verdict == verdict


def test_the_kernels_after_an_honest_overflow_need_only_pass_it_on(pool):
    result = execute(check_of("cosine_similarity", ["large:0"], dtype="float16", variant="grad"), pool)
    assert [mismatch.kernels_right for mismatch in result.mismatches] == [True]


def test_a_sample_that_corrupts_memory_is_kept_from_the_device(pool):
    result = execute(check_of("narrow", ["typical", "sliced"], variant="grad"), pool)
    assert (result.verdict, result.details["samples"]) == ("pass", 1)
    assert "not run: sliced (the gradient of a view" in result.notes[0]


def test_a_known_failure_does_not_improve_the_table_of_accuracy(pool, monkeypatch, tmp_path):
    (tmp_path / "known.toml").write_text('[[known]]\nname="tanh"\nreason="r"')
    monkeypatch.setattr(pool, "known", load(tmp_path / "known.toml"))
    monkeypatch.setattr(pool, "settings", replace(pool.settings, ops=("tanh",)))
    check = check_of("tanh", ["typical"], "tanh:scale,factor=1.001")
    with contextlib.closing(pool.worker(check.target)):
        result = execute(check, pool, pool.known)
    assert result.verdict == "known" and result.details["ulps"]["device"]["worst"] > 1000


def test_sim_clears_a_sum_of_no_terms(pool):
    assert execute(check_of("bmm", ["typical", "empty:*"]), pool).verdict == "pass"


@pytest.mark.parametrize(
    ("kind", "is_garbage"),
    [("uninitialised", True), ("not_cleared", True), ("scale", False), ("intermittent,every=2", False)],
)
def test_an_update_notices_garbage_and_nothing_else(pool, tmp_path, kind, is_garbage):
    file, check = tmp_path / "known.toml", check_of("relu", ["typical", "zeros"], f"relu_grad:{kind}", variant="grad")
    with contextlib.closing(pool.worker(check.target)):
        update(file, [Doctor(pool).diagnose(check, execute(check, pool))], accept=True, prune=False, reason=None)
        assert {entry.repeatable for entry in load(file)} == {not is_garbage}
        if is_garbage:  # in one process, sim leaves other numbers at each call
            assert [execute(check, pool, load(file)).verdict for _ in range(4)] == ["known"] * 4
            another = check_of("relu", ["small"], f"relu_grad:{kind}", variant="grad")
            assert execute(another, pool, load(file)).verdict == "fail"


def test_a_graph_is_not_blamed_for_the_negative_zero_of_an_earlier_one(pool):
    target = Target(sim(), "static", "float32")
    pool.facts(target.backend)  # this builds a graph, so the checks get another process
    pool.worker(target).close()
    checks = [replace(check_of(name, ["typical"]), target=target) for name in ("cosine_embedding_loss", "diag")]
    assert [execute(check, pool).verdict for check in checks] == ["pass", "pass"]
