"""The check of one entry of a device's runtime."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from parity.cases.runtime import Probe, copy_sizes
from parity.checks.base import INTERRUPTIONS, Check, interrupted
from parity.errors import Unsupported
from parity.protocol.runtime import Probed
from parity.result import Mismatch
from parity.runner import cards
from parity.runner.pool import WorkerPool
from parity.verdict.evidence import Evidence
from parity.vocabulary import RUNTIME


@dataclass(frozen=True, kw_only=True)
class RuntimeCheck(Check):
    """Its result's `details.bytes` is the size of the smallest copy that went wrong."""

    probe: Probe
    kind: str = RUNTIME
    largest: float = math.inf  # bytes; larger copies are left out

    def run(self, pool: WorkerPool) -> Evidence:
        evidence, worker, entry = Evidence(), pool.worker(self.target), self.probe.entry
        probes: list[Probed] = []
        try:
            probes += worker.stream(
                f"parity.worker.runtime.{self.probe.function}", entry=entry, **self._arguments(pool)
            )
        except INTERRUPTIONS as error:
            evidence = interrupted(evidence, error)
            evidence.wrong = [replace(mismatch, kernel=mismatch.kernel or entry) for mismatch in evidence.wrong]
            evidence.details["bytes"] = probes[-1].size if probes else 0
            if (
                self.probe.between_cards
                and evidence.not_run
                and len(cards.visible_cards(pool, self.target.backend)) > 1
            ):
                evidence.left_out = f"what passes between the cards of {self.target.backend.label}, since {error}"
        if wrong := sorted((probed for probed in probes if probed.wrong), key=lambda probed: probed.size):
            evidence.details["bytes"] = wrong[0].size
        evidence.wrong += [
            Mismatch("bytes", sample=probed.sample, note=probed.wrong, kernel=probed.entry or entry) for probed in wrong
        ]
        evidence.right = len(probes) - len(wrong)
        evidence.undecided = [] if wrong else [probed.blind for probed in probes if probed.blind]
        evidence.kernel = evidence.wrong[0].kernel if evidence.wrong else None
        if evidence.wrong:
            worker.close()  # Its memory may be spoilt, or its card full.
        return evidence

    def _arguments(self, pool: WorkerPool) -> dict[str, Any]:
        backend, others = self.target.backend, []
        if self.probe.between_cards:
            others = cards.other_free_cards(pool, backend)
            if not others:
                raise Unsupported(cards.too_few(pool, backend))
            pool.vacate(backend)
        if self.probe.variant != "sizes":
            return {"others": others} if others else {}
        return {"others": others, "counts": [size for size in copy_sizes(pool.settings.level) if size <= self.largest]}
