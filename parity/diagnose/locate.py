"""Finding the kernels that are wrong on their own, among those that a failing check launched.

Each op is run alone on inputs that the reference made, so no kernel is blamed for an error that it received.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parity.backends.base import Backend, Target
from parity.calls.answers import function_of, packed
from parity.calls.reference import in_float32
from parity.cases.kernels import in_dtype, main_launch, op_of, sample_of
from parity.cases.op import Op
from parity.cases.ops import by_kernel, catalogue
from parity.cases.samples import Sample
from parity.checks.ops.audit import WrongCall
from parity.checks.ops.check import REPEATS, OpCheck
from parity.checks.ops.trial import Trial
from parity.checks.training.ops import RECORD
from parity.diagnose.evidence import witnesses
from parity.diagnose.symptoms import Symptom, by_symptom, symptom_of
from parity.protocol.recording import Observation
from parity.protocol.training import Job
from parity.runner.pool import WorkerPool
from parity.runner.process import WorkerError
from parity.vocabulary import FLOATS, HALVES, compute_dtype, split_kernel

Launched = Mapping[str, Sequence[str]]  # dtypes by kernel

TO_HOST = catalogue()["memcpy_d2h"]
_IN_PLACE = ("add", "multiply", "subtract", "abs", "scale", "logical_not", "equal")


@dataclass(frozen=True)
class Culprit:
    kernel: str
    trial: Trial  # its wrong samples
    layer: str = ""

    @classmethod
    def of_call(cls, call: WrongCall) -> Culprit:
        return cls(call.kernel, call.trial, call.seen.site.layer)

    @property
    def backend(self) -> Backend:
        return self.trial.target.backend

    @property
    def symptom(self) -> Symptom:
        return symptom_of(self.trial.wrong[0])

    @property
    def on_ordinary_inputs(self) -> bool:
        """Whether it is wrong on inputs such as a healthy model gives it."""
        return any(not record.sample.is_edge for record in self.trial.wrong)


class Locator:
    """Finds the kernels that are wrong when run alone.

    With `repeats_graphs`, it also looks for faults that come now and then in graph modes, which is slow.
    """

    def __init__(self, pool: WorkerPool, repeats_graphs: bool = False) -> None:
        self._pool = pool
        self._alone: dict[tuple[Backend, str, str, str], list[Culprit]] = {}
        self._repeats_graphs = repeats_graphs

    def alone(self, backend: Backend, kernel: str, dtype: str, mode: str) -> list[Culprit]:
        """The kernel under the catalogue's most direct check of it, once for each way in which that finds it wrong."""
        if not self._pool.has_reference:  # with no reference, the CPU's own faults would be blamed on the device
            return []
        key = backend, kernel, dtype, mode
        if key not in self._alone:
            quick = replace(self._pool.settings, level="quick", sample=None)
            checks = direct_checks(kernel, Target(backend, mode, dtype))
            trials = (self._run(check, list(check.samples(quick))) for check in checks)
            wrong = self._written_back(backend, dtype) if kernel == "strided_copy" else _first_wrong(trials)
            self._alone[key] = [Culprit(kernel, alike) for alike in by_symptom(wrong).values()] if wrong else []
        return self._alone[key]

    def run_alone(self, backend: Backend, launched: Launched, mode: str | None = None) -> list[Culprit]:
        """The launched kernels that fail their own checks. The default mode is eager, if the backend has it."""
        mode = mode or ("eager" if "eager" in backend.modes else "static")
        pairs = ((kernel, dtype) for kernel, dtypes in launched.items() for dtype in dtypes)
        return [culprit for kernel, dtype in pairs for culprit in self.alone(backend, kernel, dtype, mode)]

    def transfers(self, target: Target) -> list[Culprit]:
        """The faults of the copy that ends every graph. No placement lists it, and its damage shows elsewhere."""
        backend, dtype = target.backend, compute_dtype(target.precision)
        copies = target.mode != "eager" and backend.device != "cpu" and "eager" in backend.modes
        if copies and dtype in self._pool.facts(backend).kernels.get(TO_HOST.name, ()):
            return self.alone(backend, TO_HOST.name, dtype, "eager")
        return []

    def in_model(self, backend: Backend, launched: Launched, job: Job, at: tuple[int, Any]) -> list[Culprit]:
        """The kernels that are wrong on the model's own calls at a step, in the order in which training runs them."""
        if "eager" not in backend.modes:
            return []
        return self._replayed(backend, launched, self._pool.reference().call(RECORD, job=job, step=at[0], state=at[1]))

    def in_op(self, trial: Trial) -> list[Culprit]:
        """The kernels that are wrong on the calls that make up an op's first wrong sample."""
        backend, sample = trial.target.backend, trial.wrong[0].sample
        if "eager" not in backend.modes or not self._pool.has_reference or sample.not_on_cpu or sample.aliasing:
            return []
        call = packed(trial.op, in_float32(sample) if sample.dtype in HALVES else sample)
        try:
            calls = self._pool.reference().call(f"{RECORD}_op", function=function_of(trial.op), sample=call)
        except WorkerError:
            return []
        return self._replayed(backend, {"": [sample.dtype]}, calls)

    def _replayed(self, backend: Backend, launched: Launched, calls: Sequence[Observation]) -> list[Culprit]:
        passes = [*((call, False) for call in calls), *((call, True) for call in reversed(calls))]
        return [culprit for call, grad in passes for culprit in self._replay(backend, launched, call, grad)]

    def _replay(self, backend: Backend, launched: Launched, call: Observation, grad: bool) -> Iterator[Culprit]:
        if not call.repeatable or (grad and not any(array.grad for array in call.arrays)):
            return
        used = launched.get(main_launch(call).kernel) or [dtype for dtypes in launched.values() for dtype in dtypes]
        for dtype in (dtype for dtype in FLOATS if dtype in used):
            replayed = in_dtype(call, dtype, grad)
            op, sample = replace(op_of(replayed, by_definition=False), mutates=True), sample_of(replayed)
            trial = self._run(_check(op, Target(backend, "eager", dtype), "grad" if grad else ""), [sample])
            ran = trial.placement.device
            if any(dtype not in launched.get(launched_kernel, [dtype]) for launched_kernel in ran):
                continue  # the model never ran this call in that dtype
            if any(record.answer.values is None or any(witnesses(record)) for record in trial.wrong):
                # Of a call that is several kernels, those that are wrong alone; or else the call's own.
                parts = self.run_alone(backend, ran) if len(ran) > 1 else []
                whole = Culprit(trial.kernel, trial)
                guilty = [part for part in parts if part.on_ordinary_inputs] or [whole]
                yield from (replace(culprit, layer=call.site.layer) for culprit in guilty)

    def _written_back(self, backend: Backend, dtype: str) -> Trial | None:
        """No API calls `strided_copy` alone. It is all that an in-place call on a slice has over one on a copy."""
        registered = self._pool.facts(backend).kernels
        for op in (catalogue()[name] for name in _IN_PLACE if dtype in registered.get(name, ())):
            if dtype not in op.dtypes or "eager" not in backend.modes:
                continue
            check = _check(op, Target(backend, "eager", dtype), "")
            drawn = {
                sample.name: sample
                for sample in check.samples(replace(self._pool.settings, level="quick", sample=None))
            }
            if not self._run(check, [drawn["sliced"], drawn["in-place"]]).wrong:
                return _first_wrong([self._run(check, [drawn["in-place/sliced"]])])
        return None

    def _run(self, check: OpCheck, drawn: list[Sample]) -> Trial:
        trial = check.trial(self._pool)
        if len(drawn) > 1:  # a kernel that cannot survive its typical call would cost a process for each sample
            (first := trial.empty_copy()).add(drawn[:1])
            if crashes := [record for record in first.faults() if record.answer.crashed]:
                return replace(first, wrong=crashes)
        if drawn:
            # A graph is not repeated, nor an op that writes to its inputs, so they get the first sample again instead.
            is_once = (check.op.mutates and check.op.truth) or (self._repeats_graphs and check.target.mode != "eager")
            repeats = drawn[:1] * REPEATS["quick"] if is_once else []
            trial.add([*drawn, *repeats], repeats=REPEATS["quick"])
        return replace(trial, wrong=trial.faults())


def explaining(trial: Trial, parts: Sequence[Culprit]) -> list[Culprit]:
    """The faulty parts that could make a trial's samples go wrong. Those with the same symptom are preferred."""
    at_edges, cause = all(record.sample.is_edge for record in trial.wrong), symptom_of(trial.wrong[0]).cause
    possible = [part for part in parts if at_edges or part.on_ordinary_inputs]
    alike = [part for part in possible if part.symptom.cause == cause]
    return alike or [part for part in possible if part.trial.wrong[0].answer.values is not None]


def _first_wrong(trials: Iterable[Trial]) -> Trial | None:
    return next((trial for trial in trials if trial.wrong), None)


def direct_checks(kernel: str, target: Target) -> list[OpCheck]:
    """The checks that test a kernel most directly.

    They are of the op that has its name; or else of that op's variants, such as a cast to each dtype; or else of the
    nearest op.
    """
    if kernel == TO_HOST.name:
        return [_check(TO_HOST, target, "")] if target.mode == "eager" else []
    name, variant = split_kernel(kernel)
    drawing = [op for op in catalogue().values() if op.random and op.kernels[0] == kernel]
    ops = [op for op in by_kernel().get(kernel, drawing) if target.precision in op.dtypes and target.mode in op.modes]
    variants = [op for op in ops if op.name.startswith(f"{name}.")]
    plain = [op for op in ops[:1] if op.kernels == (name,) and not op.composite and op not in variants]
    chosen = [*variants[:7], *plain] if variants and ops[0].name != name else ops[:1]
    return [_check(op, target, variant) for op in chosen if target.backend.gradients or not variant]


def _check(op: Op, target: Target, variant: str) -> OpCheck:
    return OpCheck(name=op.name, op=op, target=target, variant=variant)
