"""Each trait is measured, is allowed by the line that is printed, and is not allowed without it."""

import contextlib
from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue
from parity.checks.base import execute
from parity.checks.layers import plan_layers
from parity.checks.ops.check import OpCheck
from parity.checks.selection import Selection
from parity.cli import main
from parity.settings import Settings
from parity.traits.device import on_device
from parity.traits.measure import line_to_paste, measure


def everywhere(kernels, kind):
    return ";".join(f"{kernel}:{kind}" for kernel in kernels.split())


# What is planted; the declaration; and an op and dtype that fail without it.
TRAITS = [
    ("*@float16:flush_subnormals", "flush_to_zero@float16", "log", "float16"),
    ("*@bfloat16:truncate", "round_to_zero@bfloat16", "tanh", "bfloat16"),
    (everywhere("matmul conv2d_transpose", "tf32"), "tf32", "conv2d_transpose", "float32"),
    (everywhere("matmul matmul_grad", "tf32"), "matmul:tf32", "inner", "float32"),
    (everywhere("matmul@float16 sum@float16", "half_accumulator"), "half_partials@float16", "sum", "float16"),
    ("*@int64:narrow", "narrow_int64", "multiply", "int64"),
    ("*@float64:narrow", "narrow_float64", "softmax", "float64"),
    (
        everywhere("exp@float32 log@float32", "bias,error=2e-6"),
        "exp:ulps=43@float32 log:ulps=43@float32",
        "log",
        "float32",
    ),
    ("batch_norm:unbiased_variance", "unbiased_variance", "batch_norm.statistics", "float32"),
]


def device_with(faults):
    device = sim(faults=faults, dtypes="float32,float64,float16,bfloat16")
    return replace(device, precisions=(*device.precisions, "float64"))


def declarations(pool, device):
    return line_to_paste(measure(on_device(pool, device), device.precisions).traits).partition("=")[2].strip()


@pytest.mark.parametrize(("faults", "line", "name", "dtype"), TRAITS, ids=[row[1] for row in TRAITS])
def test_a_trait_is_measured_and_allowed_only_once_declared(pool, monkeypatch, faults, line, name, dtype):
    device = device_with(faults)
    check = OpCheck(name=name, op=catalogue()[name], target=Target(device, "eager", dtype))
    with contextlib.closing(pool.worker(device)):
        measurement = measure(on_device(pool, device), device.precisions)
        assert not measurement.broken
        measured = line_to_paste(measurement.traits).partition("=")[2]
        assert without_numbers(measured) == without_numbers(line)
        assert execute(check, pool).verdict == "fail"
        monkeypatch.setattr(pool, "settings", Settings(arithmetic=tuple(measured.split())))
        result = execute(check, pool)
        assert result.verdict in ("pass", "inherited"), result.describe()


def without_numbers(line):
    """How many ULPs a function is off depends on the processor."""
    return [word.partition("=")[0] for word in line.split()]


@pytest.mark.parametrize(
    "faults",
    ["multiply:flush_subnormals;matmul:tf32;exp:bias,error=2e-6;add:truncate", "add:crash;sum:raise;scale:scale"],
)
def test_what_one_kernel_alone_does_is_no_trait(pool, faults):
    with contextlib.closing(pool.worker(device := device_with(faults))):
        assert declarations(pool, device) == ""


@pytest.mark.parametrize(
    "faults",
    [
        "multiply:zero;divide:unwritten;relu:zero",
        everywhere("multiply@float32 divide@float32 scale@float32", "half_inside"),
        "batch_norm:scale,output=variance_out",
    ],
)
def test_a_broken_kernel_shows_no_trait(pool, faults):
    with contextlib.closing(pool.worker(device := sim(faults=faults))):
        measurement = measure(on_device(pool, device), ["float32"])
    assert measurement.broken and not measurement.cannot_compute
    assert line_to_paste(measurement.traits) == "parity_arithmetic ="


def test_zeros_are_no_trait_even_in_bfloat16(pool):
    with contextlib.closing(pool.worker(device := sim(faults="*:zero"))):
        measurement = measure(on_device(pool, device), ["bfloat16"])
    assert not measurement.sound and not any(trait.evidence for trait in measurement.traits)


def test_two_traits_of_one_kernel_are_both_measured(pool):
    with contextlib.closing(pool.worker(device := sim(faults="*:flush_subnormals;batch_norm:unbiased_variance"))):
        assert declarations(pool, device) == "flush_to_zero unbiased_variance"


@pytest.mark.parametrize(("name", "variant"), [("cdist", "grad"), ("scaled_dot_product_attention", "")])
def test_declared_tf32_covers_the_products_inside_an_op(pool, name, variant):
    device = replace(sim(faults="matmul:tf32;matmul_grad:tf32"), arithmetic=("tf32",))
    check = OpCheck(name=name, op=catalogue()[name], variant=variant, target=Target(device, "eager", "float32"))
    with contextlib.closing(pool.worker(device)):
        assert not execute(check, pool).verdict.failed


def test_a_model_keeps_the_unbiased_variance_once_it_is_declared(pool):
    def verdict(faults, arithmetic):
        device = replace(sim(faults=faults), arithmetic=arithmetic)
        with contextlib.closing(pool.worker(device)):
            return execute(
                next(layer for layer in plan_layers(Selection(Settings(), [device])) if layer.name == "BatchNorm2D"),
                pool,
            ).verdict

    cudnn, declared = "batch_norm:unbiased_variance", ("batch_norm:unbiased_variance",)
    assert [verdict(cudnn, ()), verdict(cudnn, declared), verdict("", declared)] == ["fail", "pass", "fail"]


def test_the_command_ends_with_the_line_which_is_empty_for_ieee(capsys):
    assert main(["arithmetic", "--device", "sim"]) == 0
    printed = capsys.readouterr().out.splitlines()
    assert (printed[0], printed[-1]) == ("The arithmetic of sim (simulated)", "parity_arithmetic =")
    assert "wrong on ordinary values, and so left out:" not in printed
