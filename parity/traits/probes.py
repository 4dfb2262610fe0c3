"""Crafted calls, each of which shows one property of one kernel.

The method for products and sums is that of FTTN (Li et al., 2024) and FPRev (Xie et al., 2025): inputs whose exact
result is known, and which each way of computing gets wrong in its own way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.calls.comparison import examine
from parity.calls.truth import expect
from parity.cases.op import Op
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.judge.arithmetic import Arithmetic
from parity.judge.compare import Expected
from parity.judge.formats import FORMATS, numpy_dtype
from parity.protocol.ops import Answer
from parity.vocabulary import kernel_of

Compute = Callable[[Op, Sample], Answer | None]  # None where the device has no kernel of its own for the call
Readings = dict[str, Any]  # by kernel

MOST_ULPS = 100  # a function that is further off is broken, whatever the others do
# Every trait at once. A kernel that is wrong even under these declarations is broken.
_LOOSEST = Arithmetic(
    normwise=True,
    half_steps=True,
    half_partials=True,
    ulps=MOST_ULPS,
    operand_bits=7,
    round_to_zero=True,
    narrow_float64=True,
)
_SIDE = 32  # matrix units are used only for aligned sizes
FUNCTIONS: dict[
    str, tuple[Callable[..., Any], float, float]
] = {  # each with an interval on which it is well conditioned
    "exp": (np.exp, -1, 1),
    "log": (np.log, 3, 50),
    "log1p": (np.log1p, 0.1, 9),
    "expm1": (np.expm1, -1, 1),
    "sqrt": (np.sqrt, 0.1, 9),
    "rsqrt": (lambda x: x**-0.5, 0.1, 9),
    "sin": (np.sin, 0.1, 1.5),
    "cos": (np.cos, -0.8, 0.8),
    "tanh": (np.tanh, 0.1, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), -1, 4),
    "erf": (np.vectorize(math.erf), 0.1, 2),
}


class Prober:
    """Calls in one dtype. Each method gives a reading for each kernel that answered.

    A broken kernel can give a trait's symptom, as one that returns zeros seems to flush. So a probe is made only if
    the same call is right on ordinary values.
    """

    def __init__(self, compute: Compute, dtype: str) -> None:
        self._compute, self.dtype = compute, dtype
        self.sound: set[str] = set()
        self.broken: dict[str, str] = {}  # what went wrong, by kernel
        self._tried: set[tuple[str, str]] = set()

    def flushes_inputs(self) -> Readings:
        """Whether a subnormal operand counts as zero, where the right result is a normal number."""
        normal = FORMATS[self.dtype].smallest_normal
        tiny = normal / 4
        readings = {name: _either(got, normal + tiny, normal) for name, got in self._sums(normal, tiny)}
        return _read(readings | {name: _either(got, 256 * normal, 0) for name, got in self._scaled(tiny, 1024)})

    def flushes_results(self) -> Readings:
        """Whether a subnormal result becomes zero. The last few functions hand a subnormal operand through."""
        normal = FORMATS[self.dtype].smallest_normal
        calls = [*self._sums(1.25 * normal, -normal), *self._scaled(normal, 0.25)]
        calls += [(name, self._call(name, self._full(normal / 4))) for name in ("abs", "relu", "tanh", "sin", "expm1")]
        return _read({name: _either(got, normal / 4, 0) for name, got in calls})

    def cuts(self) -> Readings:
        """Whether a result three quarters of the way to the next number is cut towards zero."""
        last = 2 * FORMATS[self.dtype].unit_roundoff
        readings = {name: _either(got, 1 + last, 1) for name, got in self._sums(1, 0.75 * last)}
        # 1.75 × (1 + last) has three quarters of a last place over.
        scaled = ((name, got) for name, got in self._scaled(1 + last, 1.75) if name != "divide")
        return _read(readings | {name: _either(got, 1.75 + 2 * last, 1.75 + last) for name, got in scaled})

    def narrows(self) -> Readings:
        """Whether float64 is computed in float32, or int64 in int32."""
        value, narrowed = (2**40 + 3, 3) if self.dtype == "int64" else (1 + 2.0**-40, 1)
        saturated = np.iinfo(np.int32).max
        calls = (*self._sums(value, 0), *self._scaled(value, 1), *self._unchanged(value))
        return _read({name: _either(got, value, narrowed) or _either(got, value, saturated) for name, got in calls})

    def operand_bits(self) -> Readings:
        """The bits that a product keeps of an operand: the last k for which 1 + 2^(1 - k) survives."""
        bits = FORMATS[self.dtype].bits
        rows = np.zeros((_SIDE, _SIDE))
        rows[: bits - 1, 0] = 1 + 2.0 ** -np.arange(1, bits)
        readings = {}
        for name, got in (*self._products(rows, np.eye(_SIDE)), *self._times_one(rows)):
            if got is not None and np.allclose(got, rows, rtol=2**-6, atol=0):
                kept = int(np.sum(np.cumprod(got[: bits - 1, 0] == rows[: bits - 1, 0])))
                lost = np.isin(got[kept + 1 : bits - 1, 0], 1).all()  # and not merely spoilt
                readings[name] = kept + 1 if lost and kept else None
        return _read(readings)

    def accumulator_bits(self) -> Readings:
        """The first k at which a small term is lost beside 2^k times itself, in some order of three terms."""
        small, rows = 2.0**-12, np.zeros((3, _SIDE, _SIDE))
        for order, k in np.ndindex(3, 28):
            rows[order, k, :3] = np.roll([small * 2**k, small, -small * 2**k], order)
        sums: dict[str, list[Any]] = {}
        for terms in rows:
            sums.setdefault("sum", []).append(self._call("sum", self._array(terms), axis=1))
            for name, got in self._products(terms, np.ones((_SIDE, _SIDE))):
                sums.setdefault(name, []).append(None if got is None else got[:, 0])
        whole = {
            name: np.array(answers)[:, :28]
            for name, answers in sums.items()
            if all(answer is not None for answer in answers)
        }
        kept = {name: int(np.cumprod((got == small).all(0)).sum()) for name, got in whole.items()}
        return {name: bits for name, bits in kept.items() if bits > 4}

    def function_ulps(self) -> Readings:
        """Each function's worst error, in last places."""
        readings = {}
        for name, (truth, low, high) in FUNCTIONS.items():
            x = self._array(np.linspace(low, high, 2048))
            if (got := self._call(name, x)) is not None and got.shape == x.data.shape:
                want = truth(x.data.astype(np.float64))
                readings[name] = float(np.max(np.abs(got - want) / FORMATS[self.dtype].spacing(want)))
        return readings

    def unbiased_variance(self) -> Readings:
        """Whether the running variance of 0 and 2 moves towards 2, and not 1."""
        tensors = map(self._array, ([[0], [2]], [0], [0], [1], [0]))  # x, mean, variance, weight, bias
        got = self._call("batch_norm.statistics", *tensors, output=1, training=True, momentum=0.5)
        return _read({"batch_norm": _either(got, 0.5, 1)})

    def copies_views(self) -> Readings:
        """Whether a view misses a later write of zeros to its base."""
        views: dict[str, Any] = {
            "reshape": {"shape": [-1]},
            "transpose": {"perm": [1, 0]},
            "squeeze": {},
            "flatten": {},
        }
        calls = ((name, self._call(name, self._full(1), aliasing="view", **attrs)) for name, attrs in views.items())
        return _read({name: _either(got, 0, 1) for name, got in calls})

    def _sums(self, a: float, b: float) -> Iterator[tuple[str, np.ndarray | None]]:
        """a + b, by each kernel that can add."""
        yield "add", self._call("add", self._full(a), self._full(b))
        yield "subtract", self._call("subtract", self._full(a), self._full(-b))
        yield "sum", self._call("sum", self._array([[a, b]] * _SIDE), axis=1)

    def _scaled(self, a: float, factor: float) -> Iterator[tuple[str, np.ndarray | None]]:
        """a × factor, by each kernel that can multiply."""
        yield "multiply", self._call("multiply", self._full(a), self._full(factor))
        if self.dtype in FORMATS:
            yield "divide", self._call("divide", self._full(a), self._full(1 / factor))
            yield "scale", self._call("scale", self._full(a), scale=float(factor))
            yield "matmul", self._call("matmul", self._full(a), self._array(factor * np.eye(_SIDE)))

    def _unchanged(self, a: float) -> Iterator[tuple[str, np.ndarray | None]]:
        """A positive number, by each kernel that can compute it from itself. A device may have few of the others."""
        x, one = self._full(a), self._full(1)
        row = self._array(x.data[:1])
        calls: dict[str, tuple[Any, ...]] = {
            "abs": (x,),
            "clip": (x, None, None),
            **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], (x, x)),
            **dict.fromkeys(["max", "min", "amax", "amin", "prod", "cumsum", "cumprod"], (row, 0)),
            "pow": (x, 1),
            "add_n": ([x],),
            **({"floor_divide": (x, one)} if self.dtype == "int64" else {}),
        }
        for name, args in calls.items():
            yield name, self._call(name, *args)

    def _products(self, a: np.ndarray, b: np.ndarray) -> Iterator[tuple[str, np.ndarray | None]]:
        """The matrix product a · b, by each kernel that has one in it."""
        x, y = self._array(a), self._array(b)
        yield "matmul", self._call("matmul", x, y)
        yield "addmm", self._call("addmm", self._full(0), x, y)
        yield "multi_dot", self._call("linalg.multi_dot", [x, y, self._array(np.eye(_SIDE))])
        yield "einsum", self._call("einsum", "ij,jk->ik", x, y)
        # A batch of one; and convolutions of single pixels, whose filters are indexed by output first.
        whole, batched = (...,), (None, ...)
        pixels, voxels = (..., None, None), (..., None, None, None)
        laid: Any
        for name, laid, right in (
            ("bmm", batched, b),
            ("conv2d", pixels, b.T),
            ("conv3d", voxels, b.T),
            ("conv2d_transpose", pixels, b),
            ("conv3d_transpose", voxels, b),
        ):
            yield name, _shaped(self._call(name, self._array(a[laid]), self._array(right[laid])))
        # The first operand's gradient is the upstream gradient times the other's transpose.
        for name, laid, right in (
            ("matmul", whole, b.T),
            ("bmm", batched, b.T),
            ("conv2d", pixels, b),
            ("conv3d", voxels, b),
            ("conv2d_transpose", pixels, b.T),
            ("conv3d_transpose", voxels, b.T),
        ):
            wanting, upstream = Array(self._array(a[laid]).data, grad=True), self._array(a.ravel())
            yield f"{name}_grad", _shaped(self._call(name, wanting, self._array(right[laid]), upstream=upstream))

    def _times_one(self, a: np.ndarray) -> Iterator[tuple[str, np.ndarray | None]]:
        """The matrix itself, by the products that cannot take a whole one as their other operand."""
        yield "mv", _shaped(self._call("mv", self._array(a.reshape(-1, 1)), self._array([1])))
        for name in ("depthwise_conv2d", "depthwise_conv2d_transpose"):
            pixels, filters = self._array(a[..., None, None]), self._array(np.ones((_SIDE, 1, 1, 1)))
            yield name, _shaped(self._call(name, pixels, filters, groups=_SIDE))

    def _call(
        self, name: str, *args: Any, output: int = 0, upstream: Array | None = None, aliasing: str = "", **attrs: Any
    ) -> np.ndarray | None:
        op, sample = catalogue()[name], Sample("probe", self.dtype, args, attrs, upstream, (), aliasing)
        answer = self._compute(op, sample) if self._is_sound(op, sample) else None
        values = answer and answer.values
        return None if not values or len(values) <= output else values[output].astype(np.float64)

    def _is_sound(self, op: Op, probe: Sample) -> bool:
        kernel = kernel_of(op.name, probe.variant)
        if (kernel, str(probe)) not in self._tried and kernel not in self.broken:
            self._tried.add((kernel, str(probe)))
            control = self._with_ordinary_values(probe)
            if answer := self._compute(op, control):
                if fault := _fault_in(op, control, answer):
                    self.broken[kernel] = fault
                    self.sound.discard(kernel)
                else:
                    self.sound.add(kernel)
        return kernel in self.sound

    def _with_ordinary_values(self, probe: Sample) -> Sample:
        """Every function that is probed is well conditioned on these."""
        random, (low, high) = np.random.default_rng(0), (1.125, 1.5) if self.dtype in FORMATS else (2, 10)

        def refill(array: Array) -> Array:
            return Array(self._array(random.uniform(low, high, array.data.shape)).data, array.grad)

        upstream = probe.upstream and refill(probe.upstream)
        return probe.with_arrays(refill, name="ordinary values", upstream=upstream, aliasing="")

    def _array(self, values: Any) -> Array:
        return Array(np.array(values, order="C").astype(numpy_dtype(self.dtype)))

    def _full(self, value: float) -> Array:
        return self._array(np.full((_SIDE, _SIDE), value))


def _fault_in(op: Op, sample: Sample, answer: Answer) -> str:
    """What is wrong with the answer that no trait explains, if anything is."""
    if answer.values is None:
        return (answer.raised or answer.crashed).partition("\n")[0]
    for arithmetic in (replace(_LOOSEST, unbiased_variance=True), _LOOSEST):
        expected = expect(op, sample, arithmetic)
        assert isinstance(expected, list)
        if not (mismatches := examine(op, sample, list(map(_capped, expected)), answer, arithmetic)[1]):
            return ""
    return str(mismatches[0])


def _capped(want: Expected) -> Expected:
    """In bfloat16, all the traits together would allow even zeros."""
    return want if want.budget is None else replace(want, budget=np.minimum(want.budget, np.abs(want.value).max() / 4))


def _shaped(got: np.ndarray | None) -> np.ndarray | None:
    return None if got is None or got.size != _SIDE**2 else got.reshape(_SIDE, _SIDE)


def _either(got: np.ndarray | None, right: float, symptom: float) -> bool | None:
    """True if it gave the symptom, and False if it is right. None if neither, as for a broken or absent kernel."""
    if got is None or not got.size:
        return None
    return True if np.all(got == symptom) else False if np.all(got == right) else None


def _read(readings: Readings) -> Readings:
    return {kernel: reading for kernel, reading in readings.items() if reading is not None}
