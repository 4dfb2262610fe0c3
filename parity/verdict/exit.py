"""The one function that gives an exit status, for pytest and for every command that judges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from parity.families import ENTRIES
from parity.result import Result, Severity
from parity.vocabulary import COLLECTIVE, RUNTIME


class Status(IntEnum):
    """These are pytest's numbers."""

    OK = 0
    FAILED = 1
    INTERRUPTED = 2
    INTERNAL_ERROR = 3
    USAGE_ERROR = 4
    NOTHING_RAN = 5


@dataclass(frozen=True)
class Asked:
    """What a run must put to the test to be green."""

    backends: Sequence[str] = ()  # those that were named
    absent: Mapping[str, str] = field(default_factory=dict)  # the reason, by backend
    precisions: Sequence[str] = ()
    modes: Sequence[str] = ()
    checks: Collection[str] = ()  # by id; each must be put to the test
    shard: bool = False  # the run is one shard, so `parity merge` checks that the whole ran


@dataclass(frozen=True)
class Run:
    results: Sequence[Result]
    asked: Asked = field(default_factory=Asked)
    errors: Sequence[str] = ()  # what went wrong outside any check
    usage_error: str = ""
    expected: Collection[str] = ()  # the ids of failures that their tests expect, as one marked `xfail` does
    pytest_status: int = Status.NOTHING_RAN  # for all the tests of its session; a command has none
    gate: str = "all"


class Exit(NamedTuple):
    status: int
    reasons: list[str]  # only those that the results do not show already


def is_gated(result: Result, gate: str) -> bool:
    """Whether it is a failure that turns the run red. The gate `ordinary` lets those at edge inputs through."""
    return result.verdict.failed and not (gate == Severity.ORDINARY and result.severity is Severity.EDGE)


def exit_status(run: Run) -> Exit:
    """A usage error or an interruption comes first, then any failure, then anything asked for that did not run."""
    if run.usage_error:
        return Exit(Status.USAGE_ERROR, [run.usage_error])
    if run.pytest_status not in (Status.OK, Status.FAILED, Status.NOTHING_RAN):
        return Exit(run.pytest_status, list(run.errors))
    failed = any(is_gated(result, run.gate) and result.id not in run.expected for result in run.results)
    if failed or run.errors or run.pytest_status == Status.FAILED:
        return Exit(Status.FAILED, [*run.errors, *_absent(run.asked)])
    if untested := [*_absent(run.asked), *_untested(run.results, run.asked)]:
        return Exit(Status.NOTHING_RAN, untested)
    if run.asked.shard:
        return Exit(Status.OK, [])
    return Exit(Status.OK if run.results else run.pytest_status, [])


def _absent(asked: Asked) -> Iterator[str]:
    return (f"nothing ran on {name}: {asked.absent[name]}" for name in asked.backends if name in asked.absent)


def _untested(results: Sequence[Result], asked: Asked) -> Iterator[str]:
    """Describes what was asked for and never tested. A backend on which nothing ran gets only one line."""
    present = [name for name in asked.backends if name not in asked.absent]
    # If hardware that nobody named has checks, one must run: passes on the software backends do not count for it.
    unnamed_hardware = [
        result.label for result in results if result.backend not in ("", "cpu", "sim", *present) and not asked.shard
    ]
    groups = {
        f" on {name}": [result for result in results if name in (result.backend, result.label)]
        for name in dict.fromkeys(present + unnamed_hardware)
    }
    if results and not groups and not asked.shard:
        groups = {"": list(results)}
    for where, group in groups.items():
        group = [result for result in group if not _is_of_an_entry(result)] or group  # Copies compute nothing.
        if not any(result.verdict.ran for result in group):
            yield f"nothing ran{where}: {_why(group)}"
        elif not asked.shard:
            for name in (*asked.precisions, *asked.modes):
                part = [result for result in group if name in (result.precision, result.mode)]
                if part and not any(result.verdict.ran for result in part):
                    yield f"nothing ran{where} in {name}: {_why(part)}"
    if any(result.verdict.ran for result in results):
        by_id = {result.id: result for result in results}
        yield from (f"{id} has no result" for id in asked.checks if id not in by_id)
        untested = (by_id[id] for id in asked.checks if id in by_id and not by_id[id].verdict.ran)
        yield from (f"{result.id} was not put to the test: {result.headline}" for result in untested)


def _is_of_an_entry(result: Result) -> bool:
    return result.kind in (RUNTIME, COLLECTIVE) or bool(ENTRIES.match(result.name))


def _why(results: Sequence[Result]) -> str:
    if not results:
        return "no selected check applies to it; note that parity_op and parity_sample select op checks alone"
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(result.verdict for result in results).items())
    return f"{counts} ({results[0].headline})"
