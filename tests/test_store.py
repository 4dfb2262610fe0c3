from dataclasses import fields, is_dataclass, replace
from functools import partial

import numpy as np
import pytest

from parity import store
from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.generators import samples
from parity.cases.ops import catalogue
from parity.cases.training import is_shipped, shipped
from parity.checks.base import execute
from parity.checks.ops import trial
from parity.checks.ops.check import OpCheck
from parity.checks.ops.stored import stored_samples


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


def test_a_second_run_at_smoke_computes_no_truth(run, pool, monkeypatch):
    monkeypatch.setattr(pool, "settings", replace(pool.settings, level="smoke"))
    (first, cold), (second, warm) = (run(catalogue()["conv2d"]) for _ in range(2))
    assert "typical" in cold and not warm
    assert (first.verdict, first.ratio) == ("pass", second.ratio)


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
