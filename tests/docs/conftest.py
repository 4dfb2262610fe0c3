import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from parity.backends.sim.backend import sim

ROOT = Path(__file__).parents[2]


@pytest.fixture
def blocks():
    """The code blocks of a page, each with its language."""
    return lambda page: re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def assert_shown():
    """Asserts that an output has a page's lines, in order. Numbers may differ, and `...` stands for any text."""

    def words(text):
        return " ".join(re.sub(r"-?\d[\d.,]*(?<![.,])(e[-+]\d+)?", "0", text).split())

    def check(shown, output):
        remaining = map(words, output.splitlines())
        for line in shown.splitlines():
            pattern = ".*".join(re.escape(words(part)) for part in line.split("..."))
            assert line == "..." or any(re.fullmatch(pattern, line) for line in remaining), f"{line}\n{output}"

    return check


@pytest.fixture
def shell(project):
    """A user's shell, on a machine that has one plug-in device."""

    def run(command, device="mydev", **env):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        script = f'parity() {{ "$0" -m parity "$@"; }}; {command}'
        return subprocess.run(
            ["bash", "-c", script, sys.executable],
            cwd=project.path,
            env={**inherited, **sim(type=device).env, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run
