"""A search follows its seed alone."""

import itertools
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from hypothesis import strategies

from parity.checks.ops.search import _find
from parity.checks.programs.search import searched


def tried():
    of_ops = []
    _find(strategies.lists(strategies.integers(0, 10**4), min_size=20), of_ops.append, "0")
    of_programs = searched(lambda random: [random.randrange(10**4) for _ in range(20)], "0")
    return of_ops, list(itertools.islice(of_programs, 40))


def test_no_search_changes_with_the_modules_that_are_imported(monkeypatch):
    before = tried()
    with tempfile.TemporaryDirectory() as folder:  # Hypothesis passes over a folder of tests
        module = ModuleType("full_of_numbers")
        module.__file__ = str(Path(folder, "full_of_numbers.py"))
        Path(module.__file__).write_text(f"NUMBERS = {list(range(7001, 7500))}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        assert tried() == before
