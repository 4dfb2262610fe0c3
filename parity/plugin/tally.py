"""The plugin in the process that reports: it gathers results, writes them out, and sets the exit status."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from parity.errors import ParityError, UsageError
from parity.plugin import options
from parity.plugin.briefing import BRIEFING, EARLIER, Briefing
from parity.vocabulary import type_of

if TYPE_CHECKING:  # these need NumPy, which a project that does not use the suite should not have to load
    from parity.report.document import Report
    from parity.report.folder import Folder
    from parity.result import Result


class ResultTally:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings = options.settings(config)
        if self.settings.continue_run and not self.settings.report:
            raise pytest.UsageError("--parity-continue needs --parity-report DIR, the report to go on from")
        self.results: list[Result] = []
        self._test_errors: list[str] = []  # outside any check
        self._write_error = ""
        self._expected: set[str] = set()
        self._earlier: dict[str, Result] = {}
        self._was_finished = False
        self._folder: Folder | None = None
        self._saved: Report | None = None
        self._reasons: list[str] = []
        self._unlaunched: dict[str, list[str]] = {}

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        if self.settings.report and not self.config.option.collectonly:
            self._write(self._open_folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["parity_earlier"] = self.config.stash.get(EARLIER, "")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._hear(getattr(node, "workeroutput", {}).get("parity_briefing"))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._test_errors.append(_error_in(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._hear(getattr(report, "parity_briefing", None))
        results = _results_of(report)
        self.results += results
        failures = [result.id for result in results if result.verdict.failed]
        if not report.failed:
            self._expected.update(failures)
        elif not failures:
            self._test_errors.append(_error_in(report))
        if results and self._folder and not self._write_error:
            self._write(lambda: self._append([result for result in results if result.id not in self._earlier]))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        briefing = self.config.stash.get(BRIEFING, None)
        if briefing and (briefing.ends_run or not self.config.option.collectonly):
            self._conclude(session, briefing)
        if self._folder:
            self._folder.restore()
            self._folder.close()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        """pytest shows one failing test for each finding, unless it is told to be verbose. Our own summary ends it."""
        failed = terminalreporter.stats.get("failed")
        if failed and self.results and self.config.option.verbose <= 0:
            terminalreporter.stats["failed"] = _one_for_each_finding(failed, self.results, self.settings.ops)
        try:
            yield
        finally:
            if failed:
                terminalreporter.stats["failed"] = failed
        if briefing := self.config.stash.get(BRIEFING, None):
            self._summarise(terminalreporter, briefing)

    def _summarise(self, terminalreporter: Any, briefing: Briefing) -> None:
        from parity.known import stale
        from parity.report.terminal import errors, summary, unlaunched

        unnamed = {name: why for name, why in briefing.absent.items() if name not in briefing.named}
        lines = list(briefing.remarks)
        unasked = [name for name in (*self.settings.precisions, *self.settings.modes) if not self._has_result_in(name)]
        if unasked and self.results and not self.settings.shard:
            lines.append(f"no selected check applies to {', '.join(unasked)}")
        if self.settings.continue_run and not briefing.usage_error:
            kept = sum(result.id in self._earlier for result in self.results)
            why = ", since the report there was of a finished run" if self._was_finished else ""
            lines.append(f"--parity-continue kept {kept} result{'s' * (kept != 1)}{why}")
        if self.settings.bundle:
            lines.append("a bundle holds op checks only: the checks of models need the reference")
        if self.settings.known and self.results and not stale.is_partial(vars(self.settings)):
            lines += stale.lines(self.settings.known, self.results)
        lines += unlaunched(self._unlaunched)
        lines += summary(self.results, unnamed, self.settings.report, self.settings.ops)
        if lines or self._reasons:
            terminalreporter.section("parity")
        for line in lines:
            terminalreporter.line(line)
        for line in errors(self._reasons):
            terminalreporter.line(line, red=True)

    def _conclude(self, session: pytest.Session, briefing: Briefing) -> None:
        from parity.report.document import Report
        from parity.verdict.exit import exit_status

        results = {**self._earlier, **{result.id: result for result in self.results}}
        cut_short = session.shouldstop or session.shouldfail or session.exitstatus == pytest.ExitCode.INTERRUPTED
        errors = list(dict.fromkeys(filter(None, [briefing.fatal, *self._test_errors])))
        finished = not (cut_short or briefing.fatal or self._write_error)
        report = Report(briefing.environment, list(results.values()), finished, errors)
        if (folder := self._folder) and not briefing.usage_error:
            self._write(lambda: folder.finish(report))
        run, self._unlaunched = report.run, report.unlaunched
        here = [name for name in briefing.named if type_of(name) not in briefing.elsewhere]
        in_part = run.asked.shard and bool(briefing.elsewhere or self.results)  # with neither, no test was selected
        session.exitstatus, self._reasons = exit_status(
            replace(
                run,
                asked=replace(run.asked, backends=here, absent=briefing.absent, shard=in_part),
                errors=[*filter(None, [self._write_error]), *errors],
                usage_error=briefing.usage_error,
                expected=self._expected,
                pytest_status=session.exitstatus,
            )
        )

    def _has_result_in(self, name: str) -> bool:
        return any(name in (result.precision, result.mode) for result in self.results)

    def _open_folder(self) -> None:
        """Only an unfinished run is continued. Any other report is replaced before the first test starts."""
        from parity.report.document import NAME, Report
        from parity.report.folder import Folder

        assert self.settings.report
        self._folder = Folder(self.settings.report)
        if self.settings.continue_run and (self.settings.report / NAME).exists():
            report = Report.load(self.settings.report)
            self._was_finished = report.finished
            if report.results and not report.finished:
                self._earlier = {result.id: result for result in report.results}
                self.config.stash[EARLIER] = json.dumps(
                    [report.environment, [result.to_json() for result in report.results]]
                )
                return
        self._folder.clear()

    def _hear(self, text: str | None) -> None:
        earlier = self.config.stash.get(BRIEFING, Briefing())
        if text and not earlier.ends_run:
            self.config.stash[BRIEFING] = briefing = Briefing(**json.loads(text))
            briefing.absent |= earlier.absent  # one host may lack what another has

    def _append(self, results: list[Result]) -> None:
        from parity.report.document import Report

        assert self._folder
        if self._saved is None:
            self._saved = Report(self.config.stash[BRIEFING].environment, [*self._earlier.values()], finished=False)
            self._folder.save(self._saved)
        for result in results:
            self._folder.append(self._saved, result)

    def _write(self, action: Callable[[], None]) -> None:
        try:
            action()
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        except ParityError as error:
            self._write_error = self._session.shouldfail = str(error)


def _one_for_each_finding(reports: list[Any], results: list[Result], named_ops: Sequence[str]) -> list[Any]:
    from parity.report.findings import findings

    examples = {finding.example.id for finding in findings(results, named_ops)}
    failures = ((report, {result.id for result in _results_of(report) if result.verdict.failed}) for report in reports)
    return [report for report, ids in failures if not ids or ids & examples]


def _results_of(report: pytest.TestReport) -> list[Result]:
    if not hasattr(report, "parity_results"):
        return []
    from parity.result import Result

    return [Result.from_json(entry) for entry in json.loads(report.parity_results)]


def _error_in(report: pytest.TestReport | pytest.CollectReport) -> str:
    message = (
        getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
        or report.longreprtext.strip().rpartition("\n")[2]
    )
    return f"{report.nodeid} failed outside any check: {message.partition(chr(10))[0][:300]}"
