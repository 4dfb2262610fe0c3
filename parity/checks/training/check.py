"""Training on a device while the reference checks each step, then the verdict on the whole run."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from parity.backends.base import Backend, Target
from parity.backends.cpu import REFERENCE
from parity.cases.training import Workload
from parity.checks.base import Check
from parity.checks.training import ipu, ranks
from parity.checks.training.curves import FreeRuns
from parity.checks.training.history import WARM_UP, History
from parity.checks.training.job import SESSION, prepare, samples_per_step
from parity.errors import ParityError, Unavailable, Unsupported, UsageError
from parity.judge.arithmetic import Arithmetic
from parity.judge.training import band, proof, resume
from parity.judge.training.ledger import Ledger, distance
from parity.judge.training.lockstep import Lockstep
from parity.judge.training.rounding import Rounding, Tolerance, format_of
from parity.result import Outcome, Placement, Verdict
from parity.runner.lab import Lab
from parity.settings import Settings

PADDLE_RULE = Tolerance(rtol=1e-5, atol=0.01)  # what Paddle's own IPU test asks of a loss curve


@dataclass(frozen=True, kw_only=True)
class TrainingCheck(Check):
    workload: Workload
    tolerance: Tolerance | None = None
    saver: Backend | None = None  # where the steps before the reload run, if not on the target
    loader: Backend | None = None  # and those after it
    brief: bool = False  # it has no curve to judge, and is not worth a process of its own

    def run(self, lab: Lab) -> Outcome:
        return Trial(self, lab).outcome()

    def legs(self) -> list[tuple[Backend, int, int]]:
        """The backend, first step and end of each process."""
        backend, steps, reload = self.target.backend, self.workload.steps, self.workload.resume_at
        if reload is None:
            return [(backend, 0, steps)]
        return [(self.saver or backend, 0, reload), (self.loader or backend, reload, steps)]


class Trial:
    """One run of a check. `suspect` is the first wrong step and the device's state before it; `job` has the rest."""

    def __init__(self, check: TrainingCheck, lab: Lab) -> None:
        self._check, self._lab = check, lab
        self.job = prepare(check.workload, check.target, lab)
        self.suspect: tuple[int, dict[str, Any]] | None = None
        begun = lab.reference().call(f"{SESSION}:begin", job=self.job)
        self._notes: list[str] = []
        if begun["obstacle"]:
            if check.target.precision == "float64":
                raise Unsupported(f"the model cannot run in float64: {_first_line(begun['obstacle'])}")
            self._notes.append(f"judged against float32, since float64 raised {_first_line(begun['obstacle'])}")
        if begun["searches"]:
            self._notes.append("this optimizer's updates are judged only through the loss curve")
        self._truth = "float32" if begun["obstacle"] else "float64"
        arithmetic = _arithmetic(self.job, check.target, lab.settings)
        if str(arithmetic):
            self._notes.append(f"the budgets allow for: {arithmetic}")
        self._rounding = Rounding.of(check.target.precision, arithmetic)
        self._ledger = Ledger()
        self._lockstep = Lockstep(
            self._reference, self._ledger, self._rounding, check.tolerance, self.job["scaler"], not begun["searches"]
        )
        self._history = History(samples_per_step(self.job))
        self._placement = Placement()
        self._afresh_at: int | None = None
        self._unstopped: dict[str, Any] | None = None

    def outcome(self) -> Outcome:
        with tempfile.TemporaryDirectory(dir=self._lab.scratch) as folder:
            for backend, start, stop in self._check.legs():
                try:
                    self._train(backend, start, stop, folder)
                except (Unavailable, Unsupported, UsageError):
                    raise
                except ParityError as error:  # the device wrote a checkpoint that cannot be read
                    return Outcome(Verdict.FAIL, str(error), placement=self._placement)
        details = {} if self._check.brief else self._run_freely()
        verdict, message = self._verdict()
        if self._lockstep.inferred:
            self._notes.append("this device shows no gradients: they are inferred from its optimizer's state")
        ledger, notes = self._ledger, list(dict.fromkeys(self._notes))
        mismatches = ledger.mismatches or self._lockstep.inherited
        outcome = Outcome(verdict, message, mismatches, ledger.ratio, self._placement, notes=notes, details=details)
        return replace(outcome, trial=self) if verdict.failed else outcome

    def _train(self, backend: Backend, start: int, stop: int, folder: str) -> None:
        under_test = backend == self._check.target.backend
        files = {"load": folder if start else None, "save": folder if stop < self.job["steps"] else None}
        reuse = self._check.brief and self.job["mode"] == "eager"
        span: dict[str, Any] = {"start": start, "stop": stop, **files}
        with ranks.training(self._lab, backend, self.job, self._ledger, reuse=reuse, **span) as records:
            self._open(start, next(records))
            for step, record in zip(range(start, stop), records, strict=False):
                if step == start and under_test:
                    self._placement |= Placement.of(record["placement"])
                if step == start and self._unstopped and not (self._check.saver or self._check.loader):
                    resume.compare_draws(self._ledger, step, self._unstopped["draws"], record["draws"])
                self._judge(step, record)
                self._history.add(record, timed=under_test and step >= start + WARM_UP)
            (closing,) = records
        self._unstopped = closing["next"] if backend.driver != "ipu" else None  # an IPU's generator cannot be saved
        self._notes += closing["notes"]

    def _open(self, step: int, opening: dict[str, Any]) -> None:
        saved = self._lockstep.state
        if step and not opening["restores_optimizer"]:
            self._afresh_at = step
            self._notes.append("this path cannot restore the optimizer's state, so the reference restarts its own too")
            saved = {key: value for key, value in saved.items() if key.startswith(("param/", "buffer/"))}
        resume.compare_states(self._ledger, step, saved, opening["state"])
        for key in opening["lost"]:
            self._ledger.wrong(step, key, "it was loaded, but state_dict() straight afterwards leaves it out")
        self._lockstep.hold(opening["state"], afresh=self._afresh_at == step)

    def _judge(self, step: int, record: dict[str, Any]) -> None:
        before = self._lockstep.state
        self._lockstep.step(step, record)
        if record.get("evaluation"):
            self._history.metrics.append(
                {"step": step, "device": self._lockstep.evaluation(step, record["evaluation"])}
            )
        if self._ledger.mismatches and not self.suspect:
            self.suspect = step, before

    def _run_freely(self) -> dict[str, Any]:
        """Judge the whole curve, and give the result's details."""
        lockstep, history, tolerance = self._lockstep, self._history, self._check.tolerance
        paddle = self._lab.facts(REFERENCE)
        runs = FreeRuns(self._reference, paddle, self.job, skipped=lockstep.skipped, afresh_at=self._afresh_at)
        shown, exact = np.array(history.losses), runs.exact()
        truth = exact["losses"]
        # After a wrong step, the curve has no more to say.
        judged = lockstep.judging and not (self._ledger.mismatches or lockstep.inherited)
        rounding = replace(self._rounding, loss_scale=min(history.series.get("scaler/scale", [1.0])))
        stored = {key: format_of(lockstep.state.get(_master(key), value)) for key, value in lockstep.state.items()}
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
            "metrics": [{**row, "reference": own} for row, own in zip(history.metrics, exact["metrics"], strict=False)],
            "timing": history.timing(),
            "paddle_rule": {**vars(PADDLE_RULE), **rule},
            "truth": self._truth,
            "gradients": "inferred" if lockstep.inferred else "read",
        }

    def _verdict(self) -> tuple[Verdict, str]:
        if self._ledger.mismatches:
            return Verdict.FAIL, str(self._ledger.mismatches[0])
        if inherited := self._lockstep.inherited:
            target = self._check.target
            own = target.backend.name == "cpu" and target.mode == "eager"
            return Verdict.FAIL if own else Verdict.INHERITED, f"Paddle's CPU kernels give the same: {inherited[0]}"
        if shortfall := proof.shortfall(self._placement, self._check.target.precision):
            return shortfall
        if self._lockstep.out_of_range:
            return Verdict.INCONCLUSIVE, self._lockstep.out_of_range
        if len(self._lockstep.skipped) == self.job["steps"]:
            return Verdict.INCONCLUSIVE, "every step overflowed and was skipped; lower the loss scale"
        if unresolved := self._ledger.unresolved:
            return Verdict.INCONCLUSIVE, f"the budget is so wide that zeros would pass for {', '.join(unresolved)}"
        return Verdict.PASS, ""

    def _reference(self, method: str, /, **arguments: Any) -> Any:
        return self._lab.reference().call(f"{SESSION}:call", method=method, arguments=arguments)


def _arithmetic(job: dict[str, Any], target: Target, settings: Settings) -> Arithmetic:
    """A model's kernels share one budget, so what is declared for any kernel is allowed to all."""
    declarations = () if target.backend.name == "cpu" else settings.arithmetic
    declared = Arithmetic.declared([each.rpartition(":")[2] for each in declarations], [])
    half_partials = declared.half_partials or ipu.has_half_partials(job, target)
    return replace(declared, tf32=declared.tf32 or target.backend.tf32, half_partials=half_partials)


def _master(key: str) -> str:
    return key.replace("param/", "master/", 1)


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:200]
