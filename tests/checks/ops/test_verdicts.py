from dataclasses import replace

import numpy as np
import pytest

from parity.backends.sim.backend import sim
from parity.cases.declare import Op, binary, call, follows, roughly, tensor
from parity.cases.ops import catalogue
from parity.settings import Settings


def samples_of(result):
    return {mismatch.sample for mismatch in result.mismatches}


@pytest.mark.parametrize("variant", ["", "grad"])
@pytest.mark.parametrize(
    ("dtype", "mode"), [("float32", "eager"), ("bfloat16", "eager"), ("float16", "to_static"), ("float16", "static")]
)
def test_an_honest_device_passes_with_proof_of_placement(check, dtype, mode, variant):
    result = check("tanh", "", dtype, mode, variant)
    assert result.verdict == "pass", result.describe()
    assert result.kernel == ("tanh_grad" if variant else "tanh")
    assert result.placement.device[result.kernel] == [dtype]
    assert 0 < result.ratio <= 1


@pytest.mark.parametrize(
    ("op", "fault", "dtype", "variant", "sample", "said"),
    [
        ("matmul", "matmul:tf32", "float32", "", "typical", "budget"),
        ("sum", "sum:half_accumulator", "bfloat16", "", "long:2", "budget"),
        ("add", "add_grad:half_accumulator", "bfloat16", "grad", "row/long:0", "the gradient of y"),
        ("tanh", "tanh_grad:scale,factor=1.0001", "float32", "grad", "typical", "the gradient of x"),
        ("exp", "exp:swallow_nan", "float16", "", "nan", "want nan"),
        ("exp", "exp:overwritten_input", "float32", "", "typical", "the call changed it"),
        ("exp", "exp:scale,after=40,every=20", "float32", "", "repeated", "varies between calls"),
        ("exp", "exp:raise,above=60000", "float32", "", "large:0", "raised"),
    ],
)
def test_a_fault_fails_with_its_kernel_and_sample(check, op, fault, dtype, variant, sample, said):
    result = check(op, fault, dtype, variant=variant)
    assert (result.verdict, result.kernel) == ("fail", fault.partition(":")[0])
    assert any(mismatch.sample == sample and said in str(mismatch) for mismatch in result.mismatches), result.describe()


@pytest.mark.parametrize("mode", ["to_static", "static"])
def test_a_wrong_gradient_fails_in_graphs(check, mode):
    assert check("tanh", "tanh_grad:scale", mode=mode, variant="grad").verdict == "fail"


def test_a_crash_names_its_sample_and_the_rest_are_judged(check):
    result = check("exp", "exp:crash,above=60000")
    assert (result.verdict, samples_of(result)) == ("crash", {"large:0"})
    assert result.details["samples"] > 20


@pytest.mark.parametrize("variant", ["", "grad"])
@pytest.mark.parametrize("helper", ["cast", "full", "sum", "multiply"])
def test_a_helper_kernel_is_not_involved(check, helper, variant):
    assert check("tanh", f"{helper}:scale", "float16", variant=variant).verdict == "pass"


def test_a_gradient_kernel_is_not_blamed_for_a_wrong_saved_result(check):
    result = check("tanh", "tanh:scale,factor=1.01", variant="grad")
    assert (result.verdict, result.kernel) == ("fail", "tanh")


def test_a_kernel_that_falls_back_does_not_pass(check):
    result = check("tanh", backend=sim(without="tanh"))
    assert (result.verdict, result.kernel) == ("fallback", "tanh")


def test_what_paddle_lacks_is_unsupported(check):
    assert check("tanh", dtype="float16").verdict == "unsupported"
    assert "has no paddle.tanhh" in check(Op("tanhh", np.tanh)).message


def test_the_cpus_mistake_is_inherited_but_hides_no_other(check):
    assert check("relu").verdict == "known"
    assert check("relu", "").verdict == "inherited"
    assert check("relu", "", "float16").verdict == "inherited"
    assert check("relu", "relu:scale,above=60000").verdict == "fail"


def test_an_unlisted_mistake_of_the_cpu_fails(check):
    result = check(replace(catalogue()["relu"], name="unlisted"))
    assert (result.verdict, {name.partition("/")[0] for name in samples_of(result)}) == ("fail", {"nan"})


def test_a_budget_that_would_pass_zeros_is_inconclusive(check):
    assert check(Op("tanh", lambda x: roughly(np.tanh(x), 1.0))).verdict == "inconclusive"


@pytest.mark.parametrize("variant", ["", "grad"])
def test_an_op_with_no_definition_is_held_to_float64(check, variant):
    undefined = Op("tanh", None)
    assert check(undefined, "", variant=variant).verdict == "pass"
    assert check(undefined, f"tanh{'_grad' if variant else ''}:scale,factor=1.001", variant=variant).verdict == "fail"


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (1, "fail")])
def test_a_free_output_is_judged_by_its_property(check, shift, verdict):
    def holds(found, x):
        return {"points at the maximum": (x[(found + shift) % len(x)], x.max())}

    argmax = Op("argmax", np.argmax, lambda n=7: tensor(n + 2), free=True, holds=holds, without={"nan": "no order"})
    assert check(argmax).verdict == verdict


@pytest.mark.parametrize(("top", "verdict"), [(1, "pass"), (1.2, "fail")])
def test_a_random_op_is_judged_by_its_distribution(check, top, verdict):
    def holds(out, shape):
        return {"uniform": follows(out, lambda x: np.clip(x / top, 0, 1))}

    assert check(Op("rand", np.zeros, lambda: call([5000]), random=True, holds=holds)).verdict == verdict


def test_a_random_op_must_vary(check):
    result = check(Op("ones", np.ones, lambda: call([50]), random=True, holds=lambda out, shape: {}))
    assert "the next call gave the same values" in result.message


def test_declared_arithmetic_widens_only_its_kernel_and_is_reported(check, pool, monkeypatch):
    monkeypatch.setattr(pool, "settings", Settings(arithmetic=("matmul:tf32",)))
    allowed = check("mm", "matmul:tf32")
    assert (allowed.verdict, allowed.details["arithmetic"]) == ("pass", "tf32"), allowed.describe()
    assert check("bmm", "bmm:tf32").verdict == "fail"


def test_the_search_shrinks_a_find_and_replays_it(check, pool, monkeypatch, tmp_path):
    """The fixed samples of this op are all below the fault's size; only the search goes past it."""
    fixed = dict.fromkeys(["tile:*", "large:*", "long:*", "exponents"], "left to the search")
    op = Op("exp", np.exp, lambda n=4: tensor(n), without=fixed)
    monkeypatch.setattr("parity.checks.ops.search.cache_dir", lambda: tmp_path)
    monkeypatch.setattr(pool, "settings", Settings(level="full"))
    assert samples_of(check(op, "exp:scale,above=40")) == {"typical/search:41"}
    monkeypatch.setattr("parity.checks.ops.search.EXAMPLES", 1)
    assert samples_of(check(op, "exp:scale,above=40")) == {"typical/search:41"}
    assert check(op, "").verdict == "pass"


def test_a_check_whose_typical_call_cannot_run_has_tested_nothing(check):
    result = check(Op("dot", lambda x, y: np.sum(x * y, -1), binary(broadcast=False), ranks=(1, 3)), faults="")
    assert (result.verdict, result.details["samples"] > 1) == ("unsupported", True)  # `dot` does take rank one
    assert "it has tested nothing, since its typical call cannot run: " in result.message


def test_a_message_uses_the_ops_argument_names(check):
    result = check("conv2d", "conv2d_grad:scale", variant="grad")
    frozen = next(mismatch for mismatch in result.mismatches if mismatch.sample == "frozen:0")
    assert frozen.tensor == "gradient 1"
    assert str(frozen).startswith("frozen:0, the gradient of weight, with x frozen: error")
