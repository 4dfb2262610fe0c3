"""Judging arrays that were computed anywhere, against a bundle's truths or an op's definition. It needs no Paddle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity.bundles.folder import Bundle
from parity.calls.judge import judge
from parity.calls.record import Call, Record
from parity.calls.truth import expect
from parity.cases.calls import syntax
from parity.cases.calls.apis import declarations
from parity.cases.calls.matching import Signature, Usage
from parity.cases.generators import samples
from parity.cases.op import COMPLEX, Op, call
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample, leaves
from parity.errors import UsageError, unknown
from parity.judge.arithmetic import Arithmetic
from parity.judge.compare import Expected
from parity.judge.formats import numpy_dtype
from parity.protocol.ops import Answer
from parity.vocabulary import FLOATS

Arrays = Mapping[str, np.ndarray]


def against_bundle(bundle: Bundle, key: str, results: Arrays, only: str | None) -> tuple[list[Record], list[str]]:
    """Results are named `SAMPLE/TENSOR`, or else are those of the sample `only`. Also gives the samples with none."""
    if key not in bundle.checks:
        raise unknown("check", key, bundle.checks)
    op, arithmetic = catalogue()[bundle.checks[key]["op"]], bundle.arithmetic(key)
    stored = {call.sample.name: call for call in bundle.read(key)}
    by_sample: dict[str, dict[str, np.ndarray]] = {}
    for name, array in results.items():
        sample, _, tensor = (only, "", name) if only else name.rpartition("/")
        if sample not in stored:
            raise unknown("sample", sample, stored) if sample else _unnamed(name)
        by_sample.setdefault(sample, {})[tensor] = array
    truths = {name: call.expected for name, call in stored.items() if isinstance(call.expected, list)}
    given = (name for name in truths if name in by_sample)
    records = [_judged(Call(op, stored[name].sample, arithmetic), truths[name], by_sample[name]) for name in given]
    return records, [] if only else [name for name in truths if name not in by_sample]


def _unnamed(name: str) -> UsageError:
    return UsageError(f"name the array {name!r} as in 'typical/output', or say with --sample whose result it is")


def against_definition(
    text: str, inputs: Arrays, results: Arrays, upstream: np.ndarray | None, declared: Sequence[str]
) -> Record:
    """`text` is an op's name, which takes the inputs in order, or a call in which they are named."""
    name, is_call, _ = text.strip().removeprefix("paddle.").removeprefix("F.").partition("(")
    arrays = {key: Array(data, upstream is not None and data.dtype.name in FLOATS) for key, data in inputs.items()}
    try:
        made = syntax.parse(text.strip(), arrays) if is_call else call(*arrays.values())
    except UsageError as error:
        raise UsageError(f"--op: {error}; the inputs are named {', '.join(arrays)}") from None
    if leaves((made.args, made.kwargs), syntax.Listed):
        raise UsageError(f"--op: write an input's name in place of Tensor(…): {', '.join(arrays)}")
    dtypes = [leaf.data.dtype.name for leaf in leaves((made.args, made.kwargs), Array)]
    dtype = [*(dtype for dtype in dtypes if dtype in (*FLOATS, *COMPLEX)), *dtypes, "float32"][0]
    op = _declaration(name.strip(), made, dtype)
    pool = None if upstream is None else Array(upstream.reshape(-1))
    sample = Sample(op.name, dtype, made.args, made.kwargs, pool)
    arithmetic = Arithmetic.declared(declared, [kernel + end for kernel in op.kernels for end in ("", "_grad")])
    try:
        expected = expect(op, replace(sample, upstream=None), arithmetic)
        if upstream is not None and isinstance(expected, list):
            _require_upstream_of(op, expected, upstream)
            expected = expect(op, sample, arithmetic)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{op.name}{sample} has no answer: {error}. A valid call: {_example(op)}") from None
    if not isinstance(expected, list):
        raise UsageError(f"{op.name}{sample} has no defined answer")
    return _judged(Call(op, sample, arithmetic), expected, results)


def _declaration(name: str, made: call, dtype: str) -> Op:
    ops = [op for op in catalogue().values() if name in (op.name, op.api)] or declarations(name)
    if not (ops := [op for op in [*ops, *declarations(ops[0].api if ops else name)] if op.truth and not op.random]):
        raise unknown("op", name, (op.name for op in catalogue().values() if op.truth and not op.random))
    for op in sorted(ops, key=lambda op: dtype not in op.dtypes):
        if not Usage(op, Signature()).untried(made):
            return op
    raise UsageError(
        f"the definition of {name} is not known to hold for these arguments. A valid call: {_example(ops[0])}"
    )


def _example(op: Op) -> str:
    keywords = ", ".join(dict.fromkeys(name for setting in op.settings for name in setting if not name.startswith("_")))
    example = f"{op.name}{next(samples(op, op.dtypes[0]))}"
    return f"{example}; its keywords: {keywords}" if keywords else example


def _require_upstream_of(op: Op, outputs: Sequence[Expected], upstream: np.ndarray) -> None:
    shapes = [
        list(output.value.shape) for i, output in enumerate(outputs) if output.dtype in FLOATS and not op.is_free(i)
    ]
    if not op.grad or len(shapes) != 1 or outputs[0].dtype not in FLOATS or op.is_free(0):
        raise UsageError(f"--upstream is for an op whose first output alone has a gradient, unlike {op.name}")
    if list(upstream.shape) != shapes[0] or not np.isfinite(upstream).all():
        raise UsageError(f"--upstream must be finite, and have the output's shape {shapes[0]}")


def _judged(call: Call, expected: list[Expected], results: Arrays) -> Record:
    names = [want.name for want in expected]
    if len(results) != len(names):
        raise UsageError(
            f"{call.sample.name} has {', '.join(names)}, but the results are {', '.join(results) or 'none'}"
        )
    ordered = [results[name] for name in names] if set(results) == set(names) else results.values()
    values = [
        as_stored(got, want.dtype) if want.dtype == "bfloat16" else got
        for got, want in zip(ordered, expected, strict=True)
    ]
    return judge(call, expected, Answer(values))


def as_stored(array: np.ndarray, dtype: str) -> np.ndarray:
    """float32 numbers as `dtype`, if that changes none of them: it is how bfloat16 leaves most frameworks."""
    if array.dtype != np.float32:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(numpy_dtype(dtype))
    return narrow if np.array_equal(narrow.astype(np.float32), array, equal_nan=True) else array
