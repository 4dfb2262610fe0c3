"""Rewriting a file of known failures from a run's results. Every comment in it survives."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from parity.errors import UsageError
from parity.known import stale
from parity.known.entries import (
    FORMAT,
    HEADROOM,
    OF_CHECK,
    Entry,
    Known,
    key_of,
    load,
    paddle_bugs,
    signature,
    text_of,
)
from parity.known.excuse import Excuses
from parity.result import Failure, Mismatch, Result

_START_OF_ENTRY = re.compile(r"^(?=[ \t]*\[\[[ \t]*known[ \t]*\]\])", re.MULTILINE)
_BOM = "\ufeff"
Table = dict[str, Any]


@dataclass
class Changes:
    new: list[Result] = field(default_factory=list)
    accepted: bool = False
    passing: list[Entry] = field(default_factory=list)
    unmatched: list[Entry] = field(default_factory=list)
    wide: list[Entry] = field(default_factory=list)  # they excuse more than they describe


def update(
    file: Path, results: Sequence[Result], accept: bool, prune: bool, reason: str | None, narrow: bool = False
) -> Changes:
    """A file with no entry yet takes every failure; after that, a new or grown one is added only with `accept`."""
    known = load(file) if file.exists() else Known()
    text = text_of(file) if file.exists() else f"format = {FORMAT}\n"
    head, *texts = _START_OF_ENTRY.split(text.removeprefix(_BOM).replace("\r\n", "\n").rstrip("\n") + "\n")
    if len(texts) != len(known):
        raise UsageError(f"{file} can be updated only if each entry begins with a line of its own, [[known]]")
    blocks = dict(zip(known, texts, strict=True))
    changes = Changes([], accept or not known, *stale.stale_entries(known, results))
    added, narrower = list[Table](), defaultdict[Entry, list[Table]](list)
    for result in (
        result for result in results if result.mismatches and (result.verdict.failed or result.mismatches[-1].known)
    ):
        entries = known.about(result.subject)
        in_order = sorted(result.mismatches, key=lambda mismatch: mismatch.step or 0)
        triage = Excuses(result.subject, [*entries, *paddle_bugs().about(result.subject)]).triage(in_order)
        for entry in (entry for entry in entries if entry in triage.entries and not entry.is_narrow):
            covered = [mismatch for mismatch, by in zip(triage.excused, triage.entries, strict=True) if by is entry]
            narrower[entry] += _tables(result, covered, entry.reason)
        if result.verdict.failed and triage.new:
            changes.new.append(result)
            for table in _tables(result, triage.new, reason) if changes.accepted else ():
                if grown := next((entry for entry in entries if _is_alike(entry, table)), None):
                    blocks[grown] = _with_errors(blocks[grown], table["errors"])
                else:
                    added.append(table)
    changes.wide = list(narrower)
    for entry in changes.passing if prune else ():
        blocks[entry] = _comments(blocks[entry])
    for entry, tables in narrower.items() if narrow else ():
        blocks[entry] = "\n".join(map(_as_toml, tables)) + _comments(blocks[entry]) + "\n"
    bom = _BOM if text.startswith(_BOM) else ""
    updated = "".join([bom, head, *blocks.values(), *("\n" + _as_toml(entry) for entry in added)])
    draft = file.with_name(f"{file.name}.part")
    draft.write_bytes(updated.replace("\n", "\r\n" if "\r\n" in text else "\n").encode())
    draft.replace(file)
    return changes


def _tables(result: Result, mismatches: Sequence[Mismatch], reason: str | None) -> Iterator[Table]:
    """An entry for each way in which a check went wrong, which covers that and no more."""
    groups: dict[tuple[tuple[str, Any], ...], list[Mismatch]] = defaultdict(list)
    for mismatch in mismatches:
        groups[tuple(_identity(mismatch, result).items())].append(mismatch)
    for identity, group in groups.items():
        table: Table = {key: getattr(result, key) for key in OF_CHECK} | dict(identity)
        if group[0].failure.has_result and group[0].step is not None:
            table["from_step"] = min(mismatch.step or 0 for mismatch in group)
        cause = result.cause if group[0].failure.has_result else None
        table["reason"] = reason or cause or str(group[0]).partition("\n")[0]
        yield table | ({"errors": _errors(group)} if group[0].tensor else {"tensor": ""})


def _identity(mismatch: Mismatch, result: Result) -> Table:
    identity: Table = {"failure": mismatch.failure.value}
    if mismatch.failure.has_result:
        blamed = mismatch.kernel or (None if mismatch.known else result.kernel)
        return (
            identity | ({"kernel": blamed} if blamed else {}) | ({} if mismatch.repeatable else {"repeatable": False})
        )
    identity["kernel"] = mismatch.kernel or ""
    if mismatch.step is not None:
        identity["step"] = mismatch.step
    if mismatch.failure in (Failure.EXCEPTION, Failure.INCONCLUSIVE) or not (
        mismatch.kernel or mismatch.failure.lost_worker
    ):
        identity["message"] = signature(mismatch.note).removesuffix("*") + "*"
    return identity


def _is_alike(entry: Entry, table: Table) -> bool:
    """Whether the entry is one that an update wrote for the same failure, so that only its errors need to grow."""
    keys = (*OF_CHECK, "failure", "kernel", "message")
    same = all(entry.patterns.get(key) == ((table[key],) if key in table else None) for key in keys)
    in_time = entry.step == table.get("step") and (entry.from_step or 0) <= table.get("from_step", 0)
    same = same and entry.repeatable == table.get("repeatable", True)
    return same and in_time and bool(entry.errors) and "errors" in table


def _errors(mismatches: Sequence[Mismatch]) -> dict[str, float]:
    errors: dict[str, float] = {}
    for mismatch in mismatches:
        if mismatch.repeatable:
            key = key_of(mismatch)
            errors[key] = max(float(f"{mismatch.size * HEADROOM:.3g}"), errors.get(key, 0))
        else:
            errors[key_of(mismatch.as_first_call())] = math.inf
    return errors


def _with_errors(block: str, errors: dict[str, float]) -> str:
    document: Any = tomlkit.parse(block)
    listed = document["known"][0]["errors"]
    listed.update({key: error for key, error in errors.items() if error > listed.get(key, -1)})
    return tomlkit.dumps(document)


def _as_toml(table: Table) -> str:
    """The table as TOML. It is written line by line, since tomlkit takes a millisecond over a whole table."""
    lines = [
        "[[known]]",
        *(f"{key} = {tomlkit.item(value).as_string()}" for key, value in table.items() if key != "errors"),
    ]
    if errors := table.get("errors"):
        lines += [
            "\n[known.errors]",
            *(f"{tomlkit.item(key).as_string()} = {error!r}" for key, error in errors.items()),
        ]
    return "\n".join(lines) + "\n"


def _comments(block: str) -> str:
    """The block's comments, both those on lines of their own and those at the end of a line."""
    table: Any = tomlkit.parse(block)["known"][0]
    trailing = [item.trivia.comment + "\n" for _, item in table.value.body if getattr(item, "_trivia", None)]
    alone = [line for line in block.splitlines(True) if line.lstrip().startswith("#")]
    return "".join(dict.fromkeys([*(line for line in trailing if line.strip()), *alone]))
