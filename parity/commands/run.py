"""Run the shipped suite, from any folder. Every argument is pytest's."""

from __future__ import annotations

import argparse
from pathlib import Path

import pytest

import parity
from parity.cache import cache_dir

_SUITE = Path(parity.__file__).with_name("suite")
# The files that pytest reads its settings from, each with the section that makes it one.
_INI_FILES = {"pytest.ini": "", "pyproject.toml": "[tool.pytest", "tox.ini": "[pytest]", "setup.cfg": "[tool:pytest]"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="as for pytest")


def run(args: argparse.Namespace) -> int:
    # The settings are those of the user's folder; the root is ours, so that test ids are the same everywhere.
    ours = ["-c", str(_ini_file(Path.cwd())), f"--rootdir={_SUITE.parent.parent}", f"--confcutdir={_SUITE}"]
    ours += ["-o", f"cache_dir={cache_dir() / 'pytest'}", "--import-mode=importlib"]
    ours += ["-o", "python_files=test_*.py", "-o", "python_functions=test_*"]
    arguments = [
        str(_SUITE.parent.parent / word) if word.startswith("parity/suite/") else word for word in args.arguments
    ]
    named_tests = arguments != args.arguments
    return int(pytest.main([*ours, *([] if named_tests else ["--pyargs", "parity.suite"]), *arguments]))


def _ini_file(start: Path) -> Path:
    for folder in (start, *start.parents):
        for name, section in _INI_FILES.items():
            file = folder / name
            if file.is_file() and section.encode() in file.read_bytes():
                return file
    return _SUITE / "pytest.ini"
