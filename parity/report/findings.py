"""Failures grouped by their suspect: one bad kernel that breaks eighty tests is one finding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from parity.result import Result, Verdict


@dataclass(frozen=True)
class Finding:
    results: Sequence[Result]

    @property
    def example(self) -> Result:
        """The failure that says most: one with a cause and a reproducer, and an op's before a model's."""
        return max(
            self.results, key=lambda each: (bool(each.repro), each.cause not in (None, "unknown"), each.kind == "op")
        )

    @property
    def title(self) -> str:
        example = self.example
        if example.verdict is Verdict.ERROR:
            return f"{example.name} could not be judged"
        subject = f"kernel {example.kernel}" if example.kernel else example.name
        return f"{subject} on {example.label}{' (simulated)' * example.simulated}"

    @property
    def extent(self) -> str:
        precisions = ", ".join(dict.fromkeys(result.precision for result in self.results))
        return f"{len(self.results)} failing check{'s' * (len(self.results) > 1)}, in {precisions}"


def findings(results: Sequence[Result]) -> list[Finding]:
    """The one that breaks most comes first."""
    groups: dict[tuple[str, str | None, str], list[Result]] = {}
    for result in results:
        if result.verdict.failed:
            groups.setdefault((result.label, result.kernel, "" if result.kernel else result.name), []).append(result)
    return [Finding(group) for group in sorted(groups.values(), key=len, reverse=True)]
