"""The checks of the runtime that a selection asks for, and those of the further cards."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

from parity.backends.base import Backend, Target
from parity.cases.runtime import PROBES, Probe
from parity.checks.ops.accuracy import AccuracyMeter
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import plan_ops
from parity.checks.ops.trial import Trial
from parity.checks.runtime.check import RuntimeCheck
from parity.checks.selection import Selection


def check_of(probe: Probe, backend: Backend) -> RuntimeCheck:
    return RuntimeCheck(name=probe.entry, variant=probe.variant, target=Target(backend, "eager", "uint8"), probe=probe)


def plan_runtime(selection: Selection) -> Iterator[RuntimeCheck]:
    """They move bytes, so they run whichever dtypes and modes are named."""
    for backend in (backend for backend in selection.backends if backend.has_runtime):
        yield from (check_of(probe, backend) for probe in PROBES)
        for card in selection.further_cards.get(backend, ()):
            yield from (check_of(probe, card) for probe in PROBES if not probe.between_cards)


@dataclass(frozen=True, kw_only=True)
class CardCheck(OpCheck):
    """An op check on a further card, of one sample."""

    def _try_samples(self, trial: Trial, meter: AccuracyMeter) -> None:
        trial.add(self.typical(trial.pool.settings))


def plan_further_cards(selection: Selection) -> Iterator[CardCheck]:
    """The checks that stand for the device's kernels at the smoke level, on each card that the others leave out."""
    settings = selection.settings
    if settings.bundle or settings.cases:
        return
    for backend, cards in selection.further_cards.items():
        for card in cards:
            alone = Selection(replace(settings, level="smoke", sample=None), [card], {card: selection.kernels[backend]})
            for check in plan_ops(alone):
                yield CardCheck(**{field.name: getattr(check, field.name) for field in fields(check)})
