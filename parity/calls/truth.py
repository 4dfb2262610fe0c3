"""What a sample should give: values and budgets as plain arrays, from the op's definition alone."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from parity.calls import blocks
from parity.calls.allowances import or_else, past_int32, within_int32, without_subnormals
from parity.calls.second_order import differenced
from parity.cases.op import Op
from parity.cases.samples import FROM_MODEL, Array, Sample
from parity.judge.arithmetic import Arithmetic, Working, working
from parity.judge.compare import Expected, expected
from parity.judge.formats import BFLOAT16, FLOAT32, FORMATS, Format
from parity.judge.tracked import Tracked, gradients, stored
from parity.judge.tracked.array import Node, rounding
from parity.judge.tracked.opaque import of_unknown_steps

# The results of samples in float64 on the reference CPU, None for one that it refuses.
Oracle = Callable[[Sequence[Sample]], list[list[np.ndarray] | None]]

_LEAST_NUDGE = 2.0**-30


class NoAnswer(Enum):
    UNDEFINED = "the definition has none, so anything but a crash is right"
    INVALID = "the CPU raises or gives NaN, and so must the device"
    REDUNDANT = "the sample means nothing for this op, as an in-place call does whose result has another shape"


Truth = list[Expected] | NoAnswer
Expect = Callable[[Sample], Truth]


@contextmanager
def quietly(formats: Working) -> Iterator[None]:
    with formats.active(), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def tracked(data: np.ndarray, grad: bool = False) -> Any:
    """Floats as tracked arrays; integers and booleans stay NumPy's."""
    if data.dtype.kind in "biu":
        return data.copy()
    x = Tracked(data, node=Node() if grad else None)
    if working().declared.flush_to_zero:
        x.error = np.where(np.abs(x.value) < FORMATS[data.dtype.name].smallest_normal, np.abs(x.value), 0.0)
    if working().declared.narrow_float64 and FORMATS[data.dtype.name].bits > FLOAT32.bits:
        x.error, x.depth = np.nan_to_num(rounding(x.value, FLOAT32), posinf=0.0), 1
    return x


def flattened(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in flattened(item)]
    return [] if result is None else [result]


def tensor_names(sample: Sample, count: int) -> list[str]:
    if sample.upstream is not None:
        names = [f"gradient {i}" for i, array in enumerate(sample.arrays) if array.grad]
        return [f"second {name}" for name in (*names, "gradient of the upstream")] if sample.second_order else names
    return ["output"] if count == 1 else [f"output {i}" for i in range(count)]


def expect(op: Op, sample: Sample, arithmetic: Arithmetic, oracle: Oracle | None = None) -> Truth:
    """The outputs, or the gradients if the sample has an upstream. `oracle` is only for an op with no definition."""
    if (arithmetic.copied_views and sample.aliasing == "view") or (arithmetic.narrow_int64 and past_int32(sample)):
        return NoAnswer.REDUNDANT
    expectation = _of_these_inputs(op, sample, arithmetic, oracle)
    if isinstance(expectation, list) and arithmetic.flush_to_zero and (flushed := without_subnormals(sample)):
        other = _of_these_inputs(op, flushed, arithmetic, oracle)
        expectation = (isinstance(other, list) and or_else(expectation, other)) or NoAnswer.UNDEFINED
    return (
        list(map(within_int32, expectation))
        if isinstance(expectation, list) and arithmetic.narrow_int64
        else expectation
    )


def _of_these_inputs(op: Op, sample: Sample, arithmetic: Arithmetic, oracle: Oracle | None) -> Truth:
    arrays = sample.arrays
    if sample.upstream is not None and not np.isfinite(sample.upstream.data.flat[0]):
        return _after_overflow(op, sample, arithmetic, oracle)
    if sample.aliasing == "view":
        sample = sample.with_arrays(lambda array: Array(np.zeros_like(array.data)) if array is arrays[0] else array)
    with quietly(arithmetic.working(sample.dtype, stepwise=op.composite, ordered=sample.style == FROM_MODEL)):
        if op.truth is None:
            assert oracle is not None
            expectation = _from_oracle(op, sample, oracle)
        elif sample.second_order:
            expectation = _of_second_order(op, sample)
        elif division := blocks.divide(op, sample):
            expectation = blocks.joined(division, lambda block: _from_definition(op, block, arithmetic))
        else:
            expectation = _from_definition(op, sample, arithmetic)
    if isinstance(expectation, NoAnswer):
        return expectation
    if sample.upstream is not None:
        return (
            [_after_underflow(want, sample) for want in expectation] if sample.has_subnormal_upstream else expectation
        )
    if sample.aliasing in ("in-place", "self"):
        target = arrays[0].data
        if len(expectation) != 1 or (expectation[0].value.shape, expectation[0].dtype) != (
            target.shape,
            target.dtype.name,
        ):
            return NoAnswer.REDUNDANT
    if op.ieee:
        expectation = [replace(want, signed_zeros=True) for want in expectation]
    return [_free(want) if op.is_free(i) else want for i, want in enumerate(expectation)]


def _of_second_order(op: Op, sample: Sample) -> Truth:
    expectation = _from_oracle(
        op, sample, lambda samples: [differenced(sample, partial(_in_float64, op)) for sample in samples]
    )
    if isinstance(expectation, NoAnswer):
        return expectation
    dtypes = [*(array.data.dtype.name for array in sample.arrays if array.grad), sample.dtype]
    return [replace(want, dtype=dtype) for want, dtype in zip(expectation, dtypes, strict=True)]


def _in_float64(op: Op, sample: Sample) -> list[np.ndarray]:
    with Arithmetic().working("float64").active():
        expectation = _from_definition(op, sample, Arithmetic())
    assert isinstance(expectation, list)
    return [want.value for want in expectation]


def _after_overflow(op: Op, sample: Sample, arithmetic: Arithmetic, oracle: Oracle | None) -> Truth:
    """The truth for an upstream with no finite element: whatever depends on it must not be finite either."""
    assert sample.upstream is not None
    pool = sample.upstream.data
    ordinary = Array(np.random.default_rng(0).normal(size=pool.shape).astype(pool.dtype))
    expectation = expect(op, replace(sample, upstream=ordinary), arithmetic, oracle)

    def overflowed(want: Expected) -> Expected:
        depends = np.abs(want.value) > (0.0 if want.budget is None else want.budget)
        value, budget = np.full_like(want.value, np.nan), np.where(depends, 0.0, np.inf)
        return Expected(want.name, want.dtype, value, budget, overflowed=True)

    return expectation if isinstance(expectation, NoAnswer) else list(map(overflowed, expectation))


def _after_underflow(want: Expected, sample: Sample) -> Expected:
    """A subnormal product has few bits, and a kernel may then multiply it by any factor. It must only not be lost."""
    assert sample.upstream is not None
    room = (np.abs(Tracked(sample.upstream.data).value).max() + np.nan_to_num(np.abs(want.value), posinf=0.0)) / 8
    return replace(want, budget=np.asarray(room + (0.0 if want.budget is None else want.budget)), unbiased=False)


def common_error(op: Op, sample: Sample, arithmetic: Arithmetic, output: int) -> np.ndarray:
    """The part of an output's budget that many elements share, as that of a constant or of one row's sum."""
    assert op.truth is not None
    with quietly(arithmetic.working(sample.dtype, stepwise=op.composite, averaged=True)):
        expectation = _from_definition(op, sample, arithmetic)
    assert isinstance(expectation, list)
    return np.asarray(expectation[output].budget)


def _free(want: Expected) -> Expected:
    return replace(want, budget=np.full(want.value.shape, np.inf), signed_zeros=False, unbiased=False)


def _from_definition(op: Op, sample: Sample, arithmetic: Arithmetic) -> Truth:
    assert op.truth is not None
    wanting: list[tuple[Tracked, str]] = []

    def convert(array: Array) -> Any:
        x = tracked(array.data, array.grad)
        if array.grad:
            wanting.append((x.copy(), array.data.dtype.name))
        return x

    args, kwargs = sample.arguments(convert)
    try:
        outputs = flattened(op.truth(*args, **kwargs))
    except (ValueError, IndexError, ZeroDivisionError):
        if sample.empty:
            return NoAnswer.UNDEFINED
        raise
    del args, kwargs
    if sample.upstream is None:
        names = tensor_names(sample, len(outputs))
        return [expected(name, output, sample.dtype) for name, output in zip(names, outputs, strict=True)]
    used = [
        (i, output)
        for i, output in enumerate(outputs)
        if isinstance(output, Tracked) and i not in sample.unused and not op.is_free(i)
    ]
    if sample.unused and not any(output.node for _, output in used):
        return NoAnswer.REDUNDANT
    pool = sample.upstream.data
    upstreams = [_upstream(pool[i:], y, FORMATS[y.cast or sample.dtype]) for i, y in used]
    # Gradient kernels commonly work in the tensors' own dtype, even in half precision.
    with arithmetic.working(sample.dtype, True, working().averaged, working().ordered).active():
        # The tape gives the transposed slope. Paddle's gradient of complex numbers is by its conjugate.
        input_gradients = gradients(
            [y for _, y in used], list(map(_conjugate, upstreams)), [leaf for leaf, _ in wanting]
        )
        input_gradients = list(map(_conjugate, input_gradients))
        # That of a float32 parameter beside half-precision data may have passed through half precision.
        input_gradients = [
            g if dtype == sample.dtype else stored(g) for g, (_, dtype) in zip(input_gradients, wanting, strict=True)
        ]
        results = zip(tensor_names(sample, 0), input_gradients, wanting, strict=True)
        return [_agreed(expected(name, gradient.astype(dtype), sample.dtype)) for name, gradient, (_, dtype) in results]


def _conjugate(x: Tracked) -> Tracked:
    return Tracked(x.value.conj(), x.error, x.depth) if x.dtype.kind == "c" else x


def _upstream(pool: np.ndarray, output: Tracked, format: Format) -> Tracked:
    """A gradient kernel may start from the saved output, so what follows from one that overflowed is not judged."""
    size = np.abs(output.value)
    overflowed = (size > format.max) & (size < np.inf)
    error = np.where(overflowed, np.inf, 0.0) if overflowed.any() else None
    values = np.resize(pool, output.shape)
    if values.dtype.kind == "c":
        return Tracked(values, error)
    return Tracked(format.round(FLOAT32.round(values) if format is BFLOAT16 else values), error)  # as the worker does


def _agreed(want: Expected) -> Expected:
    """A gradient has no agreed sign of zero, nor a value where the slope is infinite or a factor may overflow."""
    agreed = np.abs(want.value) < FORMATS[want.dtype].max / 8
    budget = want.budget if agreed.all() else np.where(agreed, 0.0 if want.budget is None else want.budget, np.inf)
    return replace(want, budget=budget, signed_zeros=False)


def _from_oracle(op: Op, sample: Sample, oracle: Oracle) -> Truth:
    """An oracle's float64 result, with a normwise budget and room for how far it moves when its inputs do.

    They move both ways, and further than rounding does. So they cross any kink or step that an honest kernel may.
    """
    # Steps that are not known may overflow; and a gradient may start from a result that has saturated.
    limit = working().step.max ** 0.25 if sample.upstream is None else 15
    floats = (np.abs(Tracked(array.data).value) for array in sample.arrays if array.data.dtype.kind not in "biu")
    if not op.unbounded and any(np.any((size > limit) & (size < np.inf)) for size in floats):
        return NoAnswer.UNDEFINED
    nudge = max(16 * working().wide.unit_roundoff, _LEAST_NUDGE)
    origins = {id(sample.arrays[position]): size for position, size in op.origins.items()}

    def widened(way: int, seed: int = 0) -> Sample:
        random = np.random.default_rng(seed)

        def widen(array: Array) -> Array:
            if array.data.dtype.name != sample.dtype or sample.dtype not in FORMATS:
                return replace(array, layout="contiguous")
            data = Tracked(array.data).value
            ways = way * random.choice([-1, 1], data.shape)
            data = data * (1 + ways * nudge)
            if id(array) in origins:  # a sum with the origin is rounded once
                data = data + ways * np.copysign(2 * working().wide.unit_roundoff * origins[id(array)], data)
            return Array(np.asarray(data), array.grad)

        upstream = sample.upstream and widen(sample.upstream)
        return sample.with_arrays(widen, upstream=upstream, aliasing="")

    result, *nudged = oracle([widened(0), widened(1), widened(-1), widened(1, seed=1)])
    if result is None:
        return NoAnswer.UNDEFINED
    expectation = []
    random_outputs = _random_outputs(result, nudged[0], 32 * nudge, lambda: oracle([widened(0)])[0])
    for i, name in enumerate(tensor_names(sample, len(result))):
        truth: Any = result[i]
        if truth.dtype.kind in "fc":
            others = [results[i] for results in nudged if results and results[i].shape == truth.shape]
            moves = np.max([np.abs(other - truth) for other in others] or [0], 0) / nudge
            truth = of_unknown_steps(truth, moves, sample.upstream is not None).astype(
                "float32" if truth.dtype == np.float32 else expected(name, truth, sample.dtype).dtype
            )
        want = replace(expected(name, truth, sample.dtype), unbiased=False)
        expectation.append(_free(want) if i in random_outputs else want)
    return expectation


def _random_outputs(result: list[np.ndarray], nudged: Any, far: float, repeat: Callable[[], Any]) -> list[int]:
    """The outputs that the CPU does not repeat. It is asked again only if a nudge moved some output far."""

    def apart(other: Any, rtol: float) -> list[int]:
        pairs = enumerate(zip(result, other or result, strict=False))
        return [i for i, (a, b) in pairs if a.shape != b.shape or not np.allclose(a, b, rtol, rtol, equal_nan=True)]

    return apart(repeat(), 0) if apart(nudged, far) else []
