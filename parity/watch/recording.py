"""A recording: a folder with `recording.json`, and files of entries for each process. Nothing in it is a pickle."""

from __future__ import annotations

import contextlib
import json
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes

from parity import wire
from parity.backends.base import Backend
from parity.cases.kernels import main_launch, sample_of
from parity.errors import UsageError
from parity.protocol.collectives import Exchange
from parity.protocol.log import last_kernel
from parity.protocol.recording import (
    RECORDABLE,
    RECORDING_FORMAT,
    STOPPED,
    UNCAUGHT,
    Losses,
    Observation,
    Tally,
    Unseen,
    Watched,
)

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
    deaths: dict[str, str] = field(default_factory=dict)  # how processes died, by the kernel that was running, if any
    sizes: dict[str, int] = field(default_factory=dict)  # of each process's file, once the script has ended
    format: int = RECORDING_FORMAT

    def as_backend(self) -> Backend:
        return Backend(self.backend, self.device, simulated=self.simulated, arithmetic=tuple(self.arithmetic))


@dataclass
class Recording:
    folder: Path
    about: RecordingInfo
    is_kept: bool = True  # if not, each part is deleted once it has been read
    processes: dict[str, Watched] = field(default_factory=dict)
    _positions: dict[Path, int] = field(default_factory=dict)
    _last: Observation | None = None

    @classmethod
    def create(cls, folder: Path, about: RecordingInfo, is_kept: bool = True) -> Recording:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise UsageError(f"{folder} is not empty; a recording needs a folder of its own")
            (recording := cls(folder, about, is_kept)).save()
        except OSError as error:
            raise UsageError(f"cannot record in {folder}: {error.strerror}") from None
        return recording

    @classmethod
    def open(cls, folder: Path) -> Recording:
        try:
            about = json.loads((folder / _ABOUT).read_text(encoding="utf-8-sig"))
            if about["format"] not in (1, RECORDING_FORMAT):
                raise UsageError(f"{folder} is in format {about['format']!r}, not in 1 or {RECORDING_FORMAT}")
            if kernel := about.pop("last_kernel", None):  # format 1 has this in place of `deaths`
                about["deaths"] = {kernel: f"the script died in {kernel}"}
            return cls(folder, RecordingInfo(**about))
        except OSError as error:
            raise UsageError(f"{folder} is not a recording: cannot read {_ABOUT} ({error.strerror})") from None
        except _DAMAGE as error:
            raise UsageError(f"{folder / _ABOUT} is damaged ({type(error).__name__}: {error})") from None

    def save(self) -> None:
        draft = self.folder / f"{_ABOUT}.part"  # a full disk must not cost the one that is there
        draft.write_text(json.dumps(asdict(self.about), indent=2) + "\n", encoding="utf-8")
        draft.replace(self.folder / _ABOUT)

    def unread_entries(self) -> Iterator[tuple[str, Observation | Tally | Unseen | Losses | Exchange]]:
        """The whole entries that have been written since the last call, one at a time, each with its process."""
        files = sorted(self.folder.glob("*.calls"))
        last_parts = {_process_of(file): file for file in files}
        for file in files:
            process = _process_of(file)
            with file.open("rb") as stream:
                stream.seek(self._positions.setdefault(file, 0))
                while (entry := _next_entry(stream)) is not None:
                    self._positions[file] = stream.tell()
                    if isinstance(entry, Watched):
                        self.processes[process] = entry
                    elif process in self.processes:
                        self._last = entry if isinstance(entry, Observation) else self._last
                        yield process, entry
                    else:
                        raise UsageError(f"{file} is damaged: it does not begin as a recording does")
            if not self.is_kept and file != last_parts[process] and self._positions[file] == file.stat().st_size:
                file.unlink()
                del self._positions[file]
                self.about.sizes.pop(file.name, None)

    def finish(self, status: int) -> None:
        """Enter how the script ended. The logs are then no longer needed."""
        self.about.status, self.about.deaths = status, self._deaths_in_logs()
        self.about.sizes = {file.name: file.stat().st_size for file in self.folder.glob("*.calls")}
        with contextlib.suppress(OSError):  # it then reads as unfinished
            self.save()
            for file in self.logs():
                file.unlink(missing_ok=True)

    def logs(self) -> list[Path]:
        """A process deletes its log when it ends in good order. So these are of processes that did not."""
        return sorted(self.folder.glob("*.log"))

    def deaths(self) -> dict[str, str]:
        """How processes died, by the kernel that was running. If watching itself was killed, only the logs tell."""
        if self.about.status is not None:
            return self.about.deaths
        last = f"; the last kernel to finish was {main_launch(self._last).kernel}" if self._last else ""
        running = [kernel for kernel in self._deaths_in_logs() if kernel]
        unfinished = "the recording is unfinished"
        return {kernel: f"{unfinished}, and ends in {kernel}" for kernel in running} or {"": unfinished + last}

    def stops(self) -> list[str]:
        """Why watching had to stop, in the processes in which it did."""
        reasons = (file.name.partition(".")[2].removesuffix(STOPPED) for file in self.folder.glob(f"*{STOPPED}"))
        return sorted(set(reasons)) if self.folder.is_dir() else [f"{self.folder} was deleted"]

    def damage(self) -> Iterator[str]:
        """Describes the files that are not whole, once all have been read."""
        for file in dict.fromkeys([*self._positions, *(self.folder / name for name in self.about.sizes)]):
            size = file.stat().st_size if file.is_file() else 0
            if self._positions.get(file, 0) < size:
                yield f"{file} ends inside an entry"
            elif size < (recorded := self.about.sizes.get(file.name, 0)):
                yield f"{file} has {size:,} of the {recorded:,} bytes that were recorded"

    def _deaths_in_logs(self) -> dict[str, str]:
        """A process that launched nothing, such as a launcher, may end in any way."""
        deaths = {}
        for file in self.logs():
            log = file.read_text(errors="replace")
            if error := re.search(f"^{UNCAUGHT}(.*)", log, re.MULTILINE):
                deaths[""] = f"a watched process ended in {error[1]}"
            elif kernel := last_kernel(log):
                deaths[kernel] = f"the script died in {kernel}"
            elif file.stem in map(_process_of, self.folder.glob("*.calls")):
                deaths[""] = "a watched process died, or is still running"
        return deaths


def _process_of(file: Path) -> str:
    """A process's files have its name, and then the number of the part."""
    return re.sub(r"\.\d{6}$", "", file.stem)


def _next_entry(stream: Any) -> Any:
    left = os.fstat(stream.fileno()).st_size - stream.tell() - _LENGTH.size
    if left < 0 or (length := _LENGTH.unpack(stream.read(_LENGTH.size))[0]) > left:
        return None
    try:
        entry = wire.loads(stream.read(length), ml_dtypes.bfloat16)
        if not isinstance(entry, Watched | Tally | Unseen | Losses | Exchange) and not (
            RECORDABLE.fullmatch(entry.name) and entry.launches
        ):
            raise ValueError(f"{entry.name!r} is not an op that can be recorded")
        if isinstance(entry, Observation):
            sample_of(entry)  # it raises if the parts do not fit together
    except _DAMAGE as error:
        raise UsageError(f"{stream.name} is damaged ({type(error).__name__}: {error})") from None
    return entry
