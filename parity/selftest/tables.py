"""A measurement's rows, added up into tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich import box
from rich.table import Table

from parity.selftest.scores import LISTED, OP_RULES, OURS, TRAINING, TRAINING_RULES, Faulty, Honest, Scores
from parity.selftest.split import held_out
from parity.settings import LEVELS

Row = TypeVar("Row", Faulty, Honest)


def tables(scores: Scores) -> Iterator[Table | str]:
    faulty = [row for row in scores.faulty if TRAINING not in row.caught]
    honest = [row for row in scores.honest if row.level != TRAINING]
    if faulty:
        yield from ("Faulty kernels caught, by kind (* is held out)", _by_kind(faulty))
        yield from ("Faulty kernels caught", _caught(faulty, LEVELS, OP_RULES))
    if honest:
        yield from ("False alarms on honest samples", _alarms(honest, "samples", OP_RULES))
    if not scores.setting["pytorch"]:
        yield "PyTorch's kernels were not tried: name an interpreter that has it with --torch."
    if trained := [row for row in scores.faulty if TRAINING in row.caught]:
        yield from ("Faults caught in training", _caught(trained, [TRAINING], TRAINING_RULES))
    if runs := [row for row in scores.honest if row.level == TRAINING]:
        yield from ("False alarms on honest training runs", _alarms(runs, "runs", TRAINING_RULES))


def findings(scores: Scores) -> Iterator[str]:
    """Where our own rule went wrong."""
    yield from (f"not measured: {lost}" for lost in scores.lost)
    for row in scores.faulty:
        if row.changed and not any(OURS in rules for rules in row.caught.values()):
            yield f"missed: {row.spec} in {row.name}"
    for outcome in scores.honest:
        if outcome.false_alarm:
            messages = outcome.messages
            yield f"false alarm: {outcome.implementation} in {outcome.check}, {len(messages)}×: {messages[0]}"
        elif outcome.verdict == "inconclusive":
            yield f"inconclusive: {outcome.implementation} in {outcome.check}"


def _by_kind(rows: Sequence[Faulty]) -> Table:
    table = _table("kind", "left out", "faulty", *(f"{OURS} {level}" for level in LEVELS), *OP_RULES[1:])
    for kind, group in sorted(_grouped(rows, "kind").items()):
        counts = [_catches(group, level, OURS) for level in LEVELS] + [
            _catches(group, "full", rule) for rule in OP_RULES[1:]
        ]
        table.add_row(f"{kind}*" if held_out(kind=kind) else kind, *map(str, [*_sizes(group), *counts]))
    return table


def _caught(rows: Sequence[Faulty], levels: Sequence[str], rules: Sequence[str]) -> Table:
    table = _table("", "left out", "faulty", *rules)
    for level in levels:
        for part, group in _parts(rows).items():
            left_out, faulty = _sizes(group)
            rates = (_rate(_catches(group, level, rule), faulty) for rule in rules)
            table.add_row(f"{level}, {part}", str(left_out), str(faulty), *rates)
    return table


def _alarms(rows: Sequence[Honest], unit: str, rules: Sequence[str]) -> Table:
    table = _table("", unit, *rules, "inconclusive")
    groups = dict(sorted(_grouped(rows, "implementation").items()))
    listed = {f"({LISTED})": groups.pop(LISTED)} if LISTED in groups else {}
    for name, group in {**groups, **_parts([row for row in rows if row.implementation != LISTED]), **listed}.items():
        ran = [row for row in group if row.samples]
        vague = _rate(sum(row.verdict == "inconclusive" for row in ran), len(ran))
        alarms = (f"{sum(row.alarms.get(rule, 0) for row in ran):,}" for rule in rules)
        table.add_row(name, f"{sum(row.samples for row in ran):,}", *alarms, vague)
    return table


def _table(first: str, *numbers: str) -> Table:
    table = Table(first, box=box.MARKDOWN)
    for name in numbers:
        table.add_column(name, justify="right")
    return table


def _grouped(rows: Sequence[Row], field: str) -> dict[str, Sequence[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, field)].append(row)
    return dict(groups)


def _parts(rows: Sequence[Row]) -> dict[str, Sequence[Row]]:
    parts = {"tuned on": [row for row in rows if not row.held_out], "held out": [row for row in rows if row.held_out]}
    return {**{name: part for name, part in parts.items() if 0 < len(part) < len(rows)}, "all": rows}


def _sizes(rows: Sequence[Faulty]) -> tuple[int, int]:
    changed = sum(row.changed for row in rows)
    return len(rows) - changed, changed


def _catches(rows: Sequence[Faulty], level: str, rule: str) -> int:
    return sum(rule in row.caught.get(level, ()) for row in rows)


def _rate(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else "-"
