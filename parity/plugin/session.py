"""The plugin in a process that collects and runs tests. Under xdist there is one in each of its workers."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import pytest

from parity.checks.base import Check
from parity.checks.selection import Selection
from parity.errors import Blind, Damaged, DeviceLost, UsageError
from parity.plugin import collection, markers, options, rerun
from parity.plugin.briefing import BRIEFING, EARLIER, Briefing
from parity.plugin.choice import choose
from parity.report.environment import checksum_of, describe, differences
from parity.result import Result, Verdict
from parity.runner.cards import further_cards
from parity.runner.pool import WorkerPool
from parity.session import Session
from parity.verdict.exit import is_gated
from parity.vocabulary import BACKENDS, KINDS

_SUITE = "parity/suite/"


class CheckRunner:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings = options.settings(config)
        self.pool = WorkerPool(self.settings, _turn(config))
        config.add_cleanup(self.pool.close)
        self.briefing = config.stash[BRIEFING] = Briefing()
        self._earlier: dict[str, dict[str, Any]] = {}
        self._results: dict[pytest.Item, list[Result]] = defaultdict(list)
        self._briefed = False

    @cached_property
    def selection(self) -> Selection:
        self._session = Session(self.pool)  # here, where a bad file of known failures ends the run as bad usage
        self.briefing.named, discovered = choose(self.config, self.pool)
        self.briefing.absent = discovered.absent
        self.briefing.environment = describe(self.pool, discovered) | {"named": self.briefing.named}
        backends = discovered.backends
        kernels = {backend: self.pool.facts(backend).kernels for backend in backends}
        return Selection(
            self.settings, backends, kernels, {backend: further_cards(self.pool, backend) for backend in backends}
        )

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        with self._ending_the_run():
            if not self.briefing.ends_run:
                collection.parametrize(metafunc, self.selection)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        with self._ending_the_run():
            self._require_known_markers(items)
        # For a test with nowhere to run pytest makes one skipped item, and the run would look green.
        nowhere = [item.nodeid.partition("[")[0] for item in items if _backend(item) == "" and not _is_shipped(item)]
        items[:] = [item for item in items if not self.briefing.ends_run and _backend(item) != ""]
        self.briefing.remarks += [
            f"{name} has no backend, mode and precision to run on" for name in dict.fromkeys(nowhere)
        ]
        items.sort(key=self._turn_of)
        yield
        ours = [item for item in items if _backend(item)]
        if ours:
            gc.freeze()  # or each full collection would walk through the catalogue and thousands of tests
        # By this, `parity merge` and `--parity-continue` tell that two runs are of the same tests.
        names, files = sorted(map(_name, ours)), sorted({item.path for item in ours if not _is_shipped(item)})
        self.briefing.environment["selection"] = zlib.crc32("\n".join(names).encode(), checksum_of(files))
        self.briefing.environment["all_ops"] = self._has_all_ops(ours)
        with self._ending_the_run():
            self._recall_earlier()
        if self.briefing.ends_run:
            items.clear()
        elif self.settings.shard:
            self._keep_shard(items, *self.settings.shard)

    def run(self, check: Check, item: pytest.Item) -> Result:
        """A failure ends the test at once. Any other verdict waits, since the test may go on to more checks."""
        __tracebackhide__ = True
        results = self._results[item]
        name = check.result_id or _name(item) + (f"#{len(results) + 1}" if results else "")
        result = Result.from_json(self._earlier[name]) if name in self._earlier else self._execute(check, name, item)
        if result is None:  # it is not recorded, and so is tried again
            item.session.shouldfail = self.briefing.ends_run
            pytest.fail(self.briefing.ends_run, pytrace=False)
        results.append(result)
        if is_gated(result, self.settings.gate):
            pytest.fail(result.describe(), pytrace=False)
        if check.target.lacks:  # the rest of the test expects a check that ran
            self.conclude(item)
        return result

    def _execute(self, check: Check, name: str, item: pytest.Item) -> Result | None:
        """The check's result, or None if the run cannot continue."""
        try:
            return self._with_rerun(check, replace(self._session.run(check), id=name), item)
        except Damaged as error:
            self.briefing.usage_error = str(error)
        except (Blind, DeviceLost) as error:
            self.briefing.fatal = str(error)
        return None

    def _with_rerun(self, check: Check, result: Result, item: pytest.Item) -> Result:
        """The result with the command that runs it again, if something in it is wrong."""
        settings = self.settings
        if not (result.verdict.failed or result.verdict.excused):
            return result
        shipped = _is_shipped(item)
        program = ["parity", "run"] if shipped else ["pytest"]
        test = _name(item) if shipped else os.path.relpath(item.path) + "".join(item.nodeid.partition("::")[1:])
        return rerun.with_commands(program, test, check, result, settings)

    @contextlib.contextmanager
    def _ending_the_run(self) -> Iterator[None]:
        """Raised during collection, these would be shown with a traceback, and with the wrong status."""
        try:
            yield
        except UsageError as error:
            self.briefing.usage_error = self.briefing.usage_error or str(error)
        except Blind as error:
            self.briefing.fatal = str(error)

    def _turn_of(self, item: pytest.Item) -> int:
        """All rests on the runtime. Under xdist the short op checks come last, so that the workers end together."""
        turns = {f"{_SUITE}test_runtime.py": -1, f"{_SUITE}test_ops.py": hasattr(self.config, "workerinput")}
        return turns.get(_name(item).partition("::")[0], 0)

    def _has_all_ops(self, items: list[pytest.Item]) -> bool:
        """Whether every op check of the level is to run. Only then is it news that a kernel was never launched."""
        settings, config = self.settings, self.config
        narrowed = settings.ops or settings.sample or config.option.keyword or any("::" in arg for arg in config.args)
        return not narrowed and any(_name(item).startswith(f"{_SUITE}test_ops.py") for item in items)

    def _require_known_markers(self, items: list[pytest.Item]) -> None:
        if expression := self.config.option.markexpr:
            declared = {re.split(r"[:(]", line)[0].strip() for line in self.config.getini("markers")}
            used = {marker.name for item in items for marker in item.iter_markers()}
            markers.require_known(expression, declared | used, (*BACKENDS, *KINDS), all(map(_is_shipped, items)))

    def conclude(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        doubtful = [result for result in self._results.get(item, ()) if result.verdict is not Verdict.PASS]
        for result in sorted(doubtful, key=lambda result: not result.verdict.ran)[:1]:
            outcome = pytest.xfail if result.verdict.ran else pytest.skip
            raise outcome.Exception(f"{result.verdict}: {result.headline}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call" and (results := self._results.pop(item, None)):
            if not _writes_xunit2(self.config):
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
        if text and not self.briefing.ends_run:
            environment, results = json.loads(text)
            if changed := differences(environment, self.briefing.environment):
                raise UsageError(
                    f"--parity-continue: the report is of another run: {changed}. Run without it to start afresh"
                )
            self._earlier = {result["id"]: result for result in results}

    def _keep_shard(self, items: list[pytest.Item], index: int, count: int) -> None:
        ours = [item for item in items if _backend(item)]
        others = {item for item in ours if zlib.crc32(_name(item).encode()) % count != index - 1}
        items[:] = [item for item in items if item not in others]
        self.briefing.elsewhere = list({str(_backend(item)) for item in others} - set(map(_backend, items)))
        self.config.hook.pytest_deselected(items=list(others))


def _turn(config: pytest.Config) -> tuple[int, int]:
    worker = getattr(config, "workerinput", {})
    count = worker.get("workercount", 1)
    return int(re.sub(r"\D", "", worker.get("workerid", "")) or 0) % count, count


def _name(item: pytest.Item) -> str:
    """Its node id; a shipped test's is the same wherever the package lies."""
    return _SUITE + item.nodeid.rpartition(_SUITE)[2] if _is_shipped(item) else item.nodeid


def _is_shipped(item: pytest.Item) -> bool:
    return _SUITE in item.nodeid


def _backend(item: pytest.Item) -> str | None:
    """The name of a test's backend. It is None for a test that is not ours, and empty for one with no target."""
    target = getattr(getattr(item, "callspec", None), "params", {}).get("parity_target")
    return None if target is None else target.backend.name if hasattr(target, "backend") else ""


def _writes_xunit2(config: pytest.Config) -> bool:
    """That schema, which is pytest's default, allows a test case no properties."""
    return bool(config.getoption("xmlpath", None)) and config.getini("junit_family") == "xunit2"


def _junit_properties(result: Result) -> list[tuple[str, object]]:
    worst = max((float(mismatch.error) for mismatch in result.mismatches), default=None)
    facts = {"verdict": result.verdict.value, "simulated": result.simulated, "error": worst, "kernel": result.kernel}
    return [(name, str(fact)) for name, fact in {**facts, "ratio": result.ratio}.items() if fact is not None]
