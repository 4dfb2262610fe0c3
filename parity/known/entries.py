"""Reading a file of known failures, and what one entry covers."""

from __future__ import annotations

import functools
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from parity.errors import UsageError, unknown
from parity.result import Failure, Mismatch, Subject
from parity.vocabulary import CROSSED, PROGRAM, mode_named, precision_named, sample_parts

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
HEADROOM = 1.1  # a device need not repeat its error to the last bit
# The samples that version 0.1 did not have. Its entries are those that name no `failure`.
_NEWER_SAMPLE = re.compile(
    r"(^|/)(constant|exponents|upstream:subnormal|large:all|broadcast=False|dynamic|invalid|elements|crossed|guarded"
    r"|positive|negative|high-bits|all)([:/]|$)"
)
OF_CHECK = ("name", "kind", "variant", "backend", "mode", "precision")
_OF_MISMATCH = ("failure", "verdict", "sample", "tensor", "kernel", "message")
_STEPS = ("step", "from_step")
_SWITCHES = {"repeatable": True, "any_device": False, "audited": False, "withheld": False}
_RETIRED = ("inputs",)  # earlier releases wrote these, and they say nothing now
_KEYS = (*OF_CHECK, *_OF_MISMATCH, *_STEPS, *_SWITCHES, "paddle", "error", "ratio", "errors", "reason", *_RETIRED)
# What differs between two occurrences of one exception: source lines, places, dtypes, addresses and other numbers.
_INCIDENTAL = re.compile(
    r"\s*\(at \S+\)|Place\([^)]*\)|\b(?:b?float|complex|u?int)\d*\b|\bdouble\b|0x[0-9a-f]+|-?\d+(?:\.\d+)?"
)


@dataclass(frozen=True, eq=False)
class Entry:
    """One `[[known]]` table. A key that it leaves out matches anything, except `verdict`, which defaults to `fail`."""

    source: str
    reason: str
    patterns: Mapping[str, tuple[str, ...]]
    paddle: SpecifierSet
    error: float | None = None
    ratio: float | None = None  # the largest error as a multiple of its budget, for a loss of precision at any scale
    errors: Mapping[str, float] | None = None  # by `key_of` a mismatch; if there are any, nothing else is covered
    step: int | None = None
    from_step: int | None = None
    repeatable: bool = True  # False for a kernel that gives whatever lay in memory
    any_device: bool = False  # the bug lies in code that all devices share
    audited: bool = False  # on a device, it holds only if each kernel of the call is right alone
    withheld: bool = False  # nothing can be compared on its samples, so no device is given them

    @property
    def is_narrow(self) -> bool:
        """Whether it says in which way the check goes wrong."""
        return "failure" in self.patterns

    @property
    def kernel(self) -> str | None:
        return next(iter(self.patterns.get("kernel", ())), None) or None

    def concerns(self, subject: Subject) -> bool:
        """Whether the entry is about this check, whatever the check's outcome."""
        return self.matches(subject._asdict()) and _includes(self.paddle, subject.paddle)

    def covers(self, mismatch: Mismatch, verdict: str) -> bool:
        """Whether the entry matches this mismatch, at any size of error. `verdict` is the check's when unexcused."""
        texts = {key: str(getattr(mismatch, key) or "") for key in ("failure", "sample", "tensor")}
        if mismatch.kernel or not mismatch.failure.has_result:  # wrong numbers do not say which kernel made them
            texts["kernel"] = mismatch.kernel or ""
        return (
            (not self.errors or bool(self._listed_errors(mismatch)))
            and self.step in (None, mismatch.step)
            and (self.from_step is None or self.from_step <= (mismatch.step or 0))
            and self.matches(texts | {"verdict": verdict, "message": mismatch.note})
        )

    def limit(self, mismatch: Mismatch) -> float:
        """The largest error that the entry allows this mismatch."""
        if not self.repeatable:
            return math.inf
        absolute = max(self._listed_errors(mismatch), default=math.inf if self.error is None else self.error)
        return min(absolute, self.ratio * mismatch.budget) if self.ratio is not None else absolute

    def _listed_errors(self, mismatch: Mismatch) -> list[float]:
        """What `errors` has for it. A sample that is newer than the entry may be as wrong as the others were."""
        # What lay in memory may differ from one call of a sample to the next, or by chance it may not.
        errors, key = self.errors or {}, key_of(mismatch if self.repeatable else mismatch.as_first_call())
        if key in errors:
            return [errors[key]]
        if self.is_narrow or not _NEWER_SAMPLE.search(mismatch.sample or ""):
            return []
        of_tensor = (error for listed, error in errors.items() if listed.endswith(f" / {mismatch.tensor}"))
        return [error for error in of_tensor if error < math.inf or not mismatch.failure.has_result]

    def matches(self, texts: Mapping[str, str]) -> bool:
        return all(_fits_any(key, texts[key], patterns) for key, patterns in self.patterns.items() if key in texts)


class Known(tuple[Entry, ...]):
    """Entries, with an index: a vendor's file may have one for each of 50,000 checks."""

    _latest: tuple[Subject | None, list[Entry]] = None, []

    def about(self, subject: Subject) -> list[Entry]:
        """The entries that concern this check. One check asks many times in a row."""
        if self._latest[0] != subject:
            exact = tuple(getattr(subject, key) for key in OF_CHECK)
            indexed = [*self._index.get(exact, ()), *self._index.get(subject.name, ()), *self._for_many(subject)]
            self._latest = subject, [entry for entry in indexed if entry.concerns(subject)]
        return list(self._latest[1])

    def _for_many(self, subject: Subject) -> list[Entry]:
        """The entries whose names have wildcards, and which fit its kind and name."""
        if (key := (subject.kind, subject.name)) not in self._fitting:
            texts = {"kind": subject.kind, "name": subject.name}
            self._fitting[key] = [entry for entry in self._index[None] if entry.matches(texts)]
        return self._fitting[key]

    @functools.cached_property
    def _fitting(self) -> dict[tuple[str, str], list[Entry]]:
        return {}

    @functools.cached_property
    def _index(self) -> dict[Any, list[Entry]]:
        index: dict[Any, list[Entry]] = defaultdict(list)
        for entry in self:
            patterns = [entry.patterns.get(key, ("*",)) for key in OF_CHECK]
            if all(len(pattern) == 1 and _is_literal(pattern) for pattern in patterns):
                index[tuple(pattern[0] for pattern in patterns)].append(entry)
            else:
                for name in set(patterns[0]) if _is_literal(patterns[0]) else [None]:
                    index[name].append(entry)
        return index


def key_of(mismatch: Mismatch) -> str:
    return " / ".join(filter(None, [mismatch.sample, mismatch.tensor]))


def signature(message: str) -> str:
    """An exception's type and message, with a wildcard for all that may differ when it happens again."""
    return re.sub(r"\*+", "*", _INCIDENTAL.sub("*", message.partition("\n")[0]))


def text_of(file: Path) -> str:
    try:
        return file.read_bytes().decode("utf-8")
    except OSError as error:
        raise UsageError(f"cannot read the known failures in {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file} is not UTF-8 text (see line {line}); save it again as UTF-8") from None


def load(file: Path) -> Known:
    """Read a file of known failures. Raises `UsageError` if it cannot be read or an entry is invalid."""
    try:
        document = tomllib.loads(text_of(file).removeprefix("\ufeff"))
    except ValueError as error:
        raise UsageError(f"cannot read the known failures in {file}: {error}") from None
    if (stated := document.pop("format", FORMAT)) != FORMAT:
        advice = "a newer paddle-parity may read it" if isinstance(stated, int) else f"write `format = {FORMAT}`"
        raise UsageError(f"{file} is in format {stated!r} of known failures, not in format {FORMAT}; {advice}")
    tables = document.pop("known", [])
    if document or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{file} may hold only `format` and [[known]] tables")
    return Known(entry_of(table, f"{file}, entry {number}") for number, table in enumerate(tables, 1))


@functools.cache
def paddle_bugs() -> Known:
    """The confirmed bugs of Paddle's own CPU kernels."""
    return Known(entry for file in sorted(Path(__file__).with_name("paddle").glob("*.toml")) for entry in load(file))


def entry_of(table: Mapping[str, Any], source: str) -> Entry:
    try:
        _validate(table)
        given = table if "failure" in table else {**table, "verdict": table.get("verdict", "fail")}
        patterns = {key: _patterns(key, given[key]) for key in OF_CHECK + _OF_MISMATCH if key in given}
        others = {key: table[key] for key in ("error", "ratio", "errors", *_STEPS, *_SWITCHES) if key in table}
        return Entry(source, str(table["reason"]), patterns, _versions(str(table.get("paddle", ""))), **others)
    except (UsageError, InvalidSpecifier) as problem:
        raise UsageError(f"{source}: {problem}") from None


def _validate(table: Mapping[str, Any]) -> None:
    for key in table:
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)
    for key in ("name", "reason"):
        if not table.get(key):
            raise UsageError(f"it needs a `{key}`")
    errors = table.get("errors", {})
    if not isinstance(errors, dict) or not all(
        map(_is_size, [table.get("error", 0), table.get("ratio", 0), *errors.values()])
    ):
        raise UsageError("`error` and `ratio` must be a number, at least 0, and `errors` a table of such numbers")
    for key in _STEPS:
        if type(table.get(key, 0)) is not int or table.get(key, 0) < 0:
            raise UsageError(f"`{key}` must be a whole number, at least 0")
    for key, default in _SWITCHES.items():
        if not isinstance(table.get(key, default), bool):
            raise UsageError(f"`{key}` must be true or false")
    if table.get("any_device") and "backend" in table:
        raise UsageError("`any_device` does not go with `backend`")


def _is_size(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


def _failure_named(text: str) -> str:
    if text.lower() not in list(Failure):
        raise unknown("failure", text, [failure.value for failure in Failure])
    return text.lower()


_SPELLING: dict[str, Callable[[str], str]] = {
    "mode": functools.cache(mode_named),
    "precision": functools.cache(precision_named),
    "backend": str.lower,
    "failure": _failure_named,
}
_versions = functools.cache(SpecifierSet)


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"`{key}` must be a string or a list of strings")
    spell = _SPELLING.get(key, str)
    return tuple(text if "*" in text else spell(text) for text in texts)


def _is_literal(patterns: Iterable[str]) -> bool:
    return not any("*" in pattern or "?" in pattern for pattern in patterns)


@functools.lru_cache(maxsize=1 << 14)
def _fits_any(key: str, text: str, patterns: tuple[str, ...]) -> bool:
    return any((_fits_sample if key == "sample" else _fits)(text, pattern) for pattern in patterns)


@functools.lru_cache(maxsize=1 << 14)
def _fits(text: str, pattern: str) -> bool:
    if text == pattern or _is_literal([pattern]):
        return text == pattern
    return fnmatchcase(text, pattern.replace("[", "[[]"))  # names hold shapes, so only * and ? are wildcards


def _fits_sample(name: str, pattern: str) -> bool:
    """A crossed sample, or a program, has the faults of each simpler one whose parts it has."""
    if _fits(name, pattern) or {CROSSED, PROGRAM}.isdisjoint(parts := sample_parts(name)):
        return _fits(name, pattern)
    return all(any(_fits(part, piece) for part in parts) for piece in sample_parts(pattern))


@functools.cache
def _includes(versions: SpecifierSet, version: str) -> bool:
    # Builds from Paddle's develop branch call themselves 0.0.0, and are newer than any release.
    return versions.contains("9999" if version in ("", "0.0.0") else version, prereleases=True)
