"""Samples and truths, kept between runs. Nothing that a device returned is kept, and no verdict depends on a hit."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import platform
import shutil
import zlib
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ml_dtypes

import parity
from parity import wire
from parity.cache import cache_dir

_EDITIONS = 3  # the most recently used are kept; each is of one seed, source, processor and set of libraries


def read(key: str, seed: int) -> Any:
    """The stored value, or None if it is absent or damaged."""
    try:
        data = _file(key, seed).read_bytes()
    except OSError:
        return None
    checksum, body = data[:4], data[4:]
    return wire.decode(io.BytesIO(body).readinto, ml_dtypes.bfloat16) if body and checksum == _checksum(body) else None


def write(key: str, seed: int, value: Any) -> None:
    file, body = _file(key, seed), b"".join(wire.encode(value))
    draft = file.with_suffix(f".{os.getpid()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(body) + body)
        draft.replace(file)
    except OSError:  # a full or read-only disk only makes the next run slower
        with contextlib.suppress(OSError):
            draft.unlink()


def _file(key: str, seed: int) -> Path:
    return _edition(cache_dir(), seed) / hashlib.sha256(key.encode()).hexdigest()[:24]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


@cache
def _edition(root: Path, seed: int) -> Path:
    folder = root / "truths" / f"{_fingerprint()}-{seed}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        for old in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-_EDITIONS]:
            shutil.rmtree(old, ignore_errors=True)
    return folder


@cache
def _fingerprint() -> str:
    digest = hashlib.sha256(repr([_processor(), *map(version, ("numpy", "scipy", "ml_dtypes"))]).encode())
    for file in sorted(Path(parity.__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _processor() -> str:
    """Inputs are drawn with NumPy's `exp` and the like, whose last bit depends on the vector unit."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), platform.machine())
    return platform.machine()
