"""Reading a file of known failures, and which results an entry covers."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from parity.errors import UsageError, unknown
from parity.result import Mismatch, Result
from parity.vocabulary import mode_named, precision_named

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_OF_RESULT = ("name", "kind", "variant", "backend", "mode", "precision", "verdict")
_OF_MISMATCH = ("sample", "tensor")
_KEYS = (*_OF_RESULT, *_OF_MISMATCH, "paddle", "error", "errors", "reason")
_SPELLING: dict[str, Callable[[str], str]] = {"mode": mode_named, "precision": precision_named, "backend": str.lower}


@dataclass(frozen=True, eq=False)
class Entry:
    """One `[[known]]` table. A key that it leaves out matches anything, but `verdict`, which is then `fail`."""

    source: str
    reason: str
    patterns: Mapping[str, tuple[str, ...]]
    paddle: SpecifierSet
    error: float | None
    errors: Mapping[str, float]  # by `key_of` a mismatch; if there are any, nothing else is covered

    def names(self, name: str) -> bool:
        return any(_fits(name, pattern) for pattern in self.patterns["name"])

    def concerns(self, result: Result) -> bool:
        """Whether it speaks of this check, whatever the check found."""
        # Builds from Paddle's develop branch call themselves 0.0.0, and are newer than any release.
        version = "9999" if result.paddle in ("", "0.0.0") else result.paddle
        return (
            self.names(result.name)
            and self._matches(result, _OF_RESULT[1:-1])
            and self.paddle.contains(version, prereleases=True)
        )

    def covers(self, result: Result, mismatch: Mismatch) -> bool:
        """Whether it lists this wrong tensor, at any size of error."""
        listed = not self.errors or key_of(mismatch) in self.errors
        return listed and self._matches(result, ("verdict",)) and self._matches(mismatch, _OF_MISMATCH)

    def limit(self, mismatch: Mismatch) -> float:
        return self.errors.get(key_of(mismatch), math.inf if self.error is None else self.error)

    def _matches(self, subject: Result | Mismatch, keys: tuple[str, ...]) -> bool:
        texts = {key: str(getattr(subject, key) or "") for key in keys if key in self.patterns}
        return all(any(_fits(text, pattern) for pattern in self.patterns[key]) for key, text in texts.items())


def key_of(mismatch: Mismatch) -> str:
    return " / ".join(filter(None, [mismatch.sample, mismatch.tensor]))


def load(file: Path) -> list[Entry]:
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the known failures in {file}: {error}") from None
    if (stated := document.pop("format", FORMAT)) != FORMAT:
        advice = "a newer paddle-parity may read it" if isinstance(stated, int) else f"write `format = {FORMAT}`"
        raise UsageError(f"{file} is in format {stated!r} of known failures, not in format {FORMAT}; {advice}")
    tables = document.pop("known", [])
    if document or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{file} may hold only `format` and [[known]] tables")
    return [_entry(table, f"{file}, entry {number}") for number, table in enumerate(tables, 1)]


@functools.cache
def paddle_bugs() -> list[Entry]:
    """The confirmed bugs of Paddle's own CPU kernels."""
    return [entry for file in sorted(Path(__file__).with_name("paddle").glob("*.toml")) for entry in load(file)]


def _fits(text: str, pattern: str) -> bool:
    return fnmatchcase(text, pattern.replace("[", "[[]"))  # names hold shapes, so only * and ? are wildcards


def _entry(table: dict[str, Any], source: str) -> Entry:
    try:
        for key in table:
            if key not in _KEYS:
                raise unknown("key", key, _KEYS)
        for key in ("name", "reason"):
            if not table.get(key):
                raise UsageError(f"it needs a `{key}`")
        error, errors = table.get("error"), table.get("errors", {})
        if not isinstance(errors, dict) or not all(map(_is_size, [0 if error is None else error, *errors.values()])):
            raise UsageError("`error` must be a number, at least 0, and `errors` a table of such numbers")
        given = {"verdict": "fail", **table}
        patterns = {key: _patterns(key, given[key]) for key in _OF_RESULT + _OF_MISMATCH if key in given}
        versions = SpecifierSet(str(table.get("paddle", "")))
        return Entry(source, str(table["reason"]), patterns, versions, error, errors)
    except (UsageError, InvalidSpecifier) as problem:
        raise UsageError(f"{source}: {problem}") from None


def _is_size(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"`{key}` must be a string or a list of strings")
    spell = _SPELLING.get(key, str)
    return tuple(text if "*" in text else spell(text) for text in texts)
