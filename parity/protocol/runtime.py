"""What a probe of the runtime answers."""

from __future__ import annotations

from dataclasses import dataclass

from parity.wire import message


@message
@dataclass(frozen=True)
class Probed:
    """What one sample of a probe showed."""

    sample: str
    size: int = 0  # the bytes that it copied
    wrong: str = ""  # in which way
    entry: str = ""  # the one at fault, if that is not the probe's own
    blind: str = ""  # why a fault could not have been seen
