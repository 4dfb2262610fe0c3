"""Adding a kernel, a cause and a reproducer to each failure. Each faulty kernel is examined once."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from parity.backends.base import Backend
from parity.checks.base import Check
from parity.checks.ops.trial import Trial as OpTrial
from parity.checks.training.check import Trial as TrainingTrial
from parity.diagnose import evidence, reproducer
from parity.diagnose.locate import Culprit, Locator
from parity.diagnose.shrink import smallest
from parity.judge.causes import CAUSES, UNKNOWN, name_cause
from parity.result import Result, Verdict
from parity.runner.lab import Lab
from parity.vocabulary import compute_dtype

BEYOND_THE_KERNELS = "the graph, a fusion or the state"


@dataclass(frozen=True)
class Examination:
    cause: str
    evidence: str
    smallest: str
    script: str | None
    error_map: dict[str, Any] | None


class Doctor:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._locator = Locator(lab)
        self._examined: dict[tuple[Backend, str], Examination] = {}

    def diagnose(self, check: Check, result: Result) -> Result:
        bare = replace(result, trial=None)
        if not result.faults or result.verdict is Verdict.TIMEOUT:
            return bare
        try:
            with self._lab.case():
                return self._diagnose(check.target.backend, bare, result.trial)
        except Exception as error:  # the failure itself must be reported, whatever becomes of this
            why = f"{type(error).__name__}: {error}".partition("\n")[0]
            return replace(bare, notes=[*result.notes, f"the diagnosis did not finish: {why}"])

    def _diagnose(self, backend: Backend, result: Result, trial: object) -> Result:
        gave_numbers = result.faults[0].failure.has_result
        if isinstance(trial, OpTrial) and (faulty := _with_faults_alone(trial, result)).wrong:
            culprits = self._behind_op(backend, result, faulty)
        elif isinstance(trial, TrainingTrial) and gave_numbers:
            culprits = self._behind_training(backend, result, trial)
        else:  # it crashed or raised, and the worker's log may have named the kernel
            culprits = self._locator.among(
                backend, {result.kernel: [compute_dtype(result.precision)]} if result.kernel else {}
            )
        if not culprits:
            return _acquitted(result, backend) if isinstance(trial, TrainingTrial) and gave_numbers else result
        listed = {each.kernel for each in result.mismatches if each.known}  # these are not what there is to mend
        culprits = sorted(_without_echoes(culprits), key=lambda each: each.kernel in listed)
        kernels = list(dict.fromkeys(each.kernel for each in culprits))
        found = [self._examine(backend, next(each for each in culprits if each.kernel == name)) for name in kernels[:5]]
        layer = next((each.layer for each in culprits if each.kernel == kernels[0] and each.layer), None)
        step = next((each.step for each in result.faults if each.step is not None), None)
        notes = [f"first wrong in the layer {layer}"] * bool(layer)
        notes += [f"also wrong on its own: {name} ({each.cause})" for name, each in zip(kernels, found, strict=False)][
            1:
        ]
        if result.kind == "op" and result.mode != "eager" and culprits[0].trial.target.mode == result.mode:
            notes += [f"it is right in eager mode, so look at {BEYOND_THE_KERNELS}"] * ("eager" in backend.modes)
        details = {**result.details, "diagnosis": {**vars(found[0]), "kernels": kernels, "layer": layer, "step": step}}
        name = re.sub(r"\W+", "_", f"{kernels[0]}_{backend.label}")
        repro = f"repro/{name}.py" if found[0].script and self._lab.settings.report else None
        notes = [*result.notes, *notes]
        return replace(result, kernel=kernels[0], cause=found[0].cause, repro=repro, notes=notes, details=details)

    def _behind_op(self, backend: Backend, result: Result, trial: OpTrial) -> list[Culprit]:
        """An op that launches other kernels than its own may only have passed their errors on."""
        kernel = result.kernel or trial.kernels[0]
        own = Culprit(kernel, trial)
        launched = {**result.placement.device}
        if kernel not in trial.kernels:  # its forward kernel, whose result the gradient started from
            launched = {kernel: [result.precision]}
        elif len(launched) == 1 and trial.target.mode == "eager":
            return [own]
        found = sorted(self._locator.among(backend, launched), key=lambda each: each.kernel != kernel)
        return [each for each in found if each.kernel == kernel or each.on_ordinary_inputs] or [own]

    def _behind_training(self, backend: Backend, result: Result, trial: TrainingTrial) -> list[Culprit]:
        launched = result.placement.device
        at = min(trial.suspects.items(), key=lambda each: each[0] != result.faults[0].step, default=(0, {}))
        replayed = self._locator.in_model(backend, launched, trial.job, at)
        catalogued = [each for each in self._locator.among(backend, launched) if each.on_ordinary_inputs]
        if not (replayed or catalogued) and result.mode != "eager" and "eager" in backend.modes:
            # In eager mode a reshape, say, is a view, and never reaches the kernel that a graph launches.
            return [each for each in self._locator.among(backend, launched, "static") if each.on_ordinary_inputs]
        # The catalogue's samples say more of the cause; the model's own calls say which kernel comes first, and where.
        by_name = {each.kernel: each for each in reversed(catalogued)}
        return [replace(by_name.get(each.kernel, each), layer=each.layer) for each in replayed] + catalogued

    def _examine(self, backend: Backend, culprit: Culprit) -> Examination:
        key = backend, culprit.kernel
        if key not in self._examined:
            trial = culprit.trial
            gathered = evidence.gather(trial)
            cause, why = name_cause(gathered)
            varies = cause == CAUSES["varies"]
            # Only the reference can tell that a shrunk call is still a valid one.
            example = smallest(trial, varies, seconds=0) if self._lab.settings.bundle else smallest(trial, varies)
            call = f"{trial.op.api}{example.sample}"
            title = f"{culprit.kernel} on {backend.label}{' (simulated)' * backend.simulated}; cause: {cause}"
            script = reproducer.script(trial, example, title, varies)
            self._examined[key] = Examination(cause, why, call, script, evidence.error_map(gathered.witnesses))
        return self._examined[key]


def _with_faults_alone(trial: OpTrial, result: Result) -> OpTrial:
    """Without the samples on which all that is wrong is known."""
    samples = {each.sample for each in result.faults}
    return replace(trial, wrong=[each for each in trial.wrong if any(x.sample in samples for x in each.found)])


def _without_echoes(culprits: list[Culprit]) -> list[Culprit]:
    """A gradient check runs the forward kernel too, and other ops may launch a faulty kernel beside their own."""
    kernels = {each.kernel for each in culprits}

    def echoes(culprit: Culprit) -> bool:
        used = {*culprit.trial.placement.device, culprit.kernel.removesuffix("_grad")}
        return bool(used & kernels - {culprit.kernel})

    return [each for each in culprits if not echoes(each)] or culprits


def _acquitted(result: Result, backend: Backend) -> Result:
    if not backend.gradients:
        why = f"Each forward op is right alone. The fault lies in a gradient, the update, {BEYOND_THE_KERNELS}."
        return replace(result, cause=UNKNOWN, details={**result.details, "diagnosis": {"evidence": why}})
    why = f"Each of the {len(result.placement.device)} kernels that it launched is right alone."
    return replace(result, cause=BEYOND_THE_KERNELS, details={**result.details, "diagnosis": {"evidence": why}})
