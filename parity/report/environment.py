"""What a report says of where it was made."""

from __future__ import annotations

import os
import platform
from datetime import datetime, timezone
from typing import Any

import parity
from parity.runner.discovery import Found
from parity.runner.lab import Lab


def describe(lab: Lab, found: Found) -> dict[str, Any]:
    backends = {}
    for backend in found.backends:
        facts = vars(lab.facts(backend))
        known = {"device": backend.device, "simulated": backend.simulated, **facts, "kernels": len(facts["kernels"])}
        backends[backend.label] = known
    return {
        "parity": parity.__version__,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "settings": {name: _plain(value) for name, value in vars(lab.settings).items()},
        "backends": backends,
        "absent": found.absent,
    }


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
