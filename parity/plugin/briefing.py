"""What the process that runs tests and the one that reports tell each other. Under xdist it travels as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pytest


@dataclass
class Briefing:
    """What a process that collected parity tests knows of the run, besides its results."""

    named: list[str] = field(default_factory=list)  # the backends on which something must run
    absent: dict[str, str] = field(default_factory=dict)
    elsewhere: list[str] = field(default_factory=list)  # the backends whose tests all lie in other shards
    environment: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # for the terminal
    usage_error: str = ""
    fatal: str = ""  # why the run was ended early

    @property
    def ends_run(self) -> str:
        return self.usage_error or self.fatal


BRIEFING = pytest.StashKey[Briefing]()
EARLIER = pytest.StashKey[str]()  # the environment and results of the run that `--parity-continue` goes on from
