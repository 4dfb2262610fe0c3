"""The pytest plugin: options, markers, and the `parity` fixture.

pytest loads this in every project of an environment, so it imports nothing heavy and does nothing until a test
asks for the fixture. `session` has the work of a process that runs tests; `tally`, of the one that reports.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from parity.plugin import options
from parity.vocabulary import BACKENDS, KINDS

if TYPE_CHECKING:
    from parity.backends.base import Target
    from parity.fixture import Parity
    from parity.plugin.session import CheckRunner

_SESSION = pytest.StashKey["CheckRunner"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


def pytest_configure(config: pytest.Config) -> None:
    for backend in BACKENDS:
        config.addinivalue_line("markers", f"{backend}: parity checks on the {backend} backend")
    for kind in KINDS:
        config.addinivalue_line("markers", f"{kind}: parity checks of the kind {kind}")
    config.addinivalue_line("markers", "parity(modes=…, precisions=…): where a test with the parity fixture runs")
    config.addinivalue_line("markers", "parity_plan(plan): run a test once for each check of a plan")
    options.settings(config)  # a mistyped option ends the run here, before anything starts
    if not hasattr(config, "workerinput"):
        from parity.plugin.progress import Progress
        from parity.plugin.tally import ResultTally

        config.pluginmanager.register(Progress(config), "parity-progress")
        config.pluginmanager.register(ResultTally(config), "parity-tally")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "parity_target" in metafunc.fixturenames:  # not "parity": a project may have its own of that name
        _session(metafunc.config).parametrize(metafunc)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    outcome = yield
    if _SESSION in item.config.stash:
        item.config.stash[_SESSION].conclude(item)
    return outcome


@pytest.fixture
def parity_target(request: pytest.FixtureRequest) -> Target:
    """The backend, mode and precision of this run of the test."""
    if not hasattr(request, "param"):
        raise pytest.UsageError("name the parity fixture among the test's arguments, so that it can be parametrized")
    return request.param


@pytest.fixture
def parity(request: pytest.FixtureRequest, parity_target: Target) -> Parity:
    """Checks a model or an op; the test runs once for each selected backend, mode and precision."""
    from parity.fixture import Parity

    session = _session(request.config)
    return Parity(parity_target, session.pool, lambda check: session.run(check, request.node))


def _session(config: pytest.Config) -> CheckRunner:
    if _SESSION not in config.stash:
        from parity.plugin.session import CheckRunner

        config.stash[_SESSION] = CheckRunner(config)
        config.pluginmanager.register(config.stash[_SESSION], "parity-session")
    return config.stash[_SESSION]
