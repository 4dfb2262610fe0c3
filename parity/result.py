"""What a check finds, and the record of it that reports hold."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from parity.protocol.devices import Placement
from parity.vocabulary import HALVES, card_of

_LONGEST_SHOWN = 3000  # characters of a reproducer that has no report to lie in


class Verdict(str, Enum):
    PASS = "pass"
    FAIL = "fail"
    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"
    INHERITED = "inherited"
    KNOWN = "known"
    FALLBACK = "fallback"
    UNSUPPORTED = "unsupported"
    INCONCLUSIVE = "inconclusive"

    def __str__(self) -> str:
        return self.value

    @property
    def failed(self) -> bool:
        return self in (Verdict.FAIL, Verdict.CRASH, Verdict.TIMEOUT, Verdict.ERROR)

    @property
    def excused(self) -> bool:
        """Whether it is wrong in a way that does not fail the run."""
        return self in (Verdict.INHERITED, Verdict.KNOWN)

    @property
    def ran(self) -> bool:
        """Whether the device was really put to the test."""
        return self not in (Verdict.FALLBACK, Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE, Verdict.ERROR)


class Reason(str, Enum):
    """What a mismatch is about, where that is not the values of a result."""

    CHANGED_INPUT = "changed_input"
    SAME_DRAWS = "same_draws"


class Failure(str, Enum):
    """The way in which a sample or a step went wrong."""

    VALUE = "value"
    SHAPE = "shape"
    DTYPE = "dtype"
    EXCEPTION = "exception"
    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"  # of the reference, or of the suite itself
    BAD_LINE = "bad_line"  # of a list of calls, which cannot be parsed
    # These are gaps in a test, and failures only under --parity-strict.
    FALLBACK = "fallback"
    UNSUPPORTED = "unsupported"
    INCONCLUSIVE = "inconclusive"

    def __str__(self) -> str:
        return self.value

    @property
    def has_result(self) -> bool:
        """Whether the call returned, so that there was something to compare."""
        return self in (Failure.VALUE, Failure.SHAPE, Failure.DTYPE)

    @property
    def lost_worker(self) -> bool:
        return self in (Failure.CRASH, Failure.TIMEOUT)

    @property
    def of_device(self) -> bool:
        """Whether a kernel of the device did something wrong."""
        return self.has_result or self.lost_worker or self is Failure.EXCEPTION


class Severity(str, Enum):
    ORDINARY = "ordinary"  # wrong on finite inputs of usual size
    EDGE = "edge"  # wrong only at NaN, infinities, subnormals, or empty or huge inputs

    def __str__(self) -> str:
        return self.value

    @classmethod
    def from_edges(cls, edges: Iterable[bool]) -> Severity:
        return cls.EDGE if all(edges) else cls.ORDINARY


class Action(str, Enum):
    FIX = "mend"  # a kernel; reports have always stored it under this word
    DECLARE = "declare"  # a trait of the device's arithmetic
    REGISTER = "register"  # a kernel that Paddle's fallback cannot stand in for

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Blame:
    """One thing to do about a result. Results that share one are a finding."""

    action: Action
    subject: str | None  # a kernel or a declaration; None where the fault lies in no one kernel
    cause: str | None = None
    evidence: str = ""
    severity: Severity = Severity.ORDINARY
    seen: str = ""  # what it made go wrong here, in one line
    numbers: str = ""  # "real", "integer" or "complex", for wrong values
    smallest: str | None = None  # failing call
    script: str | None = None
    repro: str | None = None  # where the script lies in the report's folder
    sample: str | None = None  # the one that `seen` tells of
    rerun: str = ""  # the command that shows it again
    card: str = ""  # the label of the card that is at fault, where a check has used several

    def showing(self, mismatch: Mismatch) -> Blame:
        return replace(self, seen=str(mismatch), sample=mismatch.sample)


class Subject(NamedTuple):
    """What was checked, and where: all that a known failure can say of a check."""

    name: str
    kind: str
    variant: str
    backend: str
    mode: str
    precision: str
    paddle: str

    def on_cpu(self) -> Subject:
        """The check from which a device may inherit a bug. The CPU computes in float32 for half precision."""
        return self._replace(backend="cpu", precision="float32" if self.precision in HALVES else self.precision)


@dataclass(frozen=True)
class Mismatch:
    """One thing that went wrong; for a wrong tensor, its worst element.

    `error` is absolute, and infinite where no distance can be given.
    """

    tensor: str
    error: float = math.inf
    budget: float = 0.0
    step: int | None = None
    sample: str | None = None
    note: str = ""
    failure: Failure = Failure.VALUE
    reason: Reason | None = None
    kernel: str | None = None  # the one that raised, crashed, hung or fell back
    known: bool = False  # whether a known failure covers it
    outgrown: str = ""  # which known failure would cover it but for its size, in words
    repeatable: bool = True  # False if the same call gives other wrong numbers each time
    kernels_right: bool | None = None  # whether each kernel of its call is right alone; None if that is not known
    repeats: str = ""  # for a repeated call, the sample that it is a call of
    edge: bool = False  # whether its input is NaN, infinite, subnormal, empty or huge
    in_words: str = ""  # the tensor, by the op's argument names
    shared: bool = False  # whether it fails although Paddle's CPU is wrong in the same way
    slight: bool = False  # for one that the CPU shares, whether it is only in the last digits, or follows a NaN

    @property
    def share(self) -> float:
        """The error as a multiple of its budget."""
        return self.error / self.budget if self.budget else math.inf

    @property
    def size(self) -> float:
        """The error, in a form that can be ordered."""
        return math.inf if math.isnan(self.error) else self.error

    def as_first_call(self) -> Mismatch:
        return replace(self, sample=self.repeats) if self.repeats else self

    def __str__(self) -> str:
        step = None if self.step is None else f"step {self.step}"
        place = ", ".join(filter(None, [step, self.sample, self.in_words or self.tensor]))
        size = f"error {self.error:.3g}, budget {self.budget:.3g}" if math.isfinite(self.error) else ""
        return ": ".join(filter(None, [place, "; ".join(filter(None, [size, self.note])) or "wrong"]))


@dataclass
class Outcome:
    """The verdict on one check, and why. `ratio` is the worst error as a share of its budget."""

    verdict: Verdict
    message: str = ""
    mismatches: list[Mismatch] = field(default_factory=list)
    ratio: float | None = None
    placement: Placement = field(default_factory=Placement)
    kernel: str | None = None
    cause: str | None = None
    repro: str | None = None
    severity: Severity | None = None  # of whatever is wrong
    blames: list[Blame] = field(default_factory=list)  # the first is the one that `kernel` and `cause` tell of
    notes: list[str] = field(default_factory=list)
    gaps: list[Mismatch] = field(default_factory=list)  # the ways in which it fell short of a test of the device
    left_out: str = ""  # why something that the user listed was not checked
    details: dict[str, Any] = field(default_factory=dict)
    trial: Any = field(default=None, repr=False, compare=False)  # a failing check's own state, for the diagnosis

    @property
    def headline(self) -> str:
        """The one line that says most about it."""
        if self.mismatches and self.verdict is Verdict.FAIL:
            return str(self.mismatches[0]).partition("\n")[0]
        return self.message.strip().partition("\n")[0]

    @property
    def faults(self) -> list[Mismatch]:
        """What the device did wrong, and no known failure covers."""
        return [
            mismatch
            for mismatch in self.mismatches
            if self.verdict.failed and mismatch.failure.of_device and not mismatch.known
        ]


@dataclass(kw_only=True)
class Result(Outcome):
    """An outcome with what was checked, and where: one entry of `report.json`."""

    id: str
    kind: str
    name: str
    variant: str = ""
    backend: str
    device: str = ""
    mode: str
    precision: str
    simulated: bool = False
    paddle: str = ""
    seconds: float = 0.0
    rerun: str = ""  # the command that runs it alone, if something in it is wrong
    preceded_by: list[Any] = field(default_factory=list, repr=False, compare=False)  # in its process, for a diagnosis

    @property
    def label(self) -> str:
        """The backend, and its card if one was chosen."""
        return self.backend + card_of(self.device)

    @property
    def title(self) -> str:
        label = f"{self.label} (simulated)" if self.simulated and self.backend != "sim" else self.label
        where = [label, self.mode, self.precision]
        return " ".join(filter(None, [self.name, self.variant, "on" if self.backend else "", *where]))

    @property
    def subject(self) -> Subject:
        return Subject(*(getattr(self, name) for name in Subject._fields))

    @property
    def diagnosis(self) -> dict[str, Any]:
        return self.details.get("diagnosis", {})

    def describe(self, most: int = 8) -> str:
        """All that a person needs to know of it, as text."""
        verdict = f"{self.verdict}{' (simulated)' * self.simulated}"
        lines = [": ".join(filter(None, [verdict, self.message or self.headline]))]
        lines += [f"  {mismatch}" for mismatch in self.mismatches[:most] if str(mismatch) not in lines[0]]
        if len(self.mismatches) > most:
            lines.append(f"  and {len(self.mismatches) - most} more")
        facts = {
            "kernel": self.kernel,
            "cause": self.cause and f"{self.cause}. {self.diagnosis.get('evidence', '')}".strip(),
            "smallest failing call": self.diagnosis.get("smallest"),
            "reproducer": self.repro,
            "rerun": self.rerun,
            "fell back to the CPU": ", ".join(self.placement.fallback),
        }
        lines += [f"{label}: {fact}" for label, fact in facts.items() if fact]
        lines += [f"note: {note}" for note in self.notes]
        if (script := self.diagnosis.get("script")) and not self.repro and len(script) < _LONGEST_SHOWN:
            lines += ["reproducer:", *(f"    {line}" for line in script.splitlines())]
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        plain = _plain(self)
        first = ("id", "kind", "name", "variant", "backend", "mode", "precision", "simulated", "verdict")
        return {**dict.fromkeys(first), **plain}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Result:
        names = {member.name for member in fields(cls)}
        values = {name: value for name, value in entry.items() if name in names}
        values["verdict"] = Verdict(entry["verdict"])
        values["placement"] = Placement(**entry.get("placement", {}))
        for key in ("mismatches", "gaps"):
            values[key] = [
                Mismatch(**stored | {name: read(stored[name]) for name, read in _READERS.items() if stored.get(name)})
                for stored in entry.get(key, [])
            ]
        values["severity"] = entry.get("severity") and Severity(entry["severity"])
        values["blames"] = [
            Blame(**stored | {"action": Action(stored["action"]), "severity": Severity(stored["severity"])})
            for stored in entry.get("blames", [])
        ]
        if entry.get("ratio") is not None:
            values["ratio"] = float(entry["ratio"])
        return cls(**values)


_READERS: dict[str, Any] = {"error": float, "budget": float, "failure": Failure, "reason": Reason}


def _plain(value: Any) -> Any:
    """`value` as strict JSON, which has no NaN or infinity: those become the strings that `float` reads."""
    if isinstance(value, Enum):
        return value.value
    if is_dataclass(value):
        return {member.name: _plain(getattr(value, member.name)) for member in fields(value) if member.repr}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
