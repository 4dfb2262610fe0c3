"""The time that a long run has left."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pytest

_FIRST_SECONDS = 15  # a shorter run says nothing
# What one check costs beside one of an op, by its test's name. A user's own test counts as a layer's.
_COSTS = {"test_op": 1, "test_layer": 3, "test_inference": 12, "test_resume": 12, "test_training": 20}
_OTHER_COST = 3


class Progress:
    """Prints an estimate now and then: every quarter of a minute at first, and ever less often."""

    def __init__(self, config: pytest.Config, clock: Callable[[], float] = time.monotonic) -> None:
        self._config, self._clock = config, clock
        self._waiting: set[str] = set()
        self._count, self._done, self._has_checks = 0, 0, False
        self._began, self._next = clock(), float(_FIRST_SECONDS)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._start(item.nodeid for item in session.items if "parity_target" in getattr(item, "fixturenames", ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._start(ids)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        self._has_checks |= hasattr(report, "parity_results")  # another project's run is left as it is
        if report.when != "teardown" or report.nodeid not in self._waiting:
            return
        self._waiting.remove(report.nodeid)
        self._done += _cost(report.nodeid)
        seconds, terminal = self._clock() - self._began, self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._has_checks and self._waiting and seconds >= self._next:
            self._next = seconds + max(_FIRST_SECONDS, seconds / 3)
            left = _duration(seconds / self._done * sum(map(_cost, self._waiting)))
            terminal.write(f"\nparity: {self._count - len(self._waiting)} of {self._count} tests, about {left} left\n")

    def _start(self, ids: Iterable[str]) -> None:
        self._waiting = set(ids)
        self._count, self._began = len(self._waiting), self._clock()


def _cost(node_id: str) -> int:
    return _COSTS.get(node_id.partition("[")[0].rpartition("::")[2], _OTHER_COST)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds / 5), 1) * 5} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
