"""Finding the entry of the runtime whose fault makes other checks fail, so that no kernel is blamed for it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from parity.backends.base import Backend
from parity.cases.runtime import ASYNC_COPIES, EVENTS, PAGEABLE, PROBES, SMALL, TRANSFERS, Probe
from parity.checks.base import Check, execute
from parity.checks.ops.trial import Trial
from parity.checks.runtime.check import RuntimeCheck
from parity.checks.runtime.plan import check_of
from parity.checks.training.check import TrainingCheck
from parity.result import Action, Blame, Result
from parity.runner import cards
from parity.runner.pool import WorkerPool
from parity.vocabulary import COLLECTIVE

# A plug-in's kernels copy for themselves, where no log shows it.
_OF_KERNELS = (*TRANSFERS, "memory_copy_d2d", *ASYNC_COPIES, "synchronize_stream")
_OF_EXECUTORS = (*_OF_KERNELS, *EVENTS, "set_device")  # They have threads and streams of their own, as ranks do.
_SLACK = 512  # bytes that a probe copies beside those under test


class RuntimeFaults:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._results: dict[tuple[Backend, Probe, bool], Result] = {}  # the last key is whether all sizes were tried

    def remember(self, check: RuntimeCheck, result: Result) -> None:
        for is_whole in (True, False):
            self._results[check.target.backend, check.probe, is_whole] = result

    def find_entry(self, check: Check, result: Result, may_probe: bool = True) -> Blame | None:
        """The first broken entry that the check uses, if it goes wrong at a size that the check reaches."""
        size = _bytes_of(check, result)
        for backend, probe in itertools.product(self._cards_of(check), _used_by(check)):
            if (
                backend != check.target.backend
                and probe.variant != "sizes"
                and (backend, probe, False) not in self._results
            ):
                continue  # What depends on the card is most likely a copy, and the other probes take longer.
            key = backend, probe, size > SMALL and probe.variant == "sizes"
            if key not in self._results and may_probe:
                self._results[key] = self._confirmed(probe, backend, is_whole=key[2])
            if (probed := self._results.get(key)) and probed.faults and probed.details["bytes"] <= size + _SLACK:
                blame = self.find_entry(check_of(probe, backend), probed, may_probe) or own_blames(probed)[0]
                return replace(blame, card=blame.card or probed.label)
        return None

    def _cards_of(self, check: Check) -> list[Backend]:
        backend = check.target.backend
        if not backend.has_runtime:
            return []
        of_ranks = check.kind == COLLECTIVE or has_ranks(check)
        if not (of_ranks or (isinstance(check, RuntimeCheck) and check.probe.between_cards)):
            return [backend]
        others = cards.other_free_cards(self._pool, backend)
        return [backend, *(cards.on_card(backend, card) for card in others)]

    def _confirmed(self, probe: Probe, backend: Backend, is_whole: bool) -> Result:
        """A failure counts only in a new process, since a faulty kernel may have spoilt this one."""
        check = replace(check_of(probe, backend), largest=math.inf if is_whole else SMALL)
        self._pool.turn_to(backend, keeps_ranks=False)
        result = execute(check, self._pool, self._pool.known)
        return execute(check, self._pool, self._pool.known) if result.faults else result


def has_ranks(check: Check) -> bool:
    """Whether it trains on several cards."""
    return isinstance(check, TrainingCheck) and "ranks" in check.workload.options and check.target.backend.has_runtime


def own_blames(result: Result) -> list[Blame]:
    """The blames of a check that names its entries itself. Each entry is one finding, however it goes wrong."""
    firsts = {fault.kernel: fault for fault in reversed(result.faults)}
    return [
        Blame(Action.FIX, entry).showing(firsts[entry])
        for entry in dict.fromkeys(fault.kernel for fault in result.faults)
    ]


def _used_by(check: Check) -> Iterator[Probe]:
    if isinstance(check, RuntimeCheck):
        earlier = itertools.takewhile(lambda probe: probe != check.probe, PROBES)
        used = (probe for probe in earlier if probe.entry in check.probe.uses)
        return (probe for probe in used if check.probe.between_cards or not probe.between_cards)
    entries = _OF_KERNELS if (check.kind, check.target.mode) == ("op", "eager") else _OF_EXECUTORS
    probes = [
        probe for probe in PROBES if probe.entry in entries and not probe.between_cards and probe.variant != "full"
    ]
    is_resharded = isinstance(check, TrainingCheck) and "parallel" in check.workload.options and check.kind == "resume"
    return iter([*probes, *[PAGEABLE] * is_resharded])


def _bytes_of(check: Check, result: Result) -> float:
    """The size of the largest tensor in the smallest call that went wrong, as far as that is known."""
    if isinstance(check, RuntimeCheck):
        return result.details["bytes"]
    if not (isinstance(result.trial, Trial) and result.trial.wrong):
        return math.inf if check.users_own else SMALL
    sizes = []
    for record in result.trial.wrong:
        arrays = [*(array.data for array in record.sample.arrays), *(record.answer.values or ())]
        sizes.append(
            math.inf if record.sample.stretch else max((getattr(array, "nbytes", 0) for array in arrays), default=0)
        )
    return min(sizes)
