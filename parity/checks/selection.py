"""Which backends, modes and precisions a run is about."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from parity.backends.base import Backend, Target
from parity.settings import Settings
from parity.vocabulary import MODES, PRECISIONS


@dataclass(frozen=True)
class Selection:
    settings: Settings
    backends: Sequence[Backend]
    kernels: Mapping[Backend, Mapping[str, Sequence[str]]] = field(default_factory=dict)  # each one's, with dtypes
    further_cards: Mapping[Backend, Sequence[Backend]] = field(default_factory=dict)  # which no backend is on

    def targets(self, modes: Sequence[str] = MODES, precisions: Sequence[str] = PRECISIONS) -> Iterator[Target]:
        """Yields each backend in those of these modes and precisions that it has, or that the options name."""
        for backend in self.backends:
            for mode in (mode for mode in modes if mode in (self.settings.modes or backend.modes)):
                for precision in (
                    precision
                    for precision in precisions
                    if precision in (self.settings.precisions or backend.precisions)
                ):
                    lacks = mode if mode not in backend.modes else "" if precision in backend.precisions else precision
                    yield Target(backend, mode, precision, lacks)

    def only_accompanies(self, backend: Backend) -> bool:
        """Whether it is the CPU or sim beside other backends, which the lower levels then check less."""
        return backend.name in ("cpu", "sim") and len(self.backends) > 1
