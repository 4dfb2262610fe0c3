"""The check of one call of `paddle.distributed`, in one dtype."""

from __future__ import annotations

from dataclasses import dataclass, replace

from parity.cases.collectives import DTYPES, Sample, samples
from parity.checks.base import INTERRUPTIONS, Check, interrupted
from parity.errors import Unsupported
from parity.judge.collectives import judge
from parity.protocol.collectives import Exchange, entry_of_call
from parity.result import Failure
from parity.runner import launch
from parity.runner.pool import WorkerPool
from parity.runner.ranks import Ranks
from parity.verdict.evidence import Evidence
from parity.vocabulary import COLLECTIVE

_MOST_RANKS = 4
_SHARING_RANKS = 3  # the fewest that have a subgroup, and more than one order of summing


@dataclass(frozen=True, kw_only=True)
class CollectiveCheck(Check):
    """Its trial is the samples that went wrong."""

    kind: str = COLLECTIVE

    def run(self, pool: WorkerPool) -> Evidence:
        backend, evidence, sample = self.target.backend, Evidence(trial=[], ratio=0.0), None
        if (backend, self.name) in pool.hanging:
            return Evidence(undecided=[f"it was not tried, since {self.name} hangs in {DTYPES[0]}"])
        try:
            size = self._ranks(pool).size
            evidence.details["ranks"] = size
            for sample in samples(self.name, self.target.precision, size, pool.settings.level, not backend.has_runtime):
                self._try(sample, pool, evidence)
                if evidence.not_run and not (evidence.right or evidence.wrong):
                    break
        except Unsupported as reason:
            return Evidence(not_run=[str(reason)], left_out=f"the collectives of {backend.label}, since {reason}")
        except INTERRUPTIONS as error:
            evidence = interrupted(evidence, error)
            last, entry = evidence.wrong[-1], entry_of_call(self.name, is_sender=True)
            evidence.wrong[-1] = replace(last, sample=sample.name if sample else None, kernel=last.kernel or entry)
            evidence.trial += [sample] if sample else []
            if last.failure is Failure.TIMEOUT and self.target.precision == DTYPES[0]:
                pool.hanging.add((backend, self.name))  # Each further dtype would cost the whole timeout.
        evidence.kernel = evidence.wrong[0].kernel if evidence.wrong else None
        if evidence.wrong and backend in pool.kept_ranks:
            pool.kept_ranks.pop(backend).close()  # A message may be left over, for the next call to receive.
        return evidence

    def _ranks(self, pool: WorkerPool) -> Ranks:
        backend = self.target.backend
        if backend not in pool.kept_ranks or not pool.kept_ranks[backend].alive:
            cards = launch.cards_for_ranks(pool, backend, _SHARING_RANKS if backend.shares_card else _MOST_RANKS)
            pool.kept_ranks[backend] = launch.start(pool, backend, cards, across_hosts=True)
        return pool.kept_ranks[backend]

    def _try(self, sample: Sample, pool: WorkerPool, evidence: Evidence) -> None:
        ranks, to_all_hosts = self._ranks(pool), pool.settings.hosts > 1
        calls = [sample.of_rank(rank, pool.settings.seed) for rank in range(ranks.size)]
        try:
            answers = ranks.call(
                "parity.worker.distributed.calls:run", lambda rank: {"call": calls[rank], "to_all_hosts": to_all_hosts}
            )
        except Unsupported as reason:
            if not (evidence.right or evidence.wrong):
                evidence.not_run.append(str(reason))
            elif sample.may_be_refused or not self.target.backend.has_runtime:
                evidence.notes.append(f"Paddle refuses {sample.name}")  # and so the device has no part in it
            else:
                evidence.not_run.append(f"{sample.name}: {reason}")
            return
        by_rank: dict[int, Exchange] = {part.rank: part for answer in answers for part in answer if part}
        ratio, mismatches = judge(
            [replace(exchange, inputs=calls[exchange.rank].inputs) for exchange in by_rank.values()], sample.name
        )
        evidence.ratio = max(evidence.ratio or 0.0, ratio)
        evidence.right += not mismatches
        evidence.wrong += mismatches
        evidence.trial += [sample] * bool(mismatches)
