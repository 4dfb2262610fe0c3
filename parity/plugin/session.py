"""The plugin in a process that collects and runs tests. Under xdist there is one in each of its workers."""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from parity.checks.base import Check, execute
from parity.checks.health import Health
from parity.checks.selection import Selection
from parity.errors import Damaged, UsageError
from parity.known import entries
from parity.plugin import collection, options
from parity.plugin.briefing import BRIEFING, EARLIER, Briefing
from parity.plugin.choice import choose
from parity.report.environment import describe, differences
from parity.result import Result, Verdict
from parity.runner.lab import Lab

if TYPE_CHECKING:
    from parity.diagnose.doctor import Doctor

_SUITE = "parity/suite/"


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings = options.settings(config)
        self.lab = Lab(self.settings)
        config.add_cleanup(self.lab.close)
        self.briefing = config.stash[BRIEFING] = Briefing()
        self._health = Health(self.lab)
        self._known: list[entries.Entry] = []
        self._earlier: dict[str, dict[str, Any]] = {}
        self._results: dict[pytest.Item, list[Result]] = defaultdict(list)
        self._briefed = False

    @cached_property
    def selection(self) -> Selection:
        self._known = entries.load(self.settings.known) if self.settings.known else []
        self.briefing.named, found = choose(self.config, self.lab)
        self.briefing.absent = found.absent
        self.briefing.environment = describe(self.lab, found) | {"named": self.briefing.named}
        self._recall_earlier()
        return Selection(self.settings, found.backends)

    @cached_property
    def _doctor(self) -> Doctor:
        from parity.diagnose.doctor import Doctor  # a green run does not pay for its imports

        return Doctor(self.lab)

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        try:
            if not self.briefing.usage_error:
                collection.parametrize(metafunc, self.selection)
        except UsageError as error:  # raised here, it would be a collection error with a traceback
            self.briefing.usage_error = str(error)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        # For a test with nowhere to run pytest makes one skipped item, and the run would look green.
        items[:] = [item for item in items if not self.briefing.usage_error and _backend(item) != ""]
        yield
        if self.settings.shard:
            self._keep_shard(items, *self.settings.shard)

    def run(self, check: Check, item: pytest.Item) -> Result:
        """A failure ends the test at once. Any other verdict waits, since the test may go on to more checks."""
        __tracebackhide__ = True
        results = self._results[item]
        name = check.result_id or _name(item) + (f"#{len(results) + 1}" if results else "")
        if name in self._earlier:
            result = Result.from_json(self._earlier[name])
        else:
            result = replace(self._execute(check, item), id=name)
            if trouble := self._health.after(result, check.target.backend):
                self.briefing.fatal = item.session.shouldfail = trouble
                pytest.fail(f"{result.describe()}\n{trouble}", pytrace=False)  # unrecorded, so tried again
            result = self._doctor.diagnose(check, result) if result.verdict.failed else replace(result, trial=None)
        results.append(result)
        if result.verdict.failed:
            pytest.fail(result.describe(), pytrace=False)
        return result

    def _execute(self, check: Check, item: pytest.Item) -> Result:
        try:
            return execute(check, self.lab, self._known)
        except Damaged as error:
            self.briefing.usage_error = item.session.shouldfail = str(error)
        pytest.fail(self.briefing.usage_error, pytrace=False)

    def conclude(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        doubtful = [result for result in self._results.get(item, ()) if result.verdict is not Verdict.PASS]
        for result in sorted(doubtful, key=lambda result: not result.verdict.excused)[:1]:
            (pytest.xfail if result.verdict.excused else pytest.skip)(f"{result.verdict}: {result.headline}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call" and (results := self._results.pop(item, None)):
            item.user_properties += [pair for result in results for pair in _junit_properties(result)]
            report.parity_results = json.dumps([result.to_json() for result in results])  # xdist carries it along
            if hasattr(self.config, "workeroutput") and not self._briefed:
                report.parity_briefing, self._briefed = json.dumps(vars(self.briefing)), True
        return report

    def pytest_sessionfinish(self) -> None:
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["parity_briefing"] = json.dumps(vars(self.briefing))

    def _recall_earlier(self) -> None:
        text = getattr(self.config, "workerinput", {}).get("parity_earlier") or self.config.stash.get(EARLIER, "")
        if text:
            environment, results = json.loads(text)
            if changed := differences(environment, self.briefing.environment):
                raise UsageError(f"--parity-continue: the report is of another run: {changed}")
            self._earlier = {result["id"]: result for result in results}

    def _keep_shard(self, items: list[pytest.Item], index: int, count: int) -> None:
        ours = [item for item in items if _backend(item)]
        # With this, `parity merge` can tell that all shards were cut from one selection.
        self.briefing.environment["selection"] = zlib.crc32("\n".join(sorted(map(_name, ours))).encode())
        others = {item for item in ours if zlib.crc32(_name(item).encode()) % count != index - 1}
        items[:] = [item for item in items if item not in others]
        self.briefing.elsewhere = list({str(_backend(item)) for item in others} - set(map(_backend, items)))
        self.config.hook.pytest_deselected(items=list(others))


def _name(item: pytest.Item) -> str:
    """Its node id; a shipped test's is the same wherever the package lies."""
    return _SUITE + item.nodeid.rpartition(_SUITE)[2] if _SUITE in item.nodeid else item.nodeid


def _backend(item: pytest.Item) -> str | None:
    """None for a test that is not ours, and empty for one of ours that has no target."""
    target = getattr(getattr(item, "callspec", None), "params", {}).get("parity_target")
    return None if target is None else target.backend.name if hasattr(target, "backend") else ""


def _junit_properties(result: Result) -> list[tuple[str, object]]:
    worst = max((float(mismatch.error) for mismatch in result.mismatches), default=None)
    facts = {"verdict": result.verdict.value, "simulated": result.simulated, "error": worst, "kernel": result.kernel}
    return [(name, str(fact)) for name, fact in {**facts, "ratio": result.ratio}.items() if fact is not None]
