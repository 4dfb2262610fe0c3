"""A recording: a folder with `recording.json`, and a file of entries for each process. Nothing in it is a pickle."""

from __future__ import annotations

import io
import json
import os
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes

from parity import wire
from parity.backends.base import Backend
from parity.cases.kernels import sample_of
from parity.errors import UsageError
from parity.protocol import RECORDABLE, RECORDING_FORMAT, Observation, Tally, Watched

_ABOUT = "recording.json"
_LENGTH = struct.Struct("<Q")
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, struct.error, MemoryError, OverflowError)


@dataclass
class RecordingInfo:
    """What was run, where, and how it ended."""

    command: list[str]
    backend: str
    device: str
    simulated: bool
    arithmetic: list[str]  # what the backend itself declares
    status: int | None = None  # the script's, negative for a signal; None while it runs
    last_kernel: str | None = None  # the one that was running when a process died
    format: int = RECORDING_FORMAT

    def as_backend(self) -> Backend:
        return Backend(self.backend, self.device, simulated=self.simulated, arithmetic=tuple(self.arithmetic))


@dataclass
class Recording:
    folder: Path
    about: RecordingInfo
    processes: dict[Path, Watched] = field(default_factory=dict)
    _positions: dict[Path, int] = field(default_factory=dict)

    @classmethod
    def create(cls, folder: Path, about: RecordingInfo) -> Recording:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise UsageError(f"{folder} is not empty; a recording needs a folder of its own")
            (recording := cls(folder, about)).save()
        except OSError as error:
            raise UsageError(f"cannot record in {folder}: {error.strerror}") from None
        return recording

    @classmethod
    def open(cls, folder: Path) -> Recording:
        try:
            about = json.loads((folder / _ABOUT).read_text(encoding="utf-8-sig"))
            if about["format"] != RECORDING_FORMAT:
                raise UsageError(
                    f"{folder} is in format {about['format']!r}; this paddle-parity reads {RECORDING_FORMAT}"
                )
            return cls(folder, RecordingInfo(**about))
        except OSError as error:
            raise UsageError(f"{folder} is not a recording: cannot read {_ABOUT} ({error.strerror})") from None
        except _DAMAGE as error:
            raise UsageError(f"{folder / _ABOUT} is damaged ({type(error).__name__}: {error})") from None

    def save(self) -> None:
        (self.folder / _ABOUT).write_text(json.dumps(asdict(self.about), indent=2) + "\n", encoding="utf-8")

    def unread_entries(self) -> Iterator[tuple[Watched, Observation | Tally]]:
        """The whole entries that have been written since the last call, one at a time."""
        for file in sorted(self.folder.glob("*.calls")):
            with file.open("rb") as stream:
                stream.seek(self._positions.setdefault(file, 0))
                while (entry := _next_entry(stream)) is not None:
                    self._positions[file] = stream.tell()
                    if isinstance(entry, Watched):
                        self.processes[file] = entry
                    elif file in self.processes:
                        yield self.processes[file], entry
                    else:
                        raise UsageError(f"{file} is damaged: it does not begin as a recording does")

    def cut_short(self) -> list[Path]:
        """The files that end inside an entry."""
        return [file for file, position in self._positions.items() if position < file.stat().st_size]


def _next_entry(stream: Any) -> Any:
    left = os.fstat(stream.fileno()).st_size - stream.tell() - _LENGTH.size
    if left < 0 or (length := _LENGTH.unpack(stream.read(_LENGTH.size))[0]) > left:
        return None
    data = io.BytesIO(stream.read(length))

    def fill(buffer: memoryview) -> None:
        if data.readinto(buffer) < len(buffer):
            raise ValueError("an entry is shorter than it says")

    try:
        entry = wire.decode(fill, ml_dtypes.bfloat16, most=length)
        if not isinstance(entry, Watched | Tally) and not (RECORDABLE.fullmatch(entry.name) and entry.launches):
            raise ValueError(f"{entry.name!r} is not an op that can be recorded")
        if isinstance(entry, Observation):
            sample_of(entry)  # it raises if the parts do not fit together
    except _DAMAGE as error:
        raise UsageError(f"{stream.name} is damaged ({type(error).__name__}: {error})") from None
    return entry
