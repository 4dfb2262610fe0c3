"""Lets a checkout's `pytest` run whether or not the package is installed, and leaves the slow tests to `--slow`."""

import os
from importlib.metadata import entry_points

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the parity command does

if not any(plugin.value == "parity.plugin" for plugin in entry_points(group="pytest11")):
    pytest_plugins = ["parity.plugin"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests that are marked slow, and no others")
    parser.addoption("--whole", action="store_true", help="run a sweep whole, and not a seeded sample of it")


def pytest_collection_modifyitems(config, items):
    is_wanted = {item: bool(item.get_closest_marker("slow")) == config.option.slow for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted[item]])
    items[:] = filter(is_wanted.get, items)
