"""Faults that only one sort of input exposes: each is caught and named, and its reproducer tells the devices apart."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.calls.truth import expect
from parity.cases.generators import samples
from parity.cases.op import Op, tensor
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.checks.base import execute
from parity.checks.ops import huge_tensors
from parity.checks.ops.check import OpCheck
from parity.diagnose.doctor import Doctor
from parity.judge.arithmetic import Arithmetic
from parity.runner.pool import WorkerPool
from parity.settings import Settings


def diagnosed(name, faults, variant="", mode="eager", **settings):
    with WorkerPool(Settings(**settings)) as pool:
        target = Target(sim(faults=faults), mode, "float32")
        check = OpCheck(name=name, op=catalogue()[name], target=target, variant=variant)
        honest = execute(replace(check, target=replace(target, backend=sim(faults=""))), pool)
        return honest, Doctor(pool).diagnose(check, execute(check, pool))


def status_of(script, faults):
    env = {**os.environ, "PARITY_SIM_FAULTS": faults}
    return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True).returncode


FULL = {"level": "full"}
ONLY_THESE_SHOW_IT = {
    "second order": ("tanh", "tanh_double_grad:scale,factor=1.01", {"variant": "double_grad"}),
    "invalid index": ("gather", "gather:unchecked", {**FULL, "sample": "invalid*"}),
    "elements": ("add", "add:past_size,size=65536", {"elements": 2**16, "sample": "elements"}),
    "subnormal upstream": ("relu", "relu_grad:flush_subnormals", {"variant": "grad", "sample": "upstream:subnormal"}),
    "several large sizes": ("matmul", "matmul:row,above=50000", {**FULL, "sample": "large:all/*"}),
    "second run of a graph": ("tanh", "tanh:scale,after=1", {"mode": "static", "sample": "dynamic:0"}),
    "parameter groups": ("adam.groups", "adam:attribute,name=beta1,value=0.875", {"sample": "typical"}),
}


@pytest.mark.parametrize("case", ONLY_THESE_SHOW_IT)
@pytest.mark.slow
def test_the_fault_is_caught_and_its_kernel_named(case):
    name, faults, how = ONLY_THESE_SHOW_IT[case]
    honest, faulty = diagnosed(name, faults, **how)
    assert honest.verdict == "pass", honest.describe()
    assert (faulty.verdict, faulty.kernel) == ("fail", faults.partition(":")[0]), faulty.describe()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["second order", "invalid index", "elements"])
def test_a_reproducer_with_lines_of_its_own_tells_the_devices_apart(case):
    name, faults, how = ONLY_THESE_SHOW_IT[case]
    script = diagnosed(name, faults, **how)[1].diagnosis["script"]
    assert (status_of(script, faults), status_of(script, "")) == (1, 0), script


def test_a_wrong_first_gradient_is_not_charged_to_the_second():
    _, faulty = diagnosed("rsqrt", "rsqrt_grad:scale,factor=1.01", variant="double_grad")
    assert (faulty.verdict, faulty.kernel) == ("fail", "rsqrt_grad")


def test_the_second_gradient_has_the_right_value():
    sample = Sample("", "float32", (Array(np.float32([0.5]), True),), upstream=Array(np.float32([2, 3])))
    of_input, of_upstream = expect(catalogue()["sin"], replace(sample, second_order=True), Arithmetic())
    np.testing.assert_allclose([of_input.value, of_upstream.value], [[-6 * np.sin(0.5)], [3 * np.cos(0.5)]])


def test_past_two_to_the_31_elements_the_judge_holds_a_few_hundred():
    add = catalogue()["add"]
    sample = huge_tensors.sample(add, "float32", 0, 2**31, lambda short: expect(add, short, Arithmetic()))
    assert sample.size < 300 and sample.size // 2 * sample.stretch.periods > 2**31 + 8
    ones = sample.with_arrays(lambda array: Array(np.ones_like(array.data)))
    assert expect(add, ones, Arithmetic())[0].value.flat[-1] == 2


def test_an_op_whose_slices_depend_on_each_other_is_not_stretched():
    cumsum = Op("cumsum", lambda x: np.cumsum(x, 0), lambda n=3: tensor(n, 4))
    assert huge_tensors.sample(cumsum, "float32", 0, 2**31, lambda short: expect(cumsum, short, Arithmetic())) is None


def test_every_exponent_occurs_and_a_constant_has_one_value():
    for dtype in ("float32", "int32"):
        (constant,) = samples(catalogue()["abs"], dtype, named="constant")
        assert len(np.unique(constant.arrays[0].data)) == 1
    (spread,) = samples(catalogue()["abs"], "float32", named="exponents")
    assert set(np.frexp(spread.arrays[0].data)[1].flat) >= set(range(-145, 127))


def test_shrinking_keeps_the_truth_finite():
    _, faulty = diagnosed("adamw", "adamw:bias_correction", sample="typical")
    (line,) = (line for line in faulty.diagnosis["script"].splitlines() if line.startswith("got, want"))
    assert np.isfinite(float(line.rpartition(", ")[2]))
