"""Working out everything that op checks would ask of the definitions and of the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.backends.base import Backend, Target
from parity.backends.cpu import cpu
from parity.backends.ipu import ipu
from parity.bundles.folder import key_of
from parity.bundles.records import Record
from parity.cases.samples import Sample
from parity.checks.ops.answers import Answer
from parity.checks.ops.check import OpCheck, batches
from parity.checks.ops.findings import examine
from parity.checks.ops.plan import plan_ops
from parity.checks.ops.trial import Suspect, Trial
from parity.checks.selection import Selection
from parity.errors import Unsupported
from parity.runner.lab import Lab
from parity.runner.process import WorkerLost
from parity.settings import Settings

_ANY_DEVICE = Backend("device", "device")


def planned(settings: Settings) -> list[OpCheck]:
    """What a run with these settings would check. The device need not be here, as only its sort matters."""
    sorts = {"cpu": [cpu(settings)], "ipu": [ipu(settings)]}
    others = [_ANY_DEVICE, replace(_ANY_DEVICE, tf32=settings.tf32)]
    backends = [backend for name in settings.devices or [""] for backend in sorts.get(name.lower(), others)]
    return list({key_of(check, settings): check for check in plan_ops(Selection(settings, backends))}.values())


def record(check: OpCheck, lab: Lab) -> list[Record]:
    return [each for batch in batches(check.samples(lab.settings)) for each in _records(check, lab, batch)]


def _records(check: OpCheck, lab: Lab, batch: Sequence[Sample]) -> Iterator[Record]:
    trial = check.trial(lab)
    with lab.case():
        expectations = [trial.expect(sample) for sample in batch]
    suspects = [
        Suspect(x, y if isinstance(y, list) else [], Answer(), []) for x, y in zip(batch, expectations, strict=True)
    ]
    # A device is compared with the CPU in its own mode, and the cpu backend's graphs with its eager mode.
    modes = dict.fromkeys([check.target.mode, "eager"])
    answers = {
        mode: _on_cpu(replace(trial, target=Target(_ANY_DEVICE, mode, batch[0].dtype)), suspects) for mode in modes
    }
    for i, (suspect, wanted) in enumerate(zip(suspects, expectations, strict=True)):
        wrong = {mode: each[i] for mode, each in answers.items() if not _right(trial, suspect, each[i])}
        if any(answer.values is not None for answer in wrong.values()):
            lab.reference().close()  # a wrong kernel may have written out of bounds
        yield Record(suspect.sample, wanted, wrong)


def _on_cpu(trial: Trial, suspects: list[Suspect]) -> list[Answer]:
    try:
        with trial.lab.case():
            return trial.on_cpu(suspects)
    except (WorkerLost, Unsupported) as error:
        if len(suspects) == 1:
            return [Answer(lacking=str(error))]
        return [answer for each in suspects for answer in _on_cpu(trial, [each])]


def _right(trial: Trial, suspect: Suspect, answer: Answer) -> bool:
    return (
        answer.values is not None and not examine(trial.op, suspect.sample, suspect.wanted, answer, trial.arithmetic)[1]
    )
