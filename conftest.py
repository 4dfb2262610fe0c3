"""Lets a checkout's `pytest` run whether or not the package is installed."""

from importlib.metadata import entry_points

_INSTALLED = any(plugin.value == "parity.plugin" for plugin in entry_points(group="pytest11"))

pytest_plugins = ["pytester"] if _INSTALLED else ["pytester", "parity.plugin"]
