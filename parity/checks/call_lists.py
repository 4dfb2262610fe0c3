"""The checks of a list of calls. Each line has results of its own; lines that call one API share a test."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from parity.backends.base import Target
from parity.calls.answers import function_of, packed
from parity.calls.record import Record
from parity.calls.reference import LiveCpu
from parity.cases.calls import memory, syntax, values
from parity.cases.calls.apis import declarations, in_place
from parity.cases.calls.matching import Signature, Usage
from parity.cases.calls.readings import read
from parity.cases.calls.syntax import Line, Listed
from parity.cases.op import COMPLEX, EVERY_DTYPE, Op, call
from parity.cases.samples import Sample, leaves
from parity.checks.base import Check
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import selected
from parity.checks.ops.trial import Trial
from parity.checks.selection import Selection
from parity.errors import ParityError, Unsupported, UsageError
from parity.judge.arithmetic import Arithmetic
from parity.judge.formats import numpy_dtype
from parity.result import Failure, Mismatch
from parity.runner.pool import WorkerPool
from parity.runner.process import WorkerCrash
from parity.verdict.evidence import Evidence
from parity.vocabulary import FLOATS

LINES_IN_A_TEST = 100  # pytest would take minutes and gigabytes to collect a test for each of 100,000
_REPEATS = 3  # real calls are large and many; the catalogue looks for rare faults
# In these, a 0-D operand takes the other's dtype, as a Python number does.
_NOT_PROMOTED_BY_0D = ("add", "copysign", "divide", "hypot", "multiply", "pow", "remainder", "subtract")
_OF_ONE_DTYPE = (
    *("matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "einsum", "linear", "bilinear", "fused_linear"),
    *(f"conv{rank}d{end}" for rank in (1, 2, 3) for end in ("", "_transpose")),
)
_WRITING = {"out", "output", "max_norm"}  # with one of these arguments, a call writes to an input
_DEFAULT_DTYPES = {"audio.functional.get_window": "float64"}
_WORKER = "parity.worker.ops.listed"


@dataclass(frozen=True, kw_only=True)
class Calls:
    """Lines that call one API, on one backend and in one mode."""

    api: str
    lines: Sequence[Line]
    target: Target
    variants: Sequence[str]
    kind: str = "op"

    @property
    def id(self) -> str:
        return f"{_name(self.api)}-line{self.lines[0].number}-{self.target.id.rpartition('-')[0]}"

    def checks(self) -> Iterator[CallCheck]:
        for line in self.lines:
            dtype, differentiable = _outline(line)
            grad = differentiable and self.target.backend.gradients
            for variant in (variant for variant in self.variants if grad or not variant):
                target = replace(self.target, precision=dtype)
                check = CallCheck(name=_name(self.api), target=target, variant=variant, line=line)
                yield replace(check, result_id=f"line{line.number}-{check.id}")


def plan_calls(selection: Selection) -> Iterator[Calls]:
    settings = selection.settings
    Arithmetic.declared(settings.arithmetic)
    by_api: dict[str, list[Line]] = {}
    for line in syntax.read(settings.cases) if settings.cases else ():
        if not settings.precisions or (line.only_dtype or _outline(line)[0]) in settings.precisions:
            by_api.setdefault(line.api, []).append(line)
    ops = selected(settings.ops)
    for backend in selection.backends:
        modes = backend.modes_of_op_checks
        for mode in [mode for mode in modes if mode in (settings.modes or modes[:1])]:
            for api, lines in by_api.items():
                named = [variant for op in declarations(api) for variant in ops.get(op, ())]
                variants = sorted(set(named)) if settings.ops else ["", "grad"]
                if variants == ["grad"]:
                    lines = [line for line in lines if backend.gradients and _outline(line)[1]]
                for start in range(0, len(lines) if variants else 0, LINES_IN_A_TEST):
                    part = lines[start : start + LINES_IN_A_TEST]
                    yield Calls(api=api, lines=part, target=Target(backend, mode, "float32"), variants=variants)


@dataclass(frozen=True, kw_only=True)
class CallCheck(Check):
    line: Line
    kind: str = "op"

    def run(self, pool: WorkerPool) -> Evidence:
        place = f"line {self.line.number}"
        details = {"line": self.line.number, "call": self.line.text[:1000]}
        try:
            op, sample = _prepared(self, pool)
            evidence = replace(self.op_check(op), given=(sample,), repeats=_REPEATS).run(pool)
            if any(mismatch.failure is Failure.EXCEPTION for mismatch in evidence.wrong):
                _require_valid_shapes(self.op_check(op).trial(pool), sample)
        except UsageError as error:
            bad = Mismatch("", note=f"{place}: {error}", failure=Failure.BAD_LINE)
            return Evidence(wrong=[bad], left_out=bad.note, details=details | {"left_out": bad.note})
        except Unsupported as error:
            why = f"{place}: {error}"
            return Evidence(not_run=[why], left_out=why, details=details | {"left_out": why})
        with_itself = (
            ["the CPU was compared with itself"] if op.truth is None and _is_the_reference(self.target) else []
        )
        details["truth"] = "the definition" if op.truth else "the CPU in float64"
        return replace(
            evidence,
            not_run=[f"{place}: {why}" for why in evidence.not_run],
            undecided=[f"{place}: {why}" for why in (*evidence.undecided, *with_itself)],
            calls={name: f"{place}: {call}" for name, call in evidence.calls.items()},
            details=evidence.details | details,
        )

    def op_check(self, op: Op) -> OpCheck:
        """The check is of the call, whichever kernels its arguments lead to."""
        return OpCheck(name=self.name, target=self.target, variant=self.variant, op=op, must_launch=False)


def _is_the_reference(target: Target) -> bool:
    widened = target.precision in ("float32", "float16", "bfloat16")
    return (target.backend.name, target.backend.python, target.mode) == ("cpu", None, "eager") and not widened


def _name(api: str) -> str:
    return api.removeprefix("nn.functional.") or "unreadable"


def _outline(line: Line) -> tuple[str, bool]:
    """The dtype under test, and whether there is a gradient to check."""
    try:
        made, op = _parsed(line), max(declarations(line.api)[::-1], key=lambda op: op.pointwise)
    except ParityError:
        return "float32", False
    tensors = _tensors(made)
    dtypes = [tensor.dtype for tensor in tensors]
    if op.pointwise:  # the result is as wide as the widest operand
        yields = op.api in _NOT_PROMOTED_BY_0D
        tensors.sort(key=lambda listed: (yields and not listed.shape, -numpy_dtype(listed.dtype).itemsize))
    floats = [tensor.dtype for tensor in tensors if tensor.dtype in (*FLOATS, *COMPLEX)]
    named = [leaf for leaf in leaves((made.args, made.kwargs), str) if leaf in EVERY_DTYPE]
    dtype = [*floats, *dtypes, *named, _DEFAULT_DTYPES.get(op.api, "float32")][0]
    differentiable = any(op.grad and not op.random for op in declarations(line.api)) and not in_place(line.api)
    return dtype, differentiable and bool(floats) and dtype in FLOATS


def _parsed(line: Line) -> call:
    if not line.api:
        raise UsageError(f"a bad line, which should start with paddle.NAME(: {line.text[:60]!r}")
    try:
        made = syntax.parse(line.text)
    except UsageError as error:
        raise UsageError(f"a bad line: {error}") from None
    if not declarations(line.api):
        raise Unsupported(
            f"paddle.{line.api} is not among the tensor computations of the catalogue, so it is not called"
        )
    if line.api.startswith("Tensor.") and not made.args and made.kwargs:  # a list may give `self` by a keyword
        (_, tensor), *others = made.kwargs.items()
        return call(tensor, **dict(others))
    return made


def _tensors(made: call) -> list[Listed]:
    return leaves((made.args, made.kwargs), Listed)


def _prepared(check: CallCheck, pool: WorkerPool) -> tuple[Op, Sample]:
    """A sample for the line, and the op that has a truth for it: by a definition, or else by the CPU."""
    line, dtype, grad = check.line, check.target.precision, check.variant == "grad"
    made = _parsed(line)
    _require_small("inputs", sum(tensor.size for tensor in _tensors(made)), pool)
    _require_one_dtype(declarations(line.api)[0], _tensors(made))
    usages = [Usage(op, _signature(op.api, pool)) for op in declarations(line.api)]
    usages.sort(key=lambda reading: (dtype not in reading.op.dtypes, grad and not reading.op.grad))
    _require_small("attention scores", memory.attention_scores(usages[0].op, made), pool)
    readings = [read(line.api, made, usage, grad) for usage in usages]
    exact = next((reading for reading in readings if reading.defined and not reading.untried), None)
    nearest = exact or min(readings, key=lambda match: (len(match.untried), match.usage.op.random))
    declared = nearest.usage.op
    if grad and (declared.random or not declared.grad):
        raise Unsupported(f"the gradient of {declared.name} has no truth to be compared with")
    if grad and (why := nearest.usage.without_gradient(nearest.made)):
        raise Unsupported(why)

    def drawn(grad: bool) -> Sample:
        random = np.random.default_rng([pool.settings.seed, zlib.crc32("".join(line.text.lower().split()).encode())])
        return values.draw(f"line {line.number}", nearest.made, nearest.usage, dtype, random, grad)

    forward = drawn(grad=False)
    sample = drawn(grad=True) if grad else forward
    if grad and not any(array.grad for array in sample.arrays):
        raise Unsupported("none of its tensors takes a gradient")
    with contextlib.suppress(WorkerCrash):  # the run itself will show that
        size = pool.reference().call(f"{_WORKER}:output_elements", api=line.api, sample=packed(declared, forward))
        _require_small("outputs", size, pool)
    by_definition = exact and not (grad and memory.too_many_slopes(declared, made))
    candidates = [nearest.usage.adapted(memory.definition(declared))] if by_definition else []
    writes = in_place(line.api) or _WRITING & nearest.usage.signature.chosen(made.args, made.kwargs).keys()
    for op in (*candidates, replace(declared, truth=None, holds=None, composite=True)):  # its steps are not known
        op = _as_called(op, line.api, nearest.run, bool(writes))
        trial = check.op_check(op).trial(pool)
        if _has_truth(trial, forward) and (not grad or _has_truth(trial, sample)):
            return op, sample
    raise Unsupported("neither a definition nor the CPU in float64 gives a truth for these arguments")


def _as_called(op: Op, api: str, run: str | None, writes: bool) -> Op:
    return replace(
        op,
        api=api,
        run=run,
        kernel=op.kernels,
        mutates=op.mutates or writes,
        holds=None if op.random else op.holds,  # a test of a distribution needs the catalogue's own inputs
    )


def _has_truth(trial: Trial, sample: Sample) -> bool:
    """One of another shape or dtype than the CPU's result has misread the arguments."""
    record = Record(trial.call(sample), trial.reference.truth_of_unusual(trial.call(sample)))
    expected, (cpu,) = record.expected, LiveCpu(trial.pool).nearest([record], trial.cpu_mode)
    if cpu.raised and not (expected and sample.empty):
        raise Unsupported(f"Paddle's CPU refuses it: {cpu.raised}")
    if cpu.values is None or not expected:
        return bool(expected)
    return [(want.value.shape, want.dtype) for want in expected] == [
        (value.shape, value.dtype.name) for value in cpu.values
    ]


def _require_one_dtype(op: Op, tensors: Sequence[Listed]) -> None:
    """Paddle hands a product's kernel its operands as they are, and what it makes of two dtypes is not defined."""
    if (
        op.api.rpartition(".")[2] in _OF_ONE_DTYPE
        and len({tensor.dtype for tensor in tensors if tensor.dtype in FLOATS}) > 1
    ):
        raise Unsupported("its operands differ in dtype, as they may only under AMP, which casts them first")


def _require_valid_shapes(trial: Trial, sample: Sample) -> None:
    """Paddle checks shapes only once it has found a kernel. So where the CPU has none, only the device can tell."""
    (cpu,) = LiveCpu(trial.pool).nearest([Record(trial.call(sample), [])], trial.cpu_mode)
    if cpu.unsupported and trial.target.backend.driver == "paddle":
        request = {"function": function_of(trial.op), "sample": packed(trial.op, sample)}
        with contextlib.suppress(WorkerCrash):
            if why := trial.pool.worker(trial.target).call(f"{_WORKER}:refused_shapes", **request):
                raise Unsupported(f"Paddle refuses it on any device: {why}")


def _require_small(what: str, elements: int, pool: WorkerPool) -> None:
    if elements > (limit := pool.settings.cases_limit):
        raise Unsupported(f"its {what} have {elements:,} elements, past the limit of {limit:,} (--parity-cases-limit)")


@lru_cache(maxsize=64)
def _signature(api: str, pool: WorkerPool) -> Signature:
    return Signature(**pool.reference().call(f"{_WORKER}:signature", api=api))
