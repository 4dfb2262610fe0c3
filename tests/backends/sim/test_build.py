"""Building and caching, with a compiler that only pretends."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from parity.backends.sim.build import LIBRARY, build
from parity.errors import Unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sim is built only on Linux")


@pytest.fixture
def root(tmp_path, monkeypatch):
    header = tmp_path / "paddle/include/paddle/phi/backends/device_ext.h"
    header.parent.mkdir(parents=True)
    header.touch()
    monkeypatch.setenv("PARITY_CACHE_DIR", str(tmp_path / "my cache"))
    monkeypatch.setenv("CXX", f"sh -c 'echo code > {LIBRARY}'")
    return tmp_path / "paddle"


def test_builds_once_for_each_version_however_many_ask(root):
    lines = []
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: build(root, "3.3.1", lines.append), range(4)))
    assert len(folders) == len(lines) == 1
    assert build(root, "3.4.0", lines.append) not in folders


def test_rebuilds_a_damaged_library(root):
    library = build(root, "3.3.1", print) / LIBRARY
    library.write_text("cod")
    build(root, "3.3.1", print)
    assert library.read_text() == "code\n"


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "'no-such-compiler' is not a program"),
        ("CXX", "sh -c 'echo error: too old >&2; exit 3'", "exited with 3\nerror: too old"),
        ("PARITY_CACHE_DIR", __file__, "set PARITY_CACHE_DIR"),
    ],
)
def test_says_why_it_cannot_build(root, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    with pytest.raises(Unavailable, match=reason):
        build(root, "3.3.1", print)
    assert not list(root.parent.rglob(LIBRARY))


def test_needs_a_compiler_headers_and_linux(root, monkeypatch):
    with pytest.raises(Unavailable, match="plug-in headers"):
        build(root / "elsewhere", "3.3.1", print)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match="install g"):
        build(root, "3.3.1", print)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(Unavailable, match="not darwin"):
        build(root, "3.3.1", print)
