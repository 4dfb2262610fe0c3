"""Rewriting a file of known failures from a run's results. Every comment in it survives."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from parity.errors import UsageError
from parity.known import stale
from parity.known.entries import FORMAT, Entry, key_of, load
from parity.known.excuse import excuse
from parity.result import Result, Verdict

_HEADROOM = 1.1  # a device need not repeat its error to the last bit
_START_OF_ENTRY = re.compile(r"^(?=[ \t]*\[\[[ \t]*known[ \t]*\]\])", re.MULTILINE)
_BOM = "\ufeff"


@dataclass
class Changes:
    new: list[Result] = field(default_factory=list)
    accepted: bool = False
    passing: list[Entry] = field(default_factory=list)
    unmatched: list[Entry] = field(default_factory=list)


def update(file: Path, results: Sequence[Result], accept: bool, prune: bool, reason: str | None) -> Changes:
    """A file with no entry yet takes every failure; after that, a new or grown one is added only with `accept`."""
    entries = load(file) if file.exists() else []
    text = file.read_bytes().decode() if file.exists() else f"format = {FORMAT}\n"
    head, *tables = _START_OF_ENTRY.split(text.removeprefix(_BOM).replace("\r\n", "\n").rstrip("\n") + "\n")
    if len(tables) != len(entries):
        raise UsageError(f"{file} can be updated only if each entry begins with a line of its own, [[known]]")
    blocks = dict(zip(entries, tables, strict=True))
    failures = [result for result in results if result.verdict.failed and excuse(result, entries).verdict.failed]
    changes = Changes(failures, accept or not entries, *stale.sort_out(entries, results))
    added = []
    for result in failures if changes.accepted else ():
        own = next((entry for entry in entries if entry.errors and entry.concerns(result)), None)
        if own and result.verdict is Verdict.FAIL and result.mismatches:
            blocks[own] = _with_errors(blocks[own], result)
        else:
            added.append("\n" + _new_entry(result, reason))
    for entry in changes.passing if prune else ():
        blocks[entry] = "".join(line for line in blocks[entry].splitlines(True) if line.lstrip().startswith("#"))
    updated = _BOM * text.startswith(_BOM) + "".join([head, *blocks.values(), *added])
    draft = file.with_name(f"{file.name}.part")
    draft.write_bytes(updated.replace("\n", "\r\n" if "\r\n" in text else "\n").encode())
    draft.replace(file)
    return changes


def _new_entry(result: Result, reason: str | None) -> str:
    table = {name: getattr(result, name) for name in ("name", "kind", "variant", "backend", "mode", "precision")}
    if result.verdict is not Verdict.FAIL:
        table["verdict"] = result.verdict.value
    table["reason"] = reason or result.cause or result.headline or result.verdict.value
    if result.mismatches:
        table["errors"] = _errors(result)
    else:
        table["tensor"] = ""  # so that it excuses no wrong numbers later
    return tomlkit.dumps({"known": [table]})


def _with_errors(block: str, result: Result) -> str:
    document = tomlkit.parse(block)
    listed = document["known"][0]["errors"]
    listed.update({key: error for key, error in _errors(result).items() if error > listed.get(key, -1)})
    return tomlkit.dumps(document)


def _errors(result: Result) -> dict[str, float]:
    errors: dict[str, float] = {}
    for mismatch in result.mismatches:
        size = float(f"{mismatch.error * _HEADROOM:.3g}") if math.isfinite(mismatch.error) else math.inf
        errors[key_of(mismatch)] = max(size, errors.get(key_of(mismatch), 0))
    return errors
