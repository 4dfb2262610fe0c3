"""Naming the cause of one kernel's fault, and making its reproducer. Each fault is examined once."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from parity.backends.base import Backend
from parity.cases.generators import samples
from parity.cases.ops import is_shipped
from parity.checks.ops.trial import Trial
from parity.diagnose import evidence, reproducer
from parity.diagnose.locate import Culprit
from parity.diagnose.shrink import SECONDS, smallest
from parity.diagnose.symptoms import by_symptom, symptom_of, with_lost_nans
from parity.judge.causes import CAUSES, UNKNOWN, name_cause
from parity.result import Action, Blame, Result, Severity

MOST_KERNELS = 5
_ONLY_AT_EDGES = [CAUSES[name] for name in ("nan_handling", "flushed_subnormals")]
_NOT_EVERY_CALL = [CAUSES[name] for name in ("varies", "state")]
# Faults that leave a NaN as it is, so that a lost one is another fault.
_SLIGHT = [CAUSES[name] for name in ("constant_factor", "truncation", "tf32", "half_precision", "half_accumulator")]


@dataclass(frozen=True)
class Examination:
    blame: Blame
    error_map: dict[str, Any] | None = None
    layer: str = ""  # of a model, in which the kernel is first wrong


class Examiner:
    def __init__(self) -> None:
        self._causes: dict[tuple[object, ...], tuple[str, str, dict[str, Any] | None]] = {}
        self._reproducers: dict[tuple[Backend, str, str], Blame] = {}

    def examined(self, result: Result, culprits: list[Culprit]) -> list[Examination]:
        """The first few kernels among these, each once."""
        listed = {
            mismatch.kernel for mismatch in result.mismatches if mismatch.known
        }  # these are not what there is to fix
        firsts: dict[str, Culprit] = {}
        for culprit in sorted(culprits, key=lambda culprit: culprit.kernel in listed):
            first = firsts.setdefault(culprit.kernel, culprit)
            firsts[culprit.kernel] = replace(first, layer=first.layer or culprit.layer)
        chosen = list(firsts.values())[:MOST_KERNELS]
        return [
            replace(examination, layer=culprit.layer) for culprit in chosen for examination in self.examine(culprit)
        ]

    def examine(self, culprit: Culprit) -> list[Examination]:
        """Examine the culprit's wrong samples, which share one symptom. They show one fault, or sometimes two."""
        first = self._examine(culprit)
        if first.blame.cause in _SLIGHT and (rest := with_lost_nans(culprit.trial)).wrong:
            return [first, self._examine(replace(culprit, trial=rest))]
        return [first]

    def describe(self, culprit: Culprit, cause: str = "") -> Examination:
        """Examine a fault with no experiment, as when there is no device at hand, or the call is right when alone."""
        trial, symptom = culprit.trial, culprit.symptom
        seen = evidence.gather(trial, culprit.kernel, on_device=False)
        pattern, why = (CAUSES[symptom.cause], "") if symptom.cause else name_cause(seen)
        why = why if not cause or pattern == UNKNOWN else f"Its error looks like {pattern}. {why}"
        blame = self._reproduced(culprit, cause or pattern, shrink=False)
        return Examination(replace(blame, evidence=why), evidence.error_map(seen.witnesses), culprit.layer)

    def _examine(self, culprit: Culprit) -> Examination:
        trial, backend, symptom = culprit.trial, culprit.trial.target.backend, symptom_of(culprit.trial.wrong[0])
        key = backend, culprit.kernel, symptom, trial.target.precision, culprit.on_ordinary_inputs
        if key not in self._causes:
            if symptom.cause:
                self._causes[key] = CAUSES[symptom.cause], trial.wrong[0].mismatches[0].note.partition("\n")[0], None
            else:
                gathered = evidence.gather(_with_every_sample(trial), culprit.kernel)
                self._causes[key] = (*name_cause(gathered), evidence.error_map(gathered.witnesses))
        cause, why, error_map = self._causes[key]
        severity = Severity.from_edges([cause in _ONLY_AT_EDGES or not culprit.on_ordinary_inputs])
        blame = replace(self._reproduced(culprit, cause), evidence=why, severity=severity, numbers=symptom.numbers)
        return Examination(blame, error_map)

    def _reproduced(self, culprit: Culprit, cause: str, shrink: bool = True) -> Blame:
        trial, backend = culprit.trial, culprit.trial.target.backend
        key, settings, varies = (backend, culprit.kernel, cause), trial.pool.settings, cause in _NOT_EVERY_CALL
        if key not in self._reproducers:
            # Only the reference can tell that a shrunk call is still valid; and each try may cost a real process.
            costly = not backend.forkable and any(
                record.answer.crashed or record.answer.sticky for record in trial.wrong
            )
            example = smallest(trial, varies, SECONDS if shrink and trial.pool.has_reference and not costly else 0)
            title = f"{culprit.kernel} on {backend.label}{' (simulated)' * backend.simulated}; cause: {cause}"
            script = reproducer.script(trial, example, title, varies, cause == CAUSES["unwritten"])
            is_another = any(reproducer[:2] == key[:2] for reproducer in self._reproducers)
            name = re.sub(r"\W+", "_", f"{culprit.kernel}_{backend.label}" + (f"_{cause}" if is_another else ""))
            repro = f"repro/{name}.py" if script and settings.report else None
            call = f"{trial.op.api}{example.sample}"
            self._reproducers[key] = Blame(Action.FIX, culprit.kernel, cause, smallest=call, script=script, repro=repro)
        return self._reproducers[key]


def _with_every_sample(trial: Trial) -> Trial:
    """A cause shows in which inputs go wrong and which do not, so the one that `--parity-sample` names cannot tell."""
    settings, first, target = trial.pool.settings, trial.wrong[0], trial.target
    if not settings.sample or not trial.pool.has_reference or settings.cases or not is_shipped(trial.op):
        return trial
    grad, second_order = first.sample.upstream is not None, first.sample.second_order
    whole = trial.empty_copy()
    whole.add(list(samples(trial.op, target.precision, "quick", settings.seed, grad, target.mode, None, second_order)))
    return by_symptom(replace(whole, wrong=whole.faults())).get(symptom_of(first), trial)
