"""A report's folder, held by one run at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from parity.errors import ParityError, UsageError
from parity.report.document import NAME, PAGE, Report
from parity.result import Result


class Folder:
    """Raises `UsageError` if another run is writing there. Every failure to write is a `ParityError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._replaced: dict[Path, bytes | None] = {}
        self._lock = filelock.FileLock(path / ".lock", timeout=0)
        with self._writing():
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise UsageError(f"another run is writing its report in {path}; name another folder") from None

    def clear(self) -> None:
        """Put an unfinished, empty report there at once, so that a run which is killed leaves no old passes behind."""
        with self._writing():
            files = (self.path / NAME, self.path / PAGE)
            self._replaced = {file: file.read_bytes() if file.is_file() else None for file in files}
            for file in files:
                file.unlink(missing_ok=True)
            Report({}, [], finished=False).save(self.path)

    def save(self, report: Report) -> None:
        with self._writing():
            report.save(self.path)
        self._replaced = {}

    def append(self, report: Report, result: Result) -> None:
        with self._writing():
            report.append(result, self.path)

    def finish(self, report: Report) -> None:
        from parity.report import page  # Jinja is slow to import

        self.save(report)
        with self._writing():
            page.draw(report, self.path)

    def restore(self) -> None:
        """Undo `clear`, after a run that turned out to be none: a mistyped name, or no test of ours."""
        with contextlib.suppress(OSError):
            for file, content in self._replaced.items():
                file.unlink(missing_ok=True) if content is None else file.write_bytes(content)

    def close(self) -> None:
        self._lock.release()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ParityError(f"cannot write the report in {self.path}: {error}") from None
