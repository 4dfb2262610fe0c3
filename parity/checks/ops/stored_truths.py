"""Truths and budgets kept on disk between runs. Nothing that a device returned is ever kept."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import platform
import shutil
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path

import parity
from parity import wire
from parity.cache import cache_dir
from parity.cases.samples import Sample
from parity.checks.ops.expectation import Expect, NoAnswer, Truth
from parity.judge.compare import Expected

# A small truth costs Python's overhead, and a large one little more than reading it back would.
_MOST_ELEMENTS = 1 << 12
_EDITIONS = 3  # the most recently used are kept; each is of one seed, source and set of libraries


@contextlib.contextmanager
def stored(compute: Expect, key: str, seed: int) -> Iterator[Expect]:
    """`compute`, for samples that `key`, `seed` and their own names identify."""
    file = _edition(cache_dir(), seed) / hashlib.sha256(key.encode()).hexdigest()[:24]
    known = _read(file)
    before = len(known)

    def expect(sample: Sample) -> Truth:
        truth = known[sample.name] if sample.name in known else compute(sample)
        if isinstance(truth, NoAnswer) or sum(each.value.size for each in truth) <= _MOST_ELEMENTS:
            known[sample.name] = truth
        return truth

    yield expect
    if len(known) > before:
        with contextlib.suppress(OSError):  # the verdict does not depend on it
            _write(file, known)


def _read(file: Path) -> dict[str, Truth]:
    """Nothing, if it is absent or damaged."""
    try:
        data = file.read_bytes()
    except OSError:
        return {}
    if data[:4] != _checksum(data[4:]) or not data[4:]:
        return {}
    return {
        name: NoAnswer[truth] if isinstance(truth, str) else [Expected(**each) for each in truth]
        for name, truth in wire.decode(io.BytesIO(data[4:]).readinto).items()
    }


def _write(file: Path, known: dict[str, Truth]) -> None:
    plain = {name: x.name if isinstance(x, NoAnswer) else list(map(vars, x)) for name, x in known.items()}
    data = b"".join(wire.encode(plain))
    draft = file.with_suffix(f".{os.getpid()}")
    draft.write_bytes(_checksum(data) + data)
    draft.replace(file)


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


def _fingerprint() -> str:
    """Of all that decides a sample or its truth."""
    package = Path(parity.__file__).parent
    digest = hashlib.sha256(repr([_processor(), *map(version, ("numpy", "scipy", "ml_dtypes"))]).encode())
    for part in ("cases/**/*.py", "judge/**/*.py", "checks/ops/*.py", "wire.py"):
        for file in sorted(package.glob(part)):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _processor() -> str:
    """Inputs are drawn with NumPy's `exp` and the like, whose last bit depends on the vector unit."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), platform.machine())
    return platform.machine()
