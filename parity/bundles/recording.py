"""Working out everything that op checks would ask of the definitions and of the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from parity.backends.base import Backend, Target
from parity.bundles.folder import key_of
from parity.bundles.records import IN_FLOAT32, Record
from parity.cases.samples import Sample
from parity.checks.ops.check import OpCheck, batches
from parity.checks.ops.plan import plan_ops
from parity.checks.ops.trial import Suspect
from parity.checks.selection import Selection
from parity.errors import Unsupported
from parity.protocol import Answer
from parity.runner.discovery import as_declared
from parity.runner.lab import Lab
from parity.runner.process import WorkerLost
from parity.settings import Settings
from parity.vocabulary import HALVES

_ANY_DEVICE = Backend("device", "device")


def planned(settings: Settings) -> list[OpCheck]:
    """What a run with these settings would check. The device need not be here."""
    backends = [backend for name in settings.devices or [""] for backend in _planned_as(name, settings)]
    checks = (check for check in plan_ops(Selection(settings, backends)) if not check.target.lacks)
    return list({key_of(check, settings): check for check in checks}.values())


def _planned_as(device: str, settings: Settings) -> list[Backend]:
    """All devices get the same checks, except the CPU and those that compile whole programs."""
    backend = as_declared(device.lower(), settings)
    if backend.name == "cpu" or not backend.dispatches_kernels:
        return [backend]
    return [_ANY_DEVICE, replace(_ANY_DEVICE, tf32=settings.tf32)]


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
    askers = {mode: replace(trial, target=Target(_ANY_DEVICE, mode, batch[0].dtype)) for mode in modes}
    answers = {mode: _asked(lab, asker.on_cpu, suspects) for mode, asker in askers.items()}
    for i, (suspect, wanted) in enumerate(zip(suspects, expectations, strict=True)):
        wrong = {mode: each[i] for mode, each in answers.items() if not trial.is_right(suspect, each[i])}
        with_values = [mode for mode, answer in wrong.items() if answer.values is not None]
        for mode in with_values if suspect.sample.dtype in HALVES else ():
            (wrong[mode + IN_FLOAT32],) = _asked(lab, askers[mode].on_cpu_in_float32, [suspect])
        if with_values:
            lab.reference().close()  # a wrong kernel may have written out of bounds
        yield Record(suspect.sample, wanted, wrong)


def _asked(lab: Lab, ask: Callable[[list[Suspect]], list[Answer]], suspects: list[Suspect]) -> list[Answer]:
    try:
        with lab.case():
            return ask(suspects)
    except (WorkerLost, Unsupported) as error:
        if len(suspects) == 1:
            return [Answer(unsupported=str(error))]
        return [answer for each in suspects for answer in _asked(lab, ask, [each])]
