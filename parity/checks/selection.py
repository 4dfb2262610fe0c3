"""Which backends, modes and precisions a run is about."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from parity.backends.base import Backend, Target
from parity.settings import Settings
from parity.vocabulary import MODES, PRECISIONS


@dataclass(frozen=True)
class Selection:
    settings: Settings
    backends: Sequence[Backend]

    def targets(self, modes: Sequence[str] = MODES, precisions: Sequence[str] = PRECISIONS) -> Iterator[Target]:
        """Those of these modes and precisions that the options select, on each backend that supports them."""
        for backend in self.backends:
            for mode in _common(modes, backend.modes, self.settings.modes):
                for precision in _common(precisions, backend.precisions, self.settings.precisions):
                    yield Target(backend, mode, precision)


def _common(offered: Sequence[str], supported: Sequence[str], chosen: Sequence[str]) -> list[str]:
    return [name for name in offered if name in supported and (not chosen or name in chosen)]
