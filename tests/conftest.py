import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from parity.cache import cache_dir
from parity.result import Result, Verdict
from parity.runner.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    with WorkerPool() as pool:
        yield pool


@pytest.fixture(scope="session")
def folder_of_imports():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # A socket's path must be short.
        yield folder


@pytest.fixture(autouse=True)
def shared_imports(folder_of_imports, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("shared_imports")), prepend=os.pathsep)
    monkeypatch.setenv("SHARED_IMPORTS", folder_of_imports)
    monkeypatch.setenv("SHARED_IMPORTS_SIM", str(cache_dir() / "sim"))


@pytest.fixture
def make_result():
    def make(verdict="pass", **fields):
        where = {"kind": "op", "name": "softmax", "backend": "npu", "mode": "eager", "precision": "float32", **fields}
        where.setdefault("id", "{name}-{backend}-{precision}".format(**where))
        return Result(Verdict(verdict), **where)

    return make


def _heed_signals():
    """Under `nohup`, or in a background job, these are ignored, and a child would inherit that."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


@dataclass
class Project:
    """A user's folder, in which commands run as they would in a shell."""

    path: Path

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text), encoding="utf-8")

    def start(self, module, *arguments, **env):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=self.path,
            env={**inherited, "COLUMNS": "200", **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=_heed_signals,
        )

    def run(self, module, *arguments, **env):
        process = self.start(module, *arguments, **env)
        output, _ = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, output)

    def pytest(self, *arguments, **env):
        return self.run("pytest", *arguments, **env)

    def parity(self, *arguments, **env):
        return self.run("parity", *arguments, **env)

    def results(self, folder="report"):
        return json.loads((self.path / folder / "report.json").read_text(encoding="utf-8"))["results"]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my 项目"
    folder.mkdir()
    return Project(folder)
