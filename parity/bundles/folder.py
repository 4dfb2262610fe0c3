"""A bundle on disk: `bundle.json`, and for each check a JSON file and a safetensors file, with their checksums."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import parity
from parity import arrays
from parity.bundles.records import StoredCall, pack, unpack
from parity.checks.ops.check import OpCheck
from parity.errors import Damaged, ParityError, UsageError
from parity.judge.arithmetic import Arithmetic
from parity.settings import Settings

FORMAT = 2  # a sample of format 1 lacks the fields for None sizes and second gradients, which have defaults
MANIFEST = "bundle.json"
_BINDING = ("seed", "level", "arithmetic", "tf32")  # the inputs and budgets follow from these
_SELECTING = ("ops", "precisions", "modes")
_SUFFIXES = (".json", ".safetensors")


def key_of(check: OpCheck, settings: Settings) -> str:
    """The name of a check's files. It holds all that its records depend on within one bundle."""
    declared = re.sub(r"[^\w.]+", "-", str(check.arithmetic(settings)))
    return "-".join(filter(None, [check.name, check.variant, check.target.mode, check.target.precision, declared]))


@dataclass(frozen=True, eq=False)
class Bundle:
    folder: Path
    settings: Mapping[str, Any]  # those that it was recorded with
    checks: Mapping[str, Mapping[str, Any]]  # by key: the op, the arithmetic, and each file's size and checksum

    @classmethod
    def open(cls, folder: Path) -> Bundle:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] not in (1, FORMAT):
                raise UsageError(
                    f"the bundle {folder} has format {manifest['format']!r}, not 1 or {FORMAT}; record it again"
                )
            intact = manifest.pop("sha256") == _checksum_of(manifest)
        except OSError as error:
            raise UsageError(f"{folder} is not a bundle: cannot read {MANIFEST}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError):
            intact = False
        if not intact:
            raise _damaged(folder, f"{MANIFEST} does not match its checksum")
        return cls(folder, manifest["settings"], manifest["checks"])

    def completing(self, given: Mapping[str, Any]) -> Settings:
        """The settings as typed, with the recorded ones for those that were not."""
        typed = Settings.parse(given)
        recorded: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in self.settings.items()
        }
        for name in _BINDING:
            if given.get(name) is not None and getattr(typed, name) != recorded[name]:
                values = f"{name} {recorded[name]!r}, not {getattr(typed, name)!r}"
                raise UsageError(f"the bundle {self.folder} was recorded with {values}")
        return Settings(**vars(typed) | {name: value for name, value in recorded.items() if given.get(name) is None})

    def require_whole(self, key: str) -> None:
        """A quick look, before anything runs. The checksum is verified when a file is read."""
        for suffix in _SUFFIXES:
            file = self.folder / (key + suffix)
            if not file.is_file():
                raise _damaged(self.folder, f"{file.name} is missing")
            if file.stat().st_size != (size := self.checks[key][suffix]["bytes"]):
                raise _damaged(self.folder, f"{file.name} has {file.stat().st_size} bytes, not {size}")

    def read(self, key: str) -> list[StoredCall]:
        return unpack(json.loads(self._verified(key, ".json")), arrays.decode(self._verified(key, ".safetensors")))

    def arithmetic(self, key: str) -> Arithmetic:
        return Arithmetic(**self.checks[key]["arithmetic"])

    def _verified(self, key: str, suffix: str) -> bytes:
        try:
            data = (self.folder / (key + suffix)).read_bytes()
        except OSError as error:
            raise _damaged(self.folder, f"cannot read {key}{suffix}: {error.strerror}") from None
        if hashlib.sha256(data).hexdigest() != self.checks[key][suffix]["sha256"]:
            raise _damaged(self.folder, f"{key}{suffix} does not match its checksum")
        return data


def write(
    folder: Path, settings: Settings, paddle: str, checks: Iterable[tuple[OpCheck, Sequence[StoredCall]]]
) -> Bundle:
    """The bundle appears whole or not at all, and an earlier one stays until then."""
    folder = folder.resolve()
    partial = folder.with_name(f"{folder.name}.partial-{os.getpid()}")
    try:
        _require_replaceable(folder)
        partial.mkdir(parents=True)
        manifest = {
            "format": FORMAT,
            "parity": parity.__version__,
            "paddle": paddle,
            "settings": {name: getattr(settings, name) for name in (*_BINDING, *_SELECTING)},
            "checks": {key_of(check, settings): _store(partial, check, settings, records) for check, records in checks},
        }
        (partial / MANIFEST).write_text(json.dumps({**manifest, "sha256": _checksum_of(manifest)}, indent=1))
        _require_replaceable(folder)
        if folder.exists():
            shutil.rmtree(folder)
        partial.rename(folder)
    except OSError as error:
        raise ParityError(f"cannot write the bundle {folder}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Bundle.open(folder)


def _store(folder: Path, check: OpCheck, settings: Settings, records: Sequence[StoredCall]) -> dict[str, Any]:
    described, tensors = pack(records)
    entry = {"op": check.name, "arithmetic": vars(check.arithmetic(settings))}
    for suffix, data in zip(_SUFFIXES, (json.dumps(described).encode(), arrays.encode(tensors)), strict=True):
        (folder / (key_of(check, settings) + suffix)).write_bytes(data)
        entry[suffix] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    return entry


def _require_replaceable(folder: Path) -> None:
    """Raise unless the folder may be replaced. Only a bundle's own files are ever deleted."""
    try:
        keys = json.loads((folder / MANIFEST).read_bytes())["checks"]
        own = {MANIFEST, *(key + suffix for key in keys for suffix in _SUFFIXES)}
    except (OSError, ValueError, TypeError, KeyError):
        own = set()
    if folder.exists() and (others := sorted(set(os.listdir(folder)) - own)):
        raise UsageError(f"{folder} holds {others[0]}, which is no part of a bundle; name a new or an empty folder")


def _checksum_of(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _damaged(folder: Path, why: str) -> Damaged:
    return Damaged(f"the bundle {folder} is damaged: {why}. Copy or record it again")
