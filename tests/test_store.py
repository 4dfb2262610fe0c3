import time
from dataclasses import fields, is_dataclass, replace
from functools import partial

import numpy as np
import pytest

from parity import store
from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.generators import samples
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.cases.training import is_shipped, shipped
from parity.checks.base import execute
from parity.checks.ops import trial
from parity.checks.ops.check import OpCheck
from parity.checks.ops.stored import stored_samples, stored_truths
from parity.judge.compare import Expected


@pytest.fixture
def truths(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "cache_dir", lambda: tmp_path)
    return tmp_path / "truths"


@pytest.fixture
def run(pool, truths, monkeypatch):
    """A check's result, and the samples whose truths it asked to have computed."""
    computed, expect = [], trial.Trial.expect
    monkeypatch.setattr(trial.Trial, "expect", lambda self, x: computed.append(x.name) or expect(self, x))

    def run(op=None, faults="", dtype="float16", variant=""):
        computed.clear()
        target = Target(sim(faults=faults), "eager", dtype)
        result = execute(OpCheck(name="tanh", op=op or catalogue()["tanh"], target=target, variant=variant), pool)
        return result, set(computed)

    return run


def test_a_second_run_computes_only_the_large_truths_and_judges_alike(run):
    (first, cold), (second, warm) = run(), run()
    assert "typical" in cold and "large:0" in warm and all(name.startswith(("large", "long")) for name in warm)
    assert (first.verdict, first.ratio) == ("pass", second.ratio)


@pytest.mark.parametrize("are_few", [False, True])
def test_where_samples_are_few_larger_ones_are_kept_with_their_truths(truths, are_few, monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: 0)  # A truth that is slow to compute is kept in any case.
    sample, computed = Sample("tile", "float32", (Array(np.zeros(8000, np.float32)),)), []

    def draw(names):
        computed.extend(["sample"] * (names is None or "tile" in names))
        return iter([sample])

    def compute(sample):
        computed.append("truth")
        return [Expected("output", "float32", sample.args[0].data)]

    for _ in range(2):
        computed.clear()
        with stored_truths(compute, "truths", 0, are_few) as expect:
            expect(*stored_samples(draw, "samples", 0, are_few))
    assert computed == ([] if are_few else ["sample", "truth"])


def test_the_device_is_judged_afresh_each_time(run):
    assert [run(faults=faults)[0].verdict for faults in ("", "tanh:bias", "")] == ["pass", "fail", "pass"]


def test_another_dtype_variant_or_declaration_has_truths_of_its_own(run):
    run()
    assert "typical" in run(dtype="bfloat16")[1] & run(variant="grad")[1]
    assert run(replace(catalogue()["tanh"], truth=np.sin))[0].verdict != "pass"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-8] + b"spoiled!"])
def test_a_damaged_file_is_computed_again(run, truths, damage):
    run()
    for file in truths.glob("*/*"):
        file.write_bytes(damage(file.read_bytes()))
    result, computed = run()
    assert result.verdict == "pass" and "typical" in computed
    assert "typical" not in run()[1]


@pytest.mark.parametrize("first", range(4))
def test_stored_samples_are_the_drawn_ones_to_the_bit(truths, first):
    def described(tree):
        if isinstance(tree, np.ndarray | np.generic):
            return type(tree), tree.dtype, tree.shape, tree.tobytes()
        if is_dataclass(tree):
            return type(tree), [described(getattr(tree, field.name)) for field in fields(tree)]
        if isinstance(tree, dict):
            return described(list(tree.items()))
        return (type(tree), *map(described, tree)) if isinstance(tree, list | tuple) else (type(tree), repr(tree))

    for op in list(catalogue().values())[first::4]:
        for dtype, grad in {
            (op.usual_dtype, op.grad and op.usual_dtype == "float32"),
            ("bfloat16" if "bfloat16" in op.dtypes else op.dtypes[-1], False),
        }:
            draw = partial(samples, op, dtype, "smoke", 0, grad, op.modes[0], None, False, None)
            drawn, read = (stored_samples(draw, f"{op.name} {dtype} {grad}", 0) for _ in range(2))
            assert described(read) == described(drawn), op.name


def test_a_cache_that_cannot_be_written_changes_no_verdict(run, truths):
    truths.write_text("a file where the folder should be")
    assert run()[0].verdict == "pass"


def test_seeds_and_sources_are_kept_apart_and_old_ones_dropped(truths, monkeypatch):
    for seed in range(5):
        store.write("key", seed, {"seed": seed})
    assert store.read("key", 4) == {"seed": 4} and len(list(truths.iterdir())) == 3
    monkeypatch.setattr(store, "_fingerprint", lambda: "edited")
    store._edition.cache_clear()
    assert store.read("key", 4) is None


def test_a_users_model_does_not_count_as_shipped():
    assert is_shipped(shipped("conv_softmax:ConvSoftmax"))
    assert not is_shipped(shipped("users:part", source="model.py:build"))
    assert not is_shipped({"module": "my_models", "name": "Net"}) and not is_shipped({"pickle": b""})
