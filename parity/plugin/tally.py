"""The plugin in the process that reports: it gathers results, writes them out, and settles the exit status."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import pytest

from parity.plugin import options
from parity.result import Result


@dataclass
class Briefing:
    """What a process that collected parity tests knows of the run, besides its results."""

    named: list[str] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    usage_error: str = ""


BRIEFING = pytest.StashKey[Briefing]()


class Tally:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.results: list[Result] = []
        self.errors: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.results += map(Result.from_json, json.loads(getattr(report, "parity_results", "[]")))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if briefing := getattr(node, "workeroutput", {}).get("parity"):
            self.config.stash[BRIEFING] = Briefing(**json.loads(briefing))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        briefing = self.config.stash.get(BRIEFING, None)
        if briefing is None:
            return
        if briefing.usage_error:
            self.errors.append(briefing.usage_error)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif not self.config.option.collectonly:
            idle = self._idle(briefing)
            self.errors += idle
            if idle and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            self._write(session, briefing)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if briefing := self.config.stash.get(BRIEFING, None):
            from parity.report.terminal import summary

            terminalreporter.section("parity")
            unnamed = {name: why for name, why in briefing.absent.items() if name not in briefing.named}
            for line in summary(self.results, unnamed, options.settings(self.config).report):
                terminalreporter.line(line)
            for error in self.errors:
                terminalreporter.line(f"ERROR: {error}", red=True)

    def _idle(self, briefing: Briefing) -> list[str]:
        """A line for each backend that was named and never put to the test."""
        lines = []
        for name in briefing.named:
            results = [result for result in self.results if name in (result.backend, result.label)]
            if not any(result.verdict.ran for result in results):
                why = f"all {len(results)} checks fell back to the CPU or are unsupported"
                why = briefing.absent.get(name) or (why if results else "no selected check applies to it")
                lines.append(f"nothing ran on {name}: {why}")
        return lines

    def _write(self, session: pytest.Session, briefing: Briefing) -> None:
        if folder := options.settings(self.config).report:
            from parity.report.document import Report

            try:
                Report(briefing.environment, self.results).save(folder)
            except OSError as error:
                self.errors.append(f"cannot write the report in {folder}: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
