"""The table of errors in ULPs, for the terminal and the page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from parity.result import Result

_NUMBERS = ("samples", "worst", "typical", "CPU worst", "CPU typical")
HEADINGS = ("op", "backend", "mode", "dtype", "verdict", *_NUMBERS, "worst on")


class Ulps(NamedTuple):
    worst: float
    typical: float


def ulps_of(result: Result, side: str = "device") -> Ulps | None:
    """`side` is "device" or "cpu". None if that side was not measured."""
    errors = result.details.get("ulps", {}).get(side)
    return Ulps(float(errors["worst"]), float(errors["typical"])) if errors else None


def row(result: Result) -> list[str]:
    backend = result.label + (" (simulated)" if result.simulated else "")
    cells = [f"{result.name} {result.variant}".strip(), backend, result.mode, result.precision, result.verdict.value]
    cells.append(str(result.details.get("samples", 0)))
    for side in ("device", "cpu"):
        ulps = ulps_of(result, side) if result.verdict.ran else None
        cells += map(shown, ulps) if ulps else ["-", "-"]
    device = result.details.get("ulps", {}).get("device", {}) if result.verdict.ran else {}
    return [*cells, device.get("worst_sample", "")]


def shown(ulps: float) -> str:
    return f"{ulps:.2f}" if ulps < 10 else f"{ulps:.0f}" if ulps < 1e5 else f"{ulps:.1e}"


def lines(results: Sequence[Result]) -> list[str]:
    rows = [HEADINGS, *map(row, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'>' if name in _NUMBERS else '<'}{width}" for name, width in zip(HEADINGS, widths, strict=True)]
    return ["  ".join(map(format, cells, formats)).rstrip() for cells in rows]
