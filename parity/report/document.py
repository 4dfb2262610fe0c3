"""`report.json`: the stored form of a run. It holds a result on each line, and is valid JSON after every one."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parity.errors import UsageError
from parity.report import coverage
from parity.report.findings import findings
from parity.report.upgrade import upgraded
from parity.result import Result
from parity.verdict.exit import Asked, Run
from parity.vocabulary import type_of

FORMAT = 1
NAME = "report.json"
PAGE = "report.html"


@dataclass
class Report:
    environment: dict[str, Any]
    results: list[Result]
    finished: bool = True  # False while the run goes on, or if it was cut short
    errors: list[str] = field(default_factory=list)  # what went wrong outside any check

    @classmethod
    def load(cls, where: Path) -> Report:
        """Read a report from its folder, or from its `report.json`."""
        file = where / NAME if where.is_dir() else where
        try:
            document = _parse(file.read_text(encoding="utf-8-sig"))
            if document["format"] != FORMAT:
                raise UsageError(f"{file} is in format {document['format']!r}; this paddle-parity reads {FORMAT}")
            results = [Result.from_json(upgraded(entry)) for entry in document["results"]]
            return cls(
                dict(document["environment"]), results, document.get("finished", True), document.get("errors", [])
            )
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{file} is damaged, or is not a report ({type(error).__name__}: {error})") from None

    @property
    def run(self) -> Run:
        """What its exit status follows from."""
        settings, absent = self.environment.get("settings", {}), self.environment.get("absent", {})
        precisions, modes = settings.get("precisions", ()), settings.get("modes", ())
        named, required = self.environment.get("named", ()), self.environment.get("required", ())
        asked = Asked(named, absent, precisions, modes, required, shard=bool(settings.get("shard")))
        return Run(self.results, asked, self.errors, gate=settings.get("gate", "all"))

    @property
    def named_ops(self) -> list[str]:
        return self.environment.get("settings", {}).get("ops", [])

    def registered(self, label: str) -> dict[str, list[str]]:
        """The dtypes in which a backend registers each kernel."""
        described = self.environment.get("backends", {})
        own: Any = next((facts for name, facts in described.items() if type_of(name) == type_of(label)), {})
        return {kernel: dtypes.split() for kernel, dtypes in own.get("registered", {}).items()}

    @property
    def unlaunched(self) -> dict[str, list[str]]:
        """After a whole run of the op checks, the kernels that each device registers and no check launched."""
        if not (self.finished and self.environment.get("all_ops")) or self.environment["settings"].get("shard"):
            return {}
        labels = dict.fromkeys(result.label for result in self.results if result.backend != "cpu")
        results = {label: [result for result in self.results if result.label == label] for label in labels}
        return {label: coverage.unlaunched(own, self.registered(label)) for label, own in results.items()}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        environment, errors = json.dumps(self.environment), json.dumps(self.errors)
        findings_json = json.dumps([finding.to_json() for finding in findings(self.results, self.named_ops)])
        head = f'{{"format": {FORMAT}, "environment": {environment}, "errors": {errors}, "findings": {findings_json}'
        head += f', "unlaunched": {json.dumps(self.unlaunched)}, "results": ['
        draft = folder / f"{NAME}.part"  # a full disk must not cost the report that is already there
        try:
            draft.write_bytes(head.encode() + b",".join(map(_line, self.results)) + _tail(self.finished))
            draft.replace(folder / NAME)
        finally:
            draft.unlink(missing_ok=True)
        (folder / PAGE).unlink(missing_ok=True)  # it shows another run
        for result in self.results:
            _write_reproducer(result, folder)

    def append(self, result: Result, folder: Path) -> None:
        """Add a result to the saved, unfinished report, in one write over its tail."""
        tail = _tail(finished=False)
        text = (b"," if self.results else b"") + _line(result) + tail
        with open(folder / NAME, "r+b", buffering=0) as file:
            end = file.seek(-len(tail), os.SEEK_END)
            try:
                if file.write(text) != len(text):
                    raise OSError("the disk is full")
            except OSError:
                os.pwrite(file.fileno(), tail, end)
                file.truncate(end + len(tail))
                raise
        self.results.append(result)
        _write_reproducer(result, folder)


def _write_reproducer(result: Result, folder: Path) -> None:
    """A result carries its script, so that it arrives from another host or shard too."""
    scripts = {result.repro: result.diagnosis.get("script"), **{blame.repro: blame.script for blame in result.blames}}
    for repro, script in scripts.items():
        if repro and script:
            (folder / "repro").mkdir(exist_ok=True)
            (folder / "repro" / Path(repro).name).write_text(script, encoding="utf-8")


def _line(result: Result) -> bytes:
    return b"\n" + json.dumps(result.to_json()).encode()


def _tail(finished: bool) -> bytes:
    return b'\n], "finished": %s}\n' % json.dumps(finished).encode()


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # a write that was cut off costs only its own line
        return json.loads(text.rpartition("\n")[0].rstrip(",") + _tail(finished=False).decode())
