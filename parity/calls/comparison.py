"""The judge's comparisons: of an answer with what was expected, and with the CPU's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.calls.allowances import without_subnormals
from parity.calls.truth import common_error, quietly, tracked
from parity.cases.op import Op
from parity.cases.samples import Array, Sample, leaves
from parity.judge.arithmetic import Arithmetic, working
from parity.judge.bias import bias
from parity.judge.compare import MARGIN, Expected, alike, copies, judge
from parity.judge.tracked import Tracked, constant
from parity.judge.tracked.array import rounding
from parity.known.entries import signature
from parity.protocol.ops import Answer
from parity.result import Failure, Mismatch, Reason

REPEATED = "repeated"  # the sample that a mismatch of a repeated call is filed under
SEED = "seed"  # the tensor that a mismatch in seeding is filed under
GUARDS, ALLOCATED = "guard bytes", "allocated memory"  # those of an overrun and of a leak
ORDER, EARLY = "order", "it read its inputs before the stream had written them"
ACCEPTED = "it returned numbers for an invalid argument, where the CPU raises or gives NaN"


def examine(
    op: Op, sample: Sample, expected: Sequence[Expected], answer: Answer, arithmetic: Arithmetic
) -> tuple[float, list[Mismatch]]:
    """The worst error as a share of its budget, and each mismatch, for an answer that has values."""
    assert answer.values is not None
    if len(answer.values) != len(expected):
        note = f"{len(answer.values)}, not {len(expected)}"
        return np.inf, [Mismatch("outputs", sample=sample.name, note=note, failure=Failure.SHAPE)]
    judged = [judge(want, got, sample.name) for want, got in zip(expected, answer.values, strict=True)]
    flushed = without_subnormals(sample) if arithmetic.flush_to_zero else None
    if not any(mismatch for _, mismatch in judged):
        for i, (want, got) in enumerate(zip(expected, answer.values, strict=True)):
            judged.append((0.0, bias(want, got, partial(common_error, op, sample, arithmetic, i), sample.name)))
        if op.holds is not None and sample.upstream is None:
            claims = list(_properties(op, sample, answer.values, arithmetic))
            if flushed and any(mismatch for _, mismatch in claims):
                claims = list(_properties(op, flushed, answer.values, arithmetic))
            judged += claims
    judged += _repetitions(sample, expected, answer)
    mismatches = [mismatch for _, mismatch in judged if mismatch]
    # A kernel that writes a tensor back, as a batch norm does its statistics, flushes it on the way.
    changed = (i for i in answer.changed if not flushed or flushed.arrays[i] is sample.arrays[i])
    mismatches += [
        Mismatch(f"input {i}", sample=sample.name, note="the call changed it", reason=Reason.CHANGED_INPUT)
        for i in changed
        if _is_kept(op, sample, i)
    ]
    if answer.overrun:
        mismatches.append(Mismatch(GUARDS, sample=sample.name, note=answer.overrun))
    if answer.early:
        mismatches.append(Mismatch(ORDER, sample=sample.name, note=EARLY))
    if answer.leaked:
        note = f"each call leaves {answer.leaked} more bytes allocated"
        mismatches.append(Mismatch(ALLOCATED, answer.leaked, sample=sample.name, note=note))
    if answer.reseeded and sample.upstream is None:
        mismatches += _seeding(sample, answer)
    return max((share for share, _ in judged), default=0.0), mismatches


def _is_kept(op: Op, sample: Sample, position: int) -> bool:
    """Whether the op must leave this input as it is."""
    named = leaves([value for name, value in sample.kwargs.items() if name in op.keeps], Array)
    return not op.mutates or position in op.keeps or any(array is sample.arrays[position] for array in named)


def refuses(answer: Answer) -> bool:
    """Whether a caller would notice that an argument was invalid: the call raised, or gave NaN."""
    return bool(answer.raised) or any(np.any(value != value) for value in answer.values or ())


def fail_alike(a: Answer, b: Answer) -> bool:
    """Whether both raised one exception, by its type and message, or both crashed in one kernel."""
    if a.raised and b.raised:
        return signature(a.raised) == signature(b.raised)
    return bool(a.crashed and b.crashed) and (a.kernel == b.kernel or None in (a.kernel, b.kernel))


def _repetitions(
    sample: Sample, expected: Sequence[Expected], answer: Answer
) -> Iterator[tuple[float, Mismatch | None]]:
    """A repeated call that is wrong as the first was has nothing to add."""
    for values in answer.other_values:
        for want, first, got in zip(expected, answer.values or (), values, strict=False):
            share, mismatch = judge(want, got, REPEATED)
            if not (mismatch and copies(want, got, first)):
                yield (
                    share,
                    mismatch and replace(mismatch, note=f"varies between calls: {mismatch.note}", repeats=sample.name),
                )


def _properties(
    op: Op, sample: Sample, values: Sequence[np.ndarray], arithmetic: Arithmetic
) -> Iterator[tuple[float, Mismatch | None]]:
    """A property is a truth value, or a pair that should be equal but for rounding."""
    assert op.holds is not None
    with quietly(arithmetic.working(sample.dtype, stepwise=op.composite)):
        outputs = [_as_computed(value) for value in values]
        args, kwargs = sample.arguments(lambda array: tracked(array.data))
        try:
            claims = op.holds(outputs[0] if len(outputs) == 1 else outputs, *args, **kwargs)
        except IndexError as error:  # an output that is used as an index is out of range
            claims = {f"valid indices ({error})": False}
        results = [_claim(name, claim, sample.name) for name, claim in claims.items()]
    return iter(results)


def _as_computed(output: np.ndarray) -> Any:
    x = tracked(output)
    if isinstance(x, Tracked) and working().storage is not working().wide:
        x.error = np.nan_to_num(rounding(x.value, working().storage), posinf=0.0)
    return x


def _claim(name: str, claim: Any, sample: str) -> tuple[float, Mismatch | None]:
    if not isinstance(claim, tuple):
        return (0.0, None) if np.all(claim) else (np.inf, Mismatch(name, sample=sample, note="does not hold"))
    if not any(isinstance(side, Tracked) for side in claim):
        got, want = np.broadcast_arrays(*claim)
        return judge(Expected(name, got.dtype.name, want.astype(got.dtype)), got, sample)
    left, right = map(constant, claim)
    dtype = np.result_type(left.value, right.value)
    got, want, error = np.broadcast_arrays(left.value, right.value, left.bound() + right.bound())
    return judge(Expected(name, dtype.name, want.astype(dtype), np.asarray(MARGIN * error)), got.astype(dtype), sample)


def _seeding(sample: Sample, answer: Answer) -> Iterator[Mismatch]:
    reseeded, following = ([value.tobytes() for value in values] for values in answer.reseeded)
    assert answer.values is not None
    first = [value.tobytes() for value in answer.values]
    if reseeded != first:
        yield Mismatch(SEED, sample=sample.name, note="the same seed gave other values")
    if following == first and sample.name == "typical":
        yield Mismatch(SEED, sample=sample.name, note="the next call gave the same values", reason=Reason.SAME_DRAWS)


def inherits(
    op: Op,
    sample: Sample,
    expected: Sequence[Expected],
    answer: Answer,
    mismatches: Sequence[Mismatch],
    cpu: Answer,
    arithmetic: Arithmetic,
) -> bool:
    """Whether the CPU goes wrong on this sample in just the way that the device does."""
    if answer.values is None or cpu.values is None:
        return fail_alike(answer, cpu)
    if (
        not cpu.values
        or len(answer.values) != len(cpu.values)
        or any(mismatch.sample == REPEATED for mismatch in mismatches)
    ):
        return False
    compared = {triple[0].name: triple for triple in zip(expected, answer.values, cpu.values, strict=False)}
    wrong_on_cpu = {mismatch.tensor for mismatch in examine(op, sample, expected, cpu, arithmetic)[1]}

    def shared(mismatch: Mismatch) -> bool:
        if mismatch.tensor in compared:
            return copies(*compared[mismatch.tensor])
        # A property, a changed input or the number of outputs. Two devices' random draws have nothing in common.
        return mismatch.tensor in wrong_on_cpu and (op.random or all(alike(*triple) for triple in compared.values()))

    return all(map(shared, mismatches))
