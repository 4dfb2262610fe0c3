"""Judging the collectives of a running model, by joining what each rank recorded of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from parity.judge.collectives import judge
from parity.protocol.collectives import Exchange, entry_of_call
from parity.result import Mismatch
from parity.verdict.evidence import Evidence

_MOST_MISMATCHES = 16  # of one entry and dtype


class Joined:
    def __init__(self) -> None:
        self._waiting: dict[tuple[object, ...], dict[int, Exchange]] = defaultdict(dict)
        self._evidence: dict[tuple[str, str], Evidence] = defaultdict(Evidence)

    def add(self, exchanges: Iterable[Exchange]) -> list[Mismatch]:
        """Returns the mismatches of the calls that these complete."""
        mismatches = []
        for exchange in exchanges:
            parts = self._waiting[key := (exchange.key, *exchange.group)]
            parts[exchange.rank] = exchange
            if parts.keys() >= set(exchange.group):
                mismatches += self._judge(list(self._waiting.pop(key).values()))
        return mismatches

    def _judge(self, parts: list[Exchange]) -> list[Mismatch]:
        first, evidence = parts[0], self._evidence[_entry_and_dtype(parts[0])]
        site = first.site
        call = " ".join(filter(None, [first.name, first.op, f"of {site.layer}" if site and site.layer else ""]))
        ratio, mismatches = judge(parts, call)
        mismatches = [replace(mismatch, step=site.step if site else None) for mismatch in mismatches]
        if mismatches and site and not evidence.wrong:
            evidence.details |= vars(site)
        evidence.right += not mismatches
        evidence.ratio = max(evidence.ratio or 0.0, ratio)
        evidence.wrong += mismatches[: _MOST_MISMATCHES - len(evidence.wrong)]
        evidence.undecided = list(
            {*evidence.undecided, *(f"it was not judged: {part.unjudged}" for part in parts if part.unjudged)}
        )
        return mismatches

    def evidence(self, is_final: bool = True) -> Iterator[tuple[str, str, Evidence]]:
        """By entry and dtype. At the end, a result is a gap if some rank's part in the call never came."""
        gaps = {}
        for parts in self._waiting.values() if is_final else ():
            for part in (part for part in parts.values() if part.outputs):
                absent = ", ".join(str(rank) for rank in part.group if rank not in parts)
                gaps[_entry_and_dtype(part)] = (
                    f"a call of {part.name} was not judged: rank {absent} has no record of it"
                )
        for key in dict.fromkeys([*self._evidence, *gaps]):
            evidence = self._evidence[key]
            undecided = [*evidence.undecided, *filter(None, [gaps.get(key)])]
            yield *key, replace(evidence, undecided=undecided, kernel=key[0])


def _entry_and_dtype(exchange: Exchange) -> tuple[str, str]:
    dtypes = (array.dtype.name for array in (*exchange.inputs, *exchange.outputs))
    return entry_of_call(exchange.name, is_sender=True), next(dtypes, "")
