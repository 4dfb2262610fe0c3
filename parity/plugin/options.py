"""Settings, from pytest's command line and ini file."""

from __future__ import annotations

import difflib
from typing import Any, Literal

import pytest

from parity.errors import UsageError, unknown
from parity.settings import Option, Settings, path

_SETTINGS = pytest.StashKey[Settings]()


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity", "paddle-parity")
    for option in Settings.options().values():
        group.addoption(option.flag, **option.for_parser)
        form: Literal["bool", "args", "string"] = "bool" if not option.metavar else "args" if option.many else "string"
        parser.addini(option.key, option.help, type=form, default=None)


def settings(config: pytest.Config) -> Settings:
    if _SETTINGS not in config.stash:
        try:
            _require_known_keys(config)
            given = {name: _given(config, option) for name, option in Settings.options().items()}
            config.stash[_SETTINGS] = _parsed(given)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_SETTINGS]


def _require_known_keys(config: pytest.Config) -> None:
    """pytest only warns of a key that it does not know, and the run would go on without the device."""
    keys = [option.key for option in Settings.options().values()]
    for key in sorted(config._get_unknown_ini_keys()):  # there is no public way to list them
        if key.lower().startswith(("parity_", "parity-")) or difflib.get_close_matches(key.lower(), keys, cutoff=0.85):
            raise UsageError(f"{config.inipath}: {unknown('setting', key, keys)}")


def _parsed(given: dict[str, Any]) -> Settings:
    typed = Settings.parse(given)
    if typed.bundle is None:
        return typed
    from parity.bundles.folder import Bundle

    return Bundle.open(typed.bundle).completing(given)


def _given(config: pytest.Config, option: Option) -> Any:
    if (typed := config.getoption(option.key)) is not None:
        return typed
    try:
        stored = config.getini(option.key)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{option.key} in {config.inipath}: {error}") from None
    if stored in (None, "", []):
        return None
    if option.parse is path and config.inipath:
        return str(config.inipath.parent / stored)
    return stored if option.many or option.metavar is None else str(stored)
