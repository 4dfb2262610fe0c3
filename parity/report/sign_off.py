"""What the owner of a model asks of its report: what was verified, what fell back, the gaps, and the first wrong op."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parity.report.document import Report
from parity.result import Result, Verdict


@dataclass(frozen=True)
class Part:
    """One command's share of the page."""

    name: str
    verified: list[str]
    losses: Sequence[Sequence[Any]]  # each step with its loss, if it was a watched run


@dataclass(frozen=True)
class SignOff:
    parts: list[Part]
    gaps: list[Result]
    accepted: list[Result]  # what the known failures let through
    first_wrong: Result | None


def is_of_a_model(report: Report) -> bool:
    """A run of the suite is of a device, and requires no result by name."""
    return not {"required", "curves", "parts"}.isdisjoint(report.environment)


def sign_off(report: Report) -> SignOff:
    named = report.environment.get("parts") or {"": report.environment}
    parts = [
        Part(name, list(_verified(own, [result for result in report.results if part_of(result) == name])), _losses(own))
        for name, own in named.items()
    ]
    gaps = [result for result in report.results if result.verdict in (Verdict.INCONCLUSIVE, Verdict.UNSUPPORTED)]
    accepted = [result for result in report.results if result.verdict is Verdict.KNOWN]
    wrong = (result for result in report.results if result.verdict.failed and result.kind != "curves")
    return SignOff(parts, gaps, accepted, next(wrong, None))  # a part's results are in the order of running


def part_of(result: Result) -> str:
    return result.details.get("part", "")


def _verified(environment: Mapping[str, Any], results: Sequence[Result]) -> Iterator[str]:
    if account := environment.get("watch"):
        yield " ".join(account["command"])
        yield from map(judged_in_words, account["ranks"])
    if compared := environment.get("curves"):
        yield f"{compared['run']}, against {len(compared['references'])} reference(s)"
    for result in (result for result in results if result.kind != "watch"):
        yield "; ".join([f"{result.title}: {result.verdict}", *result.notes])


def judged_in_words(rank: Mapping[str, Any]) -> str:
    """One rank's account of a watched run."""
    steps = rank["steps"] or [0]
    whose = "" if rank["rank"] is None else f"rank {rank['rank']}, "
    some = f" ({len(steps)} of them whole)" if len(steps) <= max(steps) - min(steps) else ""
    last = max((step for step, _ in rank.get("losses", ())), default=0)
    rest = f"; of the steps after those, up to {last}, only new kinds of call" if last > max(steps) else ""
    return (
        f"{whose}steps {min(steps)} to {max(steps)}{some}: judged {rank['judged']:,} of {rank['launches']:,} "
        f"floating-point launches on the device, in {rank['kernels_judged']} of their {rank['kernels']} kernels{rest}"
    )


def checksum_of_losses(environment: Mapping[str, Any]) -> int:
    """It tells which watched run a curve was taken from."""
    return zlib.crc32(json.dumps([rank.get("losses") for rank in environment["watch"]["ranks"]]).encode())


def _losses(environment: Mapping[str, Any]) -> Sequence[Sequence[Any]]:
    ranks = environment.get("watch", {}).get("ranks", ())
    return next((rank["losses"] for rank in ranks if rank.get("losses")), [])
