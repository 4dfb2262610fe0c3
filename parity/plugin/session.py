"""The plugin in a process that collects and runs tests. Under xdist there is one in each of its workers."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from typing import Any

import pytest

from parity.checks.base import Check, execute
from parity.checks.selection import Selection
from parity.errors import Unavailable, UsageError
from parity.known import entries
from parity.plugin import collection, markers, options
from parity.plugin.tally import BRIEFING, Briefing
from parity.report.environment import describe
from parity.result import Result, Verdict
from parity.runner import discovery
from parity.runner.lab import Lab
from parity.vocabulary import BACKENDS

_SUITE = "parity/suite/"


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings = options.settings(config)
        self.lab = Lab(self.settings)
        config.add_cleanup(self.lab.close)
        self.briefing = config.stash[BRIEFING] = Briefing()
        self.known: list[entries.Entry] = []
        self._results: dict[pytest.Item, list[Result]] = defaultdict(list)

    @cached_property
    def selection(self) -> Selection:
        self.known = entries.load(self.settings.known) if self.settings.known else []
        expression = self.config.option.markexpr
        devices = [discovery.canonical(name) for name in self.settings.devices]
        marked = [name for name in markers.named(expression) if name in BACKENDS]
        types = {name.partition(":")[0] for name in devices}
        self.briefing.named = [*devices, *(name for name in marked if name not in types)]

        def wanted(name: str) -> bool:
            return markers.may_select(expression, name, BACKENDS)

        found = discovery.find(self.lab, devices or filter(wanted, ["cpu", "sim", *marked]))
        if not devices and wanted("any other device"):
            try:
                cards = discovery.hardware(self.lab)
            except Unavailable as error:
                cards, found.absent["hardware"] = {}, str(error)
            more = discovery.find(self.lab, [name for name in cards if name not in marked and wanted(name)])
            found = discovery.Found(found.backends + more.backends, found.absent | more.absent)
        self.briefing.absent = found.absent
        self.briefing.environment = describe(self.lab, found)
        return Selection(self.settings, found.backends)

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        try:
            if not self.briefing.usage_error:
                collection.parametrize(metafunc, self.selection)
        except UsageError as error:  # raised here, it would be a collection error with a traceback
            self.briefing.usage_error = str(error)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # For a test with nowhere to run pytest makes one skipped item, and the run would look green.
        items[:] = [] if self.briefing.usage_error else [item for item in items if not _has_no_target(item)]

    def run(self, check: Check, item: pytest.Item) -> Result:
        """A failure ends the test at once. Any other verdict waits, since the test may go on to more checks."""
        __tracebackhide__ = True
        results = self._results[item]
        name = _SUITE + item.nodeid.rpartition(_SUITE)[2] if _SUITE in item.nodeid else item.nodeid
        result = replace(execute(check, self.lab, self.known), id=f"{name}#{len(results) + 1}" if results else name)
        results.append(result)
        if result.verdict.failed:
            pytest.fail(result.describe(), pytrace=False)
        return result

    def conclude(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        doubtful = [result for result in self._results.get(item, ()) if result.verdict is not Verdict.PASS]
        for result in sorted(doubtful, key=lambda result: not result.verdict.excused)[:1]:
            (pytest.xfail if result.verdict.excused else pytest.skip)(f"{result.verdict}: {result.headline}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call" and (results := self._results.pop(item, None)):
            report.parity_results = json.dumps([result.to_json() for result in results])  # xdist carries it along
        return report

    def pytest_sessionfinish(self) -> None:
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["parity"] = json.dumps(vars(self.briefing))


def _has_no_target(item: pytest.Item) -> bool:
    target = getattr(getattr(item, "callspec", None), "params", {}).get("parity_target", None)
    return target is not None and not hasattr(target, "backend")
