"""Training on a device while the reference checks each step, and then the whole curve."""

from __future__ import annotations

import math
import tempfile
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.backends.base import Backend, Target
from parity.backends.cpu import REFERENCE
from parity.calls.summary import extremes
from parity.cases.training import Workload, is_shipped, is_stock
from parity.checks.base import INTERRUPTIONS, Check, interrupted
from parity.checks.collectives.joining import Joined
from parity.checks.fallback import missing_for_crash, missing_for_error, missing_for_state
from parity.checks.training import ipu, ranks, statements
from parity.checks.training.curves import FreeRuns
from parity.checks.training.history import WARM_UP, History
from parity.checks.training.job import TRAINER, prepare, samples_per_step
from parity.checks.training.ops import RECORD, OpsOfRun
from parity.errors import BadCheckpoint, Unsupported
from parity.families import BOOKKEEPING
from parity.judge.arithmetic import Arithmetic
from parity.judge.training import band, resume
from parity.judge.training.ledger import Ledger, distance
from parity.judge.training.lockstep import Lockstep
from parity.judge.training.rounding import Rounding, Tolerance, format_of
from parity.protocol.devices import Placement
from parity.protocol.training import (
    LOSS_SCALE,
    WEIGHTS,
    ReferenceInfo,
    RunStart,
    Slopes,
    StepRecord,
    WrongStatement,
    kind_of,
    master_of,
)
from parity.result import Failure, Mismatch
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError, WorkerCrash, WorkerError
from parity.settings import Settings
from parity.verdict.evidence import Evidence, OfModel
from parity.vocabulary import HALVES, abridged, compute_dtype

_MOST_SUSPECTS = 8  # each holds a copy of the model's state
_MOST_NAMED = 6
_OBSERVED_STEPS = 2  # the second is the first in which an optimizer has any history
PADDLE_RULE = Tolerance(rtol=1e-5, atol=0.01)  # what Paddle's own IPU test asks of a loss curve


@dataclass(frozen=True, kw_only=True)
class TrainingCheck(Check):
    workload: Workload
    tolerance: Tolerance | None = None
    saver: Backend | None = None  # where the steps before the reload run, if not on the target
    loader: Backend | None = None  # and those after it
    brief: bool = False  # it has no curve to judge, and is not worth a process of its own

    def run(self, pool: WorkerPool) -> Evidence:
        return TrainingTrial(self, pool).run()

    def legs(self) -> list[tuple[Backend, int, int]]:
        """The backend, first step and end of each process."""
        backend, steps, reload = self.target.backend, self.workload.steps, self.workload.resume_at
        if reload is None:
            return [(backend, 0, steps)]
        return [(self.saver or backend, 0, reload), (self.loader or backend, reload, steps)]


class TrainingTrial:
    """One run of a check. `suspects` has the device's state before each step at which a tensor first went wrong."""

    def __init__(self, check: TrainingCheck, pool: WorkerPool) -> None:
        self._check, self._pool, target = check, pool, check.target
        self.job = prepare(check.workload, target, pool)
        self.suspects: dict[int, dict[str, Any]] = {}
        reference: ReferenceInfo = pool.reference().call(f"{TRAINER}:begin", job=self.job)
        self._notes: list[str] = []
        if reference.obstacle:
            if target.precision == "float64":
                raise Unsupported(f"the model cannot run in float64: {_first_line(reference.obstacle)}")
            self._notes.append(f"judged against float32, since float64 raised {_first_line(reference.obstacle)}")
        if reference.searches:
            self._notes.append("this optimizer's updates are judged only through the loss curve")
        self._details: dict[str, Any] = {
            "loss": reference.loss,
            "truth": "float32" if reference.obstacle else "float64",
        }
        arithmetic, by_kernel = _declared(target, pool.settings)
        if ipu.has_half_partials(self.job, target):
            arithmetic = replace(arithmetic, half_partials=True)
        if allowed := [*filter(None, [str(arithmetic)]), *(f"{own} in {name}" for name, own in by_kernel.items())]:
            self._notes.append(f"the budgets allow for: {'; '.join(allowed)}")
        if not is_shipped(self.job.model):
            self._notes.append(f"the loss is {reference.loss}")
        self._rounding = Rounding.for_precision(target.precision, arithmetic, by_kernel)
        self._ledger = Ledger()
        updates = (
            []
            if reference.searches
            else [way + name.lower() for name in reference.optimizers for way in ("", "merged_")]
        )
        self._updates = updates
        is_the_cpu = (target.backend.name, target.mode) == ("cpu", "eager")
        self._lockstep = Lockstep(
            self._reference, self._ledger, self._rounding, check.tolerance, self.job.scaler, updates, is_the_cpu
        )
        self._history = History(samples_per_step(self.job))
        self._placement = Placement()
        self._step: int | None = None  # the one that the device is at
        self._reset_optimizers_at: int | None = None
        self._next_step: StepRecord | None = None
        self.ops = OpsOfRun(pool, target)
        self._collectives = Joined()
        self.wrong_statement: WrongStatement | None = None  # after which the reference's own gradient is wrong
        self._unverified: list[str] | None = None  # the kernels that were not shown right alone, if that was tried
        # A user's rule replaces every budget; and the op checks say all there is to say of the CPU on our own models.
        self._judges_ops = not check.tolerance and "eager" in target.backend.modes
        self._always_judges_ops = self._judges_ops and not (
            is_shipped(self.job.model) and (target.backend.name == "cpu" or target.mode != "eager")
        )

    def run(self) -> Evidence:
        try:
            with tempfile.TemporaryDirectory(dir=self._pool.scratch) as folder:
                for backend, start, stop in self._check.legs():
                    self._train(backend, start, stop, folder)
            self._step = None
            if not self._check.brief:
                self._details |= self._run_freely()
            self._finish_ops()
            if self._check.users_own and not is_shipped(self.job.model):
                self._check_slopes()
        except INTERRUPTIONS as error:
            return self._interrupted_by(error)
        except BadCheckpoint as error:  # it is the device that wrote it
            self._ledger.mismatches.append(Mismatch("", step=self._step, note=str(error), failure=Failure.EXCEPTION))
        return self._evidence()

    def _finish_ops(self) -> None:
        vague = self._ledger.unresolved and not self._ledger.mismatches
        if not self.ops.steps and (self._always_judges_ops or (vague and self._judges_ops)):
            calls = self._pool.reference().call(RECORD, job=self.job, step=0, state={})
            self.ops.replay(calls, lambda kernel: self._placement.device.get(kernel, ()), grad=True)
        if vague and self.ops.steps:
            self._unverified = self.ops.unverified(self._placement)

    def _check_slopes(self) -> None:
        """The reference has Paddle's autograd too. An op whose own gradient is wrong has been named already."""
        if any(not mismatch.slight for mismatch in self.ops.evidence().inherited):
            return
        is_wide = self._details["truth"] == "float64"
        slopes = statements.slopes_of(self.job, self._pool) if is_wide else Slopes(None, "it cannot run in float64")
        self.wrong_statement = slopes.wrong
        if slopes.wrong:
            self._details |= statements.details_of(slopes.wrong)
        elif slopes.unchecked:
            self._notes.append(f"finite differences could not check the reference's gradient: {slopes.unchecked}")

    def _interrupted_by(self, error: Exception) -> Evidence:
        """The evidence of a run that `error` ended. If a missing kernel caused it, it is no fault of the device."""
        evidence, backend = interrupted(self._evidence(), error, self._step), self._check.target.backend
        if not isinstance(error, WorkerError) or error.in_reference or backend.device == "cpu":
            return evidence
        kernel = None
        if isinstance(error, RemoteError):
            seen = error.raised.placement or Placement()
            evidence.placement |= seen
            kernel = error.raised.missing or missing_for_error(seen, error.kernel, error.raised.message, self._updates)
        elif isinstance(error, WorkerCrash) and backend.dispatches_kernels:
            kernel = missing_for_crash(error.kernel, self._pool.facts(backend))
        if kernel:
            evidence.missing_kernel.append(replace(evidence.wrong.pop(), kernel=kernel))
        elif error.left_on_cpu:
            evidence.wrong.pop()
            evidence.not_run.append(error.left_on_cpu)
        return evidence

    def _train(self, backend: Backend, start: int, stop: int, folder: str) -> None:
        under_test = backend == self._check.target.backend
        if self.job.unbiased_variance:
            self._reference("keep_variance", unbiased=backend.name != "cpu")
        files = {"load": folder if start else None, "save": folder if stop < self.job.steps else None}
        # A real device is slow to start, and our models and Paddle's leave nothing behind in a process.
        shares = backend.reusable and not backend.forkable and is_stock(self.job.model)
        reuse = shares or (self._check.brief and self.job.mode == "eager" and not start)
        span: dict[str, Any] = {"start": start, "stop": stop, **files}
        observes = under_test and self._always_judges_ops and self.job.mode == "eager"
        job = replace(self.job, model=self._check.workload.model, observed_steps=_OBSERVED_STEPS if observes else 0)
        with ranks.training(self._pool, backend, job, self._ledger, reuse=reuse, **span) as records:
            self._check_start(start, next(records))
            self._step = start
            for step, record in zip(range(start, stop), records, strict=False):
                if under_test:
                    self._placement |= record.placement
                if step == start and self._next_step and not (self._check.saver or self._check.loader):
                    resume.compare_draws(self._ledger, step, self._next_step.draws, record.draws)
                self.ops.add(record.observed)
                self._collectives.add(record.exchanges)
                self._judge(step, record)
                self._history.add(record, timed=under_test and step >= start + WARM_UP)
                self._step = step + 1
            (run_end,) = records
        self._next_step = run_end.next_step if backend.saves_generator else None
        self._notes += run_end.notes

    def _check_start(self, step: int, start: RunStart) -> None:
        """Compare the state that a process starts from with the one that was saved, and give it to the reference."""
        saved = self._lockstep.state
        if step and not start.restores_optimizer:
            self._reset_optimizers_at = step
            self._notes.append("this path cannot restore the optimizer's state, so the reference restarts its own too")
            saved = {key: value for key, value in saved.items() if kind_of(key) in WEIGHTS}
        resume.compare_states(self._ledger, step, saved, start.state)
        for key in start.lost:
            self._ledger.wrong(step, key, "it was loaded, but state_dict() straight afterwards leaves it out")
        self._lockstep.hold(start.state, reset_optimizers=self._reset_optimizers_at == step)

    def _judge(self, step: int, record: StepRecord) -> None:
        before = self._lockstep.state
        self._lockstep.step(step, record)
        if record.evaluation:
            self._history.metrics.append({"step": step, "device": self._lockstep.evaluation(step, record.evaluation)})
        firsts = {mismatch.tensor: mismatch.step for mismatch in reversed(self._ledger.mismatches)}
        if step in firsts.values() and len(self.suspects) < _MOST_SUSPECTS:
            self.suspects[step] = before

    def _run_freely(self) -> dict[str, Any]:
        """Judge the whole curve, and give the result's details."""
        lockstep, history, tolerance = self._lockstep, self._history, self._check.tolerance
        paddle = self._pool.facts(REFERENCE)
        runs = FreeRuns(
            self._reference, paddle, self.job, skipped=lockstep.skipped, reset_optimizers_at=self._reset_optimizers_at
        )
        shown, exact = np.array(history.losses), runs.exact()
        truth = exact.losses
        # After a wrong step, the curve has no more to say.
        judged = not (lockstep.out_of_range or self._ledger.mismatches or lockstep.inherited)
        rounding = replace(self._rounding, loss_scale=min(history.series.get(LOSS_SCALE, [1.0])))
        stored = {key: format_of(lockstep.state.get(master_of(key), value)) for key, value in lockstep.state.items()}
        bits = {key: format.bits for key, format in stored.items() if format}
        if tolerance:
            reach = tolerance.budget(truth)
        else:
            reach = band.half_width(
                shown if judged else truth, truth, lambda n: runs.noisy(rounding, bits, n), rounding
            )
        errors = distance(shown, truth)
        if judged:
            step = int(np.argmax(errors > reach) if np.any(errors > reach) else np.argmax(errors - reach))
            self._ledger.compare(step, {"loss curve": errors[step]}, {"loss curve": reach[step]}, "it left the band")
        rule = {"passed": bool(np.all(errors <= PADDLE_RULE.budget(truth))), "error": errors.max()}
        return {
            "curves": {"device": shown, "reference": truth, "low": truth - reach, "high": truth + reach},
            "reload": self._check.workload.resume_at,
            "series": history.series,
            "skipped_steps": list(lockstep.skipped),
            "metrics": [{**row, "reference": own} for row, own in zip(history.metrics, exact.metrics, strict=False)],
            "timing": history.timing(),
            "paddle_rule": {**vars(PADDLE_RULE), **rule},
            "gradients": "inferred" if lockstep.inferred else "read",
        }

    def _evidence(self) -> Evidence:
        lockstep, ledger, ops = self._lockstep, self._ledger, self.ops.evidence()
        inferred = ["this device shows no gradients: they are inferred from its optimizer's state"]
        target, updates = self._check.target, self._updates
        fallback = [] if target.backend.device == "cpu" else list(self._placement.fallback)
        in_program = target.mode == "static" and target.backend.dispatches_kernels and target.backend.device != "cpu"
        if in_program and "full" not in self._pool.facts(target.backend).kernels:
            # The startup program, which no step's placement shows, then leaves the optimizer's state on the CPU.
            fallback, updates = [*fallback, "full"], [*updates, "full"]
        missing = {
            mismatch: missing_for_state(mismatch, fallback, updates, mismatch in lockstep.wrong_updates)
            for mismatch in ledger.first_and_worst
        }
        of_collectives = [mismatch for *_, joined in self._collectives.evidence() for mismatch in joined.wrong]
        return Evidence(
            right=max(
                lockstep.judged - len({mismatch.step for mismatch in (*ledger.mismatches, *lockstep.inherited)}), 0
            ),
            wrong=[*of_collectives, *(mismatch for mismatch, kernel in missing.items() if not kernel), *ops.wrong],
            missing_kernel=[
                *(replace(mismatch, kernel=kernel) for mismatch, kernel in missing.items() if kernel),
                *ops.missing_kernel,
            ],
            inherited=[
                *extremes(lockstep.inherited),
                *ops.inherited,
                *map(statements.as_mismatch, filter(None, [self.wrong_statement])),
            ],
            undecided=[*self._undecided(), *ops.undecided],
            placement=self._placement,
            under_test=OfModel(),
            ratio=max(ledger.ratio, ops.ratio or 0.0),
            notes=list(
                dict.fromkeys([*self._notes, *(inferred if lockstep.inferred else []), *self._notes_on_coverage()])
            ),
            details=self._details
            | ({"ops": self.ops.coverage() | {"not_judged": self.ops.unjudged()}} if self.ops.steps else {}),
            trial=self,
        )

    def _undecided(self) -> list[str]:
        """The reasons why a wrong answer might have passed."""
        lockstep, ledger = self._lockstep, self._ledger
        if any(mismatch.error == math.inf and mismatch.budget for mismatch in ledger.mismatches):
            return []  # the device's own NaN, like a crash, accounts for all that could not be judged after it
        if lockstep.out_of_range:
            return [lockstep.out_of_range]
        if len(lockstep.skipped) == self.job.steps:
            return ["every step overflowed and was skipped; lower the loss scale"]
        if not ledger.unresolved or self._unverified == [] or self.ops.wrong:
            return []
        return [f"the budget is so wide that zeros would pass for {abridged(ledger.unresolved, _MOST_NAMED)}"]

    def _notes_on_coverage(self) -> list[str]:
        """What was verified where the whole model could not decide, and what to try if nothing did."""
        if self._ledger.mismatches or self.ops.wrong or not (self._ledger.unresolved or self._undecided()):
            return []
        whole = f"the whole model is within its budgets at {self._lockstep.judged} of {self.job.steps} steps"
        verified = f"verified: {self.ops.verified()}, and {whole}" if self.ops.steps else f"verified: {whole}"
        if not self._undecided():
            return [f"the model is too deep for its own budgets to decide, so its ops did; {verified}"]
        if self._lockstep.out_of_range or self._lockstep.skipped:
            return [verified, "to try: a lower loss scale or learning rate, smaller inputs, or bfloat16"]
        kernels = self._unverified or [kernel for kernel in self._placement.device if not BOOKKEEPING.fullmatch(kernel)]
        return [verified, f"to try: check the rest alone, with --parity-op {','.join(kernels)}"]

    def _reference(self, method: str, /, **arguments: Any) -> Any:
        return self._pool.reference().call(f"{TRAINER}:call", method=method, arguments=arguments)


def _declared(target: Target, settings: Settings) -> tuple[Arithmetic, dict[str, Arithmetic]]:
    """What is declared for the whole device, and what for the kernels that match each pattern."""
    declarations, dtypes = target.backend.declarations(settings), dtypes_of(target)
    return Arithmetic.declared(declarations, dtypes=dtypes), Arithmetic.by_kernel(declarations, dtypes)


def rounding_of(target: Target, settings: Settings) -> Rounding:
    """The rounding that the declarations allow, in a run that has no options of its own."""
    return Rounding.for_precision(target.precision, *_declared(target, settings))


def dtypes_of(target: Target) -> list[str]:
    """A half-precision run computes in float32 too."""
    dtype = compute_dtype(target.precision)
    return [dtype, "float32"] if dtype in HALVES else [dtype]


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:200]
