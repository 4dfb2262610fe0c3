"""What a report says of where it was made."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import zlib
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

import parity
from parity.vocabulary import type_of

if TYPE_CHECKING:
    from parity.runner.discovery import Discovery
    from parity.runner.pool import WorkerPool
    from parity.settings import Settings

_STEERING = ("FLAGS_", "CUSTOM_DEVICE_", "PARITY_SIM_")  # the variables that change what a device computes
_SHELL = "shell's device variables"
_STORED_AS = {"continue_run": "go_on"}  # the names that reports have always used
_DECIDING = ("seed", "level", "strict", "tf32", "shard", "cases_limit", "gate", "nondeterministic")


def describe(pool: WorkerPool, discovered: Discovery) -> dict[str, Any]:
    backends = {}
    for backend in discovered.backends:
        facts = {name: value for name, value in vars(pool.facts(backend)).items() if name != "known_kernels"}
        known = {"device": backend.device, "simulated": backend.simulated, **facts, "kernels": len(facts["kernels"])}
        registered = {kernel: " ".join(dtypes) for kernel, dtypes in facts["kernels"].items()}
        backends[backend.label] = known | {"registered": registered}
    return {
        "parity": parity.__version__,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "settings": {_STORED_AS.get(name, name): _plain(value) for name, value in vars(pool.settings).items()},
        "backends": backends,
        "absent": discovered.absent,
        "checksums": _checksums(pool.settings),
    }


def _checksums(settings: Settings) -> dict[str, int]:
    """The checksums of the files and variables that affect a run, but that its options only point to."""
    files = {"known failures": settings.known, "list of calls": settings.cases}
    files["bundle"] = settings.bundle and settings.bundle / "bundle.json"
    steering = sorted(item for item in os.environ.items() if item[0].startswith(_STEERING))
    return {name: checksum_of([file]) for name, file in files.items() if file} | {
        _SHELL: zlib.crc32(repr(steering).encode())
    }


def checksum_of(files: Iterable[Path]) -> int:
    """One checksum of these files. An unreadable one counts as empty, and is reported by whatever needs it."""
    checksum = 0
    for file in files:
        with contextlib.suppress(OSError):
            checksum = zlib.crc32(file.read_bytes(), checksum)
    return checksum


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def differences(one: Mapping[str, Any], other: Mapping[str, Any], across_shards: bool = False) -> str:
    """What keeps the results of two runs from standing in one report; empty if nothing does."""
    first, second = (_identity(json.loads(json.dumps(environment)), across_shards) for environment in (one, other))
    names = [name for name in {**first, **second} if first.get(name) != second.get(name)]
    return "; ".join(f"{name} is {first.get(name)!r} in one and {second.get(name)!r} in the other" for name in names)


def _identity(environment: Mapping[str, Any], across_shards: bool) -> dict[str, Any]:
    """Shards may run on other machines and cards, with a plug-in that each has built for itself."""
    settings = environment.get("settings", {})
    identity = {name: settings.get(name) for name in _DECIDING}
    identity |= {"arithmetic": sorted(settings.get("arithmetic", ())), "mnist": bool(settings.get("mnist"))}
    identity |= {"sample": settings.get("sample"), "elements": settings.get("elements", 0)}
    identity["the checksum of the selected tests"] = environment.get("selection")
    checksums = dict(environment.get("checksums", {}))
    for label, backend in environment.get("backends", {}).items():
        name = type_of(label)
        identity[name] = f"Paddle {backend['paddle_version']}" + (", simulated" if backend["simulated"] else "")
        identity[f"the commit of Paddle on {name}"] = backend.get("paddle_commit")
        checksums[f"kernels of {name}"] = zlib.crc32(json.dumps(backend.get("registered"), sort_keys=True).encode())
        checksums |= (
            {}
            if across_shards
            else {f"plug-in {file}": checksum for file, checksum in backend.get("plugins", {}).items()}
        )
    if across_shards:
        identity |= {"shard": None, "the number of shards": settings["shard"][1]}
        checksums.pop(_SHELL, None)
    identity |= {f"the checksum of the {name}": value for name, value in checksums.items()}
    return {"paddle-parity": environment.get("parity"), **identity}
