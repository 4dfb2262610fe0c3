"""What a report says of where it was made."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

import parity
from parity.vocabulary import type_of

if TYPE_CHECKING:
    from parity.runner.discovery import Found
    from parity.runner.lab import Lab


def describe(lab: Lab, found: Found) -> dict[str, Any]:
    backends = {}
    for backend in found.backends:
        facts = vars(lab.facts(backend))
        known = {"device": backend.device, "simulated": backend.simulated, **facts, "kernels": len(facts["kernels"])}
        registered = {kernel: " ".join(dtypes) for kernel, dtypes in facts["kernels"].items()}
        backends[backend.label] = known | {"registered": registered}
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


def differences(one: Mapping[str, Any], other: Mapping[str, Any], across_shards: bool = False) -> str:
    """What keeps the results of two runs from standing in one report; empty if nothing does."""
    first, second = (_identity(json.loads(json.dumps(environment)), across_shards) for environment in (one, other))
    names = [name for name in {**first, **second} if first.get(name) != second.get(name)]
    return "; ".join(f"{name} is {first.get(name)!r} in one and {second.get(name)!r} in the other" for name in names)


def _identity(environment: Mapping[str, Any], across_shards: bool) -> dict[str, Any]:
    settings = environment.get("settings", {})
    identity = {name: settings.get(name) for name in ("seed", "level", "strict", "tf32", "shard")}
    if across_shards:
        identity |= {"shard": None, "the number of shards": settings["shard"][1]}
        identity["the checksum of the selected tests"] = environment.get("selection")
    for label, backend in environment.get("backends", {}).items():
        identity[type_of(label)] = f"Paddle {backend['paddle_version']}" + ", simulated" * backend["simulated"]
    return {"paddle-parity": environment.get("parity"), **identity}
