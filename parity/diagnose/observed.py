"""From the calls that went wrong inside a model's run to the kernels that need mending."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.cases.samples import Array, Sample
from parity.checks.ops.audit import Audit, WrongCall
from parity.checks.ops.check import REPEATS
from parity.checks.ops.trial import Trial
from parity.checks.training.ops import OpsOfRun
from parity.diagnose.examination import MOST_KERNELS, Examination, Examiner
from parity.diagnose.leniency import Leniency
from parity.diagnose.locate import Culprit, Locator
from parity.diagnose.root_cause import RootCauses
from parity.judge.causes import CAUSES
from parity.protocol.recording import CUSTOM
from parity.result import Result, Severity

_LARGEST_RETRIED = 1 << 21  # elements of a call at its full size


class Retrial:
    def __init__(self, locator: Locator, causes: RootCauses, leniency: Leniency, examiner: Examiner) -> None:
        self._locator, self._causes, self._leniency, self._examiner = locator, causes, leniency, examiner

    def of_run(self, result: Result, ops: OpsOfRun) -> list[Examination]:
        """Examine each kernel that went wrong, in the order of running."""
        kernels = list(dict.fromkeys(record.kernel for record in ops.wrong))[:MOST_KERNELS]
        by_kernel = ([record for record in ops.wrong if record.kernel == kernel] for kernel in kernels)
        return [examination for calls in by_kernel for examination in self.of_calls(result, calls, ops)]

    def of_calls(self, result: Result, calls: list[WrongCall], audit: Audit) -> list[Examination]:
        """Examine one kernel's wrong calls in a model's run."""
        if calls[0].seen.name == CUSTOM:  # only the model's own process can call it
            return [self._examiner.describe(Culprit.of_call(calls[0]))]
        explained = [self._leniency.explain(call.trial) for call in calls]
        still = [call for call, (_, lenient) in zip(calls, explained, strict=True) if lenient.wrong]
        if not still:
            return [Examination(replace(blame, severity=Severity.ORDINARY)) for blame in explained[0][0]]
        culprits = self._culprits(still)
        # A gradient kernel is handed what the forward one saved, and what another may have overwritten.
        forward = calls[0].kernel.removesuffix("_grad")
        earlier = audit.wrong[: [record is calls[0] for record in audit.wrong].index(True)]
        handing = [record for record in earlier if record.kernel == forward or (record.seen.changed and not culprits)]
        if handing and forward != calls[0].kernel:
            return self.of_calls(result, handing[:1], audit)
        examinations = self._examiner.examined(result, culprits) or [
            self._examiner.describe(Culprit.of_call(still[0]), CAUSES["state"])
        ]
        return [
            replace(examination, blame=replace(examination.blame, severity=Severity.ORDINARY))
            for examination in examinations
        ]

    def _culprits(self, calls: Sequence[WrongCall]) -> list[Culprit]:
        """The culprits behind one kernel's wrong calls. There are none if it is right whenever it runs alone."""
        first, backend = calls[0], calls[0].trial.target.backend
        launched = {launch.kernel: [launch.dtype] for launch in first.seen.launches}
        # The catalogue's samples say more of the cause than a model's do.
        faulty = [culprit for culprit in self._locator.run_alone(backend, launched) if culprit.on_ordinary_inputs]
        if not faulty and first.seen.repeatable:
            samples = [call.trial.wrong[0].sample for call in calls]
            retried = (_retried(first.trial, retried) for retried in (samples[:1], _at_full_size(first)))
            faulty = [Culprit(first.kernel, trial) for trial in retried if trial.wrong][:1]
        layer = first.seen.site.layer
        return [replace(root, layer=layer) for culprit in faulty for root in self._causes.confirm(culprit)]


def _retried(trial: Trial, samples: Sequence[Sample]) -> Trial:
    retrial = trial.empty_copy()
    if samples:
        retrial.add(samples, REPEATS["quick"])
    return retrial


def _at_full_size(call: WrongCall) -> list[Sample]:
    """A large call was judged on a slice, and the kernel may be wrong only past a size."""
    sample, shapes = call.trial.wrong[0].sample, iter(call.seen.whole_shapes)
    sizes = [int(np.prod(shape)) for shape in call.seen.whole_shapes]
    if not sample.size < max(sizes, default=0) <= _LARGEST_RETRIED or "depthwise" in call.kernel:
        return []

    def grown(array: Array) -> Array:
        return replace(array, data=np.resize(array.data, next(shapes)))

    return [sample.with_arrays(grown)]
