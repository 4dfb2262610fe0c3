"""A test that takes `paddle` runs in a process of its own, forked from one that has loaded sim."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from parity.backends.sim.backend import sim
from parity.errors import Unavailable

IN_CHILD = ("paddle", "plant", "changed")


@pytest.fixture(scope="session")
def sim_env():
    try:
        return {**os.environ, **sim().env}
    except Unavailable as reason:
        if "did not compile" in str(reason):
            raise
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def paddle(sim_env):
    command = [sys.executable, str(Path(__file__).with_name("server.py"))]
    with subprocess.Popen(command, env=sim_env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


@pytest.fixture
def plant():
    """In the child: `plant(text)` replaces the faults, and raises ValueError if the text is refused."""


@pytest.fixture
def changed():
    """In the child: `changed()` is the number of elements that faults have changed since it was last called."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = pyfuncitem._fixtureinfo.argnames
    if "paddle" not in names:
        return None
    server = pyfuncitem.funcargs["paddle"]
    arguments = {name: pyfuncitem.funcargs[name] for name in names if name not in IN_CHILD}
    request = [str(pyfuncitem.path), pyfuncitem.originalname, arguments, [n for n in names if n in IN_CHILD]]
    print(json.dumps(request, default=str), file=server.stdin, flush=True)
    status, output = json.loads(server.stdout.readline())
    if status:
        pytest.fail(f"exit status {status}\n{output}", pytrace=False)
    return True
