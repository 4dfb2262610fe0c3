"""The plugin in the process that reports: it gathers results, writes them out, and settles the exit status."""

from __future__ import annotations

import json
from typing import Any

import pytest

from parity.errors import UsageError
from parity.plugin import options
from parity.plugin.briefing import BRIEFING, EARLIER, Briefing
from parity.report import document
from parity.report.document import Report
from parity.result import Result
from parity.vocabulary import type_of


class Tally:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings = options.settings(config)
        self.results: list[Result] = []
        self.errors: list[str] = []
        self._earlier = self._load_earlier()
        self._earlier_ids = {result.id for result in self._earlier.results}
        self._saved: Report | None = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["parity_earlier"] = self.config.stash.get(EARLIER, "")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._hear(getattr(node, "workeroutput", {}).get("parity_briefing"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._hear(getattr(report, "parity_briefing", None))
        for result in map(Result.from_json, json.loads(getattr(report, "parity_results", "[]"))):
            self.results.append(result)
            if self.settings.report and not self.errors and result.id not in self._earlier_ids:
                self._write(result)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        briefing = self.config.stash.get(BRIEFING, None)
        if briefing and briefing.usage_error:
            self.errors.append(briefing.usage_error)
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif briefing and not self.config.option.collectonly:
            cut_short = session.shouldstop or session.shouldfail or session.exitstatus == pytest.ExitCode.INTERRUPTED
            self.errors += filter(None, [briefing.fatal])
            self._finish_report(briefing, finished=not (cut_short or self.errors))
            if self.errors:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif not cut_short:
                self._settle(session, briefing)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if (briefing := self.config.stash.get(BRIEFING, None)) is None:
            return
        from parity.known import stale
        from parity.report.terminal import summary

        unnamed = {name: why for name, why in briefing.absent.items() if name not in briefing.named}
        lines = list(summary(self.results, unnamed, self.settings.report))
        if self.settings.bundle:
            lines.append("a bundle holds op checks only: layer, training and resume checks need the reference")
        if self.settings.known and self.results:
            lines += stale.lines(self.settings.known, self.results)
        if lines or self.errors:
            terminalreporter.section("parity")
        for line in lines:
            terminalreporter.line(line)
        for error in self.errors:
            terminalreporter.line(f"ERROR: {error}", red=True)

    def _load_earlier(self) -> Report:
        folder = self.settings.report
        if self.settings.go_on and not folder:
            raise pytest.UsageError("--parity-continue needs --parity-report DIR, the report to go on from")
        if not (self.settings.go_on and folder and (folder / document.NAME).exists()):
            return Report({}, [])
        try:
            report = Report.load(folder)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        self.config.stash[EARLIER] = json.dumps([report.environment, [result.to_json() for result in report.results]])
        return report

    def _hear(self, text: str | None) -> None:
        earlier = self.config.stash.get(BRIEFING, Briefing())
        if text and not (earlier.fatal or earlier.usage_error):
            self.config.stash[BRIEFING] = briefing = Briefing(**json.loads(text))
            briefing.absent |= earlier.absent  # one host may lack what another has

    def _write(self, result: Result) -> None:
        assert self.settings.report
        try:
            if self._saved is None:
                self._saved = Report(self.config.stash[BRIEFING].environment, [*self._earlier.results], finished=False)
                self._saved.save(self.settings.report)
            self._saved.append(result, self.settings.report)
        except OSError as error:
            self._cannot_write(error)

    def _finish_report(self, briefing: Briefing, finished: bool) -> None:
        if self.settings.report:
            from parity.report import page

            results = {result.id: result for result in (*self._earlier.results, *self.results)}
            report = Report(briefing.environment, list(results.values()), finished)
            try:
                report.save(self.settings.report)
                page.draw(report, self.settings.report)
            except OSError as error:
                self._cannot_write(error)

    def _cannot_write(self, error: OSError) -> None:
        message = f"cannot write the report in {self.settings.report}: {error}"
        self.errors = list(dict.fromkeys([*self.errors, message]))
        self._session.shouldfail = message

    def _settle(self, session: pytest.Session, briefing: Briefing) -> None:
        """Status 5 if a backend was named and never put to the test; an empty shard is no error."""
        for name in Report(briefing.environment, self.results).idle():
            if type_of(name) not in briefing.elsewhere:
                results = [result for result in self.results if name in (result.backend, result.label)]
                why = f"all {len(results)} checks fell back to the CPU or are unsupported"
                why = briefing.absent.get(name) or (why if results else "no selected check applies to it")
                self.errors.append(f"nothing ran on {name}: {why}")
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            if self.errors:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            elif briefing.elsewhere:
                session.exitstatus = pytest.ExitCode.OK
