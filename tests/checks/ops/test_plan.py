from dataclasses import replace

import pytest

from parity.backends.cpu import cpu
from parity.checks.ops.check import REPEATS
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.errors import UsageError
from parity.settings import Settings

DEVICE = replace(cpu(Settings()), name="mydev", precisions=("float32", "float16", "int32", "int64"))


def planned(backend=DEVICE, **settings):
    return list(plan_ops(Selection(Settings(**settings), [backend])))


@pytest.mark.parametrize("name", ["softmax", "nn.functional.softmax", "paddle.nn.functional.softmax", "SoftMax"])
def test_an_api_is_selected_by_any_of_its_names(name):
    assert {("softmax", ""), ("softmax", "grad")} <= {(check.name, check.variant) for check in planned(ops=(name,))}


def test_a_kernel_name_selects_the_apis_that_launch_it():
    assert {"max_pool2d", "avg_pool2d"} <= {check.name for check in planned(ops=("pool2d",))}
    assert {check.variant for check in planned(ops=("conv2d_grad",))} == {"grad"}


def test_an_unknown_name_gets_near_ones():
    with pytest.raises(UsageError, match=r"unknown op 'sofmax'\. Did you mean 'softmax'"):
        planned(ops=("sofmax",))


def test_a_quick_run_leaves_graphs_and_rare_dtypes_until_they_are_named():
    def targets(**settings):
        return {(check.target.mode, check.target.precision) for check in planned(**settings) if check.name == "maximum"}

    assert targets() == {("eager", "float32"), ("eager", "float16"), ("eager", "int64")}
    assert {("static", "float32"), ("eager", "int32")} <= targets(ops=("maximum",))
    assert len(targets(level="full")) == 12


def test_a_device_that_shows_no_gradients_gets_no_gradient_checks():
    assert {check.variant for check in planned(replace(DEVICE, gradients=False))} == {""}


def test_the_cpus_half_precision_kernels_are_audited_only_when_asked_for():
    def dtypes(**settings):
        return {check.target.precision for check in planned(cpu(Settings()), ops=("tanh",), **settings)}

    assert dtypes() == {"float32", "float64"}
    assert dtypes(precisions=("bfloat16",)) == {"bfloat16"}


def test_ids_are_unique():
    ids = [check.id for check in planned(level="full")]
    assert len(ids) == len(set(ids))


def test_sim_gets_every_half_precision_check_only_when_it_runs_alone():
    def in_half(*backends):
        checks = plan_ops(Selection(Settings(), backends))
        return {check.name for check in checks if check.target.id == "sim-eager-float16"}

    sim = replace(DEVICE, name="sim")
    assert "softmax" in in_half(DEVICE, sim)
    assert "tanh" in in_half(sim) - in_half(DEVICE, sim)


def test_smoke_checks_each_registered_kernel_once_in_each_of_its_dtypes():
    kernels = {"tanh": ["float32", "float16"], "tanh_grad": ["float32"], "pool2d": ["float32"]}
    checks = plan_ops(Selection(Settings(level="smoke"), [DEVICE], {DEVICE: kernels}))
    planned = sorted((check.kernels[0], check.target.precision) for check in checks)
    assert planned == sorted((kernel, dtype) for kernel, dtypes in kernels.items() for dtype in dtypes)


@pytest.mark.parametrize("level", ["smoke", "quick"])
def test_a_kernel_is_checked_in_a_mode_and_dtype_that_launch_it(level):
    floats = dict.fromkeys(["transpose", "quantize_linear", "log_double_grad", "tanh_double_grad"], ("float32",))
    kernels = {**floats, "add": ["int32"], "fused_act_dequant": ["float8_e4m3fn"]}
    device = replace(DEVICE, precisions=(*DEVICE.precisions, "bfloat16"))
    checks = plan_ops(Selection(Settings(level=level), [device], {device: kernels}))
    assert {(check.kernels[0], check.target.mode, check.target.precision) for check in checks} >= {
        ("transpose", "static", "float32"),
        ("quantize_linear", "static", "float32"),
        ("log_double_grad", "static", "float32"),
        ("tanh_double_grad", "eager", "float32"),
        ("add", "eager", "int32"),
        ("fused_act_dequant", "eager", "bfloat16"),
    }


def test_smoke_sees_both_the_values_and_the_indices_of_a_sort():
    checks = plan_ops(Selection(Settings(level="smoke"), [DEVICE], {DEVICE: {"argsort": ["float32"]}}))
    assert {check.name for check in checks} == {"sort", "argsort"}


def test_calls_are_repeated_for_each_kernel_and_not_for_each_alias_and_dtype():
    def repeats(name, dtype, **settings):
        (check,) = (
            check
            for check in planned()
            if (check.name, check.target.id, check.variant) == (name, f"mydev-eager-{dtype}", "")
        )
        return check.repeats_at(Settings(**settings))

    assert [repeats("matmul", "float32"), repeats("matmul", "float16"), repeats("mm", "float32")] == [40, 20, 2]
    assert repeats("mm", "float32", ops=("mm",)) == 40


@pytest.mark.parametrize("level", ["smoke", "quick"])
def test_the_many_repeats_go_to_the_backend_under_test(level):
    def repeats(*backends):
        checks = plan_ops(Selection(settings := Settings(level=level), backends))
        matmuls = (check for check in checks if (check.name, check.target.precision) == ("matmul", "float32"))
        return {check.target.backend.name: check.repeats_at(settings) for check in matmuls}

    reference, sim, many = cpu(Settings()), replace(DEVICE, name="sim"), REPEATS[level]
    assert repeats(reference) == {"cpu": many}
    assert repeats(reference, sim) == {"cpu": 2, "sim": many}
    assert repeats(reference, sim, DEVICE) == {"cpu": 2, "sim": 2, "mydev": many}


def test_quick_has_each_check_of_smoke_where_backends_run_side_by_side():
    backends = [cpu(Settings()), DEVICE]
    smoke, quick = (
        {check.id for check in plan_ops(Selection(Settings(level=level), backends))} for level in ("smoke", "quick")
    )
    assert smoke <= quick and any(id.startswith("sparse.") and "mydev" in id for id in smoke)


def test_the_op_that_is_named_comes_before_those_that_launch_its_kernel():
    names = list(dict.fromkeys(check.name for check in planned(ops=("softmax",))))
    assert names[0] == "softmax" and "scaled_dot_product_attention" in names
