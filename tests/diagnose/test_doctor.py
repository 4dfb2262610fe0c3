import math
import re
from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.checks.selection import Selection
from parity.checks.training.job import prepare
from parity.checks.training.plan import plan_training
from parity.diagnose.blames import BEYOND_THE_KERNELS
from parity.diagnose.doctor import Doctor
from parity.diagnose.locate import Locator
from parity.judge.training.rounding import Tolerance
from parity.runner.process import RemoteError, WorkerCrash


def diagnosed(pool, check, faults):
    check = replace(check, target=replace(check.target, backend=sim(faults=faults)))
    try:
        return Doctor(pool).diagnose(check, execute(check, pool))
    finally:
        pool.worker(check.target).close()


def op_check(name, dtype="float32", mode="eager"):
    op = catalogue()[name.removesuffix("_grad")]
    return OpCheck(name=op.name, op=op, variant="grad" * name.endswith("_grad"), target=Target(sim(), mode, dtype))


def training_check(pool, name, mode="eager", precision="float32"):
    settings = replace(pool.settings, modes=(mode,), precisions=(precision,))
    check = next(check for check in plan_training(Selection(settings, [sim()])) if check.name == name)
    return replace(check, workload=replace(check.workload, steps=3, resume_at=None))


def status_of(script, faults, pool, tmp_path):
    """A forked worker runs it, which spares the import of Paddle. `sys.exit` there ends the worker."""
    (tmp_path / "repro.py").write_text(script.replace("sys.exit(", "os._exit(") + "os._exit(0)")
    with pool.case(), pool.fresh(sim(faults=faults)) as worker, pytest.raises((WorkerCrash, RemoteError)) as ending:
        worker.call("runpy:run_path", path_name=str(tmp_path / "repro.py"))
    return str(ending.value).partition("\n")[0].removeprefix("the worker exited with status ")


@pytest.mark.parametrize(
    ("name", "dtype", "fault", "cause"),
    [
        ("matmul", "float32", "tf32", "TF32 inside"),
        ("exp", "float32", "half_inside", "half precision inside"),
        ("sum", "float16", "half_accumulator", "half accumulator"),
        ("tanh", "bfloat16", "truncate", "truncation"),
        ("multiply", "float16", "flush_subnormals", "flushed subnormals"),
        ("softmax_grad", "float32", "scale,factor=1.001", "a constant factor"),
        ("abs", "float32", "tail", "only the tail"),
        ("conv2d", "float32", "channel", "only one row or channel"),
        ("sin", "float32", "ignored_stride", "layout or strides"),
        ("sqrt", "float32", "swallow_nan", "NaN or infinity handling"),
        ("cos", "float32", "intermittent", "varies between calls"),
        ("layer_norm", "float32", "epsilon", "unknown"),
        ("softmax", "float16", "unstable_softmax", "overflow for want of subtracting the maximum"),
        ("adam", "float32", "bias_correction", "unknown"),
        ("erf", "float32", "overwritten_input", "changes its input"),
        ("layer_norm", "float32", "unstable_variance", "one-pass variance"),
        ("multiply", "int32", "integer_via_float", "integers through floating point"),
        ("tan", "float32", "past_size", "wrong only past a size"),
        ("ceil", "float32", "unsigned_zero", "the sign of zero"),
    ],
)
def test_the_cause_is_named_and_the_reproducer_tells_the_devices_apart(pool, tmp_path, name, dtype, fault, cause):
    result = diagnosed(pool, op_check(name, dtype), f"{name}:{fault}")
    assert (result.kernel, result.cause) == (name, cause), result.notes
    script = result.diagnosis["script"]
    assert not re.search(r"(import|from) parity", script)
    assert len(script) < (6000 if name == "adam" else 3000)  # an optimizer's has its arguments' order too
    assert [status_of(script, faults, pool, tmp_path) for faults in (f"{name}:{fault}", "")] == ["1", "0"]


def test_a_kernel_that_works_in_place_is_not_accused_of_changing_its_input(pool):
    """Such a script would exit 1 on a right kernel too."""
    result = diagnosed(pool, op_check("check_finite_and_unscale"), "check_finite_and_unscale:scale")
    assert result.kernel == "check_finite_and_unscale"
    assert not result.diagnosis.get("script")


def test_a_failure_is_shrunk_to_the_edge_of_the_fault(pool):
    result = diagnosed(pool, op_check("abs"), "abs:scale,above=700")
    assert 700 < math.prod(map(int, re.findall(r"\d+", result.diagnosis["smallest"].partition("[")[2]))) <= 800
    assert "np.full(" in result.diagnosis["script"]


def test_an_op_is_not_blamed_for_the_kernel_that_feeds_it(pool):
    assert diagnosed(pool, op_check("tanh_grad"), "tanh:scale,factor=0.9").kernel == "tanh"


@pytest.mark.parametrize(
    ("faults", "kernels", "layer"),
    [
        ("conv2d:scale,factor=1.01", ["conv2d"], "features.0 (Conv2D)"),
        ("adam:bias_correction", ["adam"], None),
        ("conv2d:channel;matmul:tf32", ["conv2d", "matmul"], "features.0 (Conv2D)"),
        ("pool2d_grad:row;relu:channel", ["relu", "pool2d_grad"], "features.1 (ReLU)"),
    ],
)
def test_a_training_failure_names_step_layer_and_every_faulty_kernel(pool, faults, kernels, layer):
    found = diagnosed(pool, training_check(pool, "lenet"), faults).diagnosis
    assert (found["kernels"], found["layer"], found["step"]) == (kernels, layer, 0)


def test_a_fault_that_only_the_models_own_shapes_meet_is_found(pool, tmp_path):
    faults = "conv2d:scale,factor=1.01,above=2500"
    doctor, backend = Doctor(pool), sim(faults=faults)
    doctor._locator._alone[backend, "conv2d", "float32", "eager"] = []  # as if the catalogue had no such shape
    check = replace(training_check(pool, "conv_softmax"), target=Target(backend, "eager", "float32"))
    result = doctor.diagnose(check, execute(check, pool))
    assert (result.kernel, result.cause) == ("conv2d", "a constant factor")
    assert [status_of(result.diagnosis["script"], planted, pool, tmp_path) for planted in (faults, "")] == ["1", "0"]


def test_where_each_op_is_right_alone_it_says_so(pool):
    check = replace(training_check(pool, "conv_softmax"), tolerance=Tolerance(1e-3, 1e-5))  # it judges no op alone
    faulty = replace(check, target=replace(check.target, backend=sim(faults="adam:no_update")))
    result = Doctor(pool).diagnose(check, execute(faulty, pool))  # the kernels are replayed on the honest device
    assert (result.kernel, result.cause) == (None, BEYOND_THE_KERNELS)


def test_replaying_a_model_on_an_honest_device_blames_nothing(pool):
    check = training_check(pool, "transformer", precision="O2-bfloat16")
    job = prepare(check.workload, check.target, pool)
    biased = {f"param/{name}": value + 0.3 for name, value in job.weights.items() if name.endswith("bias")}
    with pool.case():
        assert Locator(pool).in_model(sim(), {"any": ["float32", "bfloat16"]}, job, (0, biased)) == []
