"""The ground that a check's programs may cover: what its mode and device can run, less what is known to be wrong."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from parity.cases.op import Op
from parity.judge.arithmetic import Arithmetic
from parity.known.entries import Entry, Known
from parity.programs.program import JIT_LOAD, PREDICTOR, Shape
from parity.programs.tensors import Invalid
from parity.result import Subject
from parity.vocabulary import PROGRAM, sample_parts

_EVENTS = ("eval", "train", "to", "set_value", "reload", "amp", "training")
_OF_PYTHON = ("if", "while", "for", "open-sizes/shape", "no_grad-first", "no_grad-later", "no_grad-block", "deferred")
_UNSEEN = ("input-write", "buffer-write")
# The shapes that mean nothing in a mode or an export. A static program has no Python around it, and nothing in place.
_INAPPLICABLE = {
    "static": [*_EVENTS, *_OF_PYTHON, "in-place", "setitem", "buffer", "integer-buffer", "grad/second-call"],
    "sot": ["open-sizes"],
    "eager": ["open-sizes"],
    "to_static": ["open-sizes/to"],
    JIT_LOAD: [*_EVENTS, *_UNSEEN],
    PREDICTOR: [*_EVENTS, *_UNSEEN, "grad"],
}


def inapplicable(mode: str, export: str = "") -> list[Shape]:
    return [frozenset(pattern.split("/")) for pattern in (*_INAPPLICABLE[mode], *_INAPPLICABLE.get(export, ()))]


@dataclass(frozen=True)
class Ground:
    """`bugs` are the listed ones to keep away from, and `found` takes the shapes of those that a check meets."""

    subject: Subject
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    precisions: Sequence[str] = ()  # the others that the device has
    export: str = ""
    bugs: Known = field(default_factory=Known)
    not_on_cpu: frozenset[str] = frozenset()  # the device's kernels that the CPU lacks
    found: list[Shape] = field(default_factory=list)

    def is_open(self, shape: Collection[str]) -> bool:
        return not any(closed.issubset(shape) for closed in (*self._closed, *self.found))

    def require_open(self, shape: Collection[str]) -> None:
        if not self.is_open(shape):
            raise Invalid("it has a shape that is known to be wrong, or that does not apply")

    def is_listed(self, op: Op, sample: str, grad: bool) -> bool:
        """Whether a bug is listed for a sample of this name, so that the op's own check has that to tell."""
        subjects = [
            self.subject._replace(name=op.name, kind="op", variant=variant) for variant in ("", "grad")[: 1 + grad]
        ]
        return any(entry.matches({"sample": sample}) for subject in subjects for entry in self._entries(subject))

    @cached_property
    def _closed(self) -> list[Shape]:
        entries = [entry for entry in self._entries(self.subject) if PROGRAM in entry.patterns.get("kind", ())]
        listed = [frozenset(sample_parts(pattern)) for entry in entries for pattern in entry.patterns["sample"]]
        declared = [frozenset(["view-write"])] if self.arithmetic.copied_views else []
        return [*inapplicable(self.subject.mode, self.export), *declared, *listed]

    def _entries(self, subject: Subject) -> list[Entry]:
        """A device inherits the bugs of the CPU."""
        subjects = subject, subject.on_cpu()
        return [entry for subject in subjects for entry in self.bugs.about(subject)]
