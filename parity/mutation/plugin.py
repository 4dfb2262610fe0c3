"""A copy of a plug-in's source, built with its owner's command. The original is never written to."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from parity.errors import UsageError
from parity.mutation.mutants import Mutant

_LINES_SHOWN = 15


class Plugin:
    """Raises `UsageError` if the source does not build as it is, or the build leaves no library in `library`."""

    def __init__(self, source: Path, command: str, library: Path, scratch: Path) -> None:
        self.source, self._command = shutil.copytree(source, scratch / "source", ignore_dangling_symlinks=True), command
        self.library = self.source / library
        if (built := self._build()).returncode:
            output = "\n".join(built.stdout.splitlines()[-_LINES_SHOWN:])
            raise UsageError(f"the source does not build as it is: the command exits with {built.returncode}\n{output}")
        if not any(self.library.glob("*.so")):
            raise UsageError(f"the build leaves no .so file in {str(library)!r}; name its folder with --library")
        self._original, self.original_library = self._digest(), scratch / "original"
        self.original_library.mkdir()
        for file in self.library.glob("*.so"):
            shutil.copy(file, self.original_library)

    @contextlib.contextmanager
    def mutated(self, mutant: Mutant) -> Iterator[bool]:
        """Builds the mutant, and yields whether it compiles."""
        file = self.source / mutant.function.file
        original = file.read_bytes()
        file.write_bytes(mutant.applied_to(original))
        try:
            yield not self._build().returncode
        finally:
            file.write_bytes(original)

    def line(self, mutant: Mutant) -> str:
        """The line that the mutant changes, as it stands now."""
        lines = (self.source / mutant.function.file).read_bytes().split(b"\n")
        return lines[mutant.line - 1].decode(errors="replace").strip()

    @property
    def is_original(self) -> bool:
        """Whether the last build gave the same code as the first."""
        return self._digest() == self._original

    def _digest(self) -> list[bytes]:
        return [hashlib.sha256(file.read_bytes()).digest() for file in sorted(self.library.glob("*.so"))]

    def _build(self) -> subprocess.CompletedProcess[str]:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
        return subprocess.run(self._command, shell=True, cwd=self.source, text=True, errors="replace", **output)  # type: ignore[call-overload]
