"""Lets a checkout's `pytest` run whether or not the package is installed."""

import os
from importlib.metadata import entry_points

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the parity command does

if not any(plugin.value == "parity.plugin" for plugin in entry_points(group="pytest11")):
    pytest_plugins = ["parity.plugin"]
