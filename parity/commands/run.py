"""Run the shipped suite, from any folder.

It takes all of pytest's options as well, such as -m, -k and -n. `pytest --help` lists those.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

import parity
from parity.backends.installation import may_have_hardware
from parity.cache import cache_dir
from parity.plugin import options
from parity.settings import Settings

_SUITE = Path(parity.__file__).with_name("suite")
_MOST_CORES = 4  # each takes about a gigabyte
# The files that pytest reads its settings from, each with the section that makes it one.
_INI_FILES = {"pytest.ini": "", "pyproject.toml": "[tool.pytest", "tox.ini": "[pytest]", "setup.cfg": "[tool:pytest]"}


def configure(parser: argparse.ArgumentParser) -> None:
    """This serves only the help, since it is pytest that reads the arguments."""
    for option in Settings.options().values():
        parser.add_argument(option.flag, **option.for_parser)
    parser.usage = "parity run [OPTION ...] [TEST ...]"


def run(args: argparse.Namespace) -> int:
    # The settings are those of the user's folder; the root is ours, so that test ids are the same everywhere.
    ours = ["-c", str(_ini_file(Path.cwd())), f"--rootdir={_SUITE.parent.parent}", f"--confcutdir={_SUITE}"]
    ours += ["-o", f"cache_dir={cache_dir() / 'pytest'}", "--import-mode=importlib", "--assert=plain"]
    ours += ["-o", "python_files=test_*.py", "-o", "python_functions=test_*"]
    arguments = [
        str(_SUITE.parent.parent / word) if word.startswith("parity/suite/") else word for word in args.arguments
    ]
    named_tests = arguments != args.arguments
    return int(pytest.main([*ours, *([] if named_tests else ["--pyargs", "parity.suite"]), *arguments], [_Spread()]))


class _Spread:
    """A run of everything on software backends takes several cores. A card is never shared unless that is asked for."""

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        given, settings = vars(config.option), options.settings(config)
        placed = given.get("numprocesses", 0) is not None or given["tx"] or given["usepdb"] or given["collectonly"]
        narrowed = given["keyword"] or given["markexpr"] or not given["pyargs"] or settings.ops or settings.cases
        is_brief = settings.level == "smoke" and {*settings.devices} <= {"cpu", "sim"}
        elsewhere = (settings.devices and not is_brief) or settings.python or settings.bundle or settings.shard
        if not (placed or narrowed or elsewhere or may_have_hardware()) and (cores := min(_cores(), _MOST_CORES)) > 1:
            config.option.numprocesses, config.option.dist = cores, "worksteal"
        return (yield)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ini_file(start: Path) -> Path:
    for folder in (start, *start.parents):
        for name, section in _INI_FILES.items():
            file = folder / name
            if file.is_file() and section.encode() in file.read_bytes():
                return file
    return _SUITE / "pytest.ini"
