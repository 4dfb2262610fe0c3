"""Lets a checkout's `pytest` run whether or not the package is installed."""

from importlib.metadata import entry_points

if not any(plugin.value == "parity.plugin" for plugin in entry_points(group="pytest11")):
    pytest_plugins = ["parity.plugin"]
