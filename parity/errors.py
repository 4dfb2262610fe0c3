"""The errors that are reported to people as one line, not as a traceback."""

from __future__ import annotations

import difflib
from typing import Iterable, Mapping


class ParityError(Exception):
    """A problem that its message explains fully, so that it needs no traceback."""


class UsageError(ParityError):
    """A bad option, name or file. The exit status is 4."""


class Damaged(UsageError):
    """A file that is not as it was written. Nothing can be judged by it, so the run ends."""


class Unavailable(ParityError):
    """A backend cannot run on this machine; the message says why."""


class BadCheckpoint(ParityError):
    """What a training run saved cannot be loaded again."""


class Blind(ParityError):
    """The suite cannot see where kernels run, so no result could be believed, and the run ends."""


class DeviceLost(ParityError):
    """A device has stopped working, even in a fresh worker, so the run ends."""


class Unsupported(ParityError):
    """A device or a Paddle version lacks what a case needs; the message names it."""


def unknown(what: str, name: str, valid: Iterable[str], aliases: Mapping[str, str] | None = None) -> UsageError:
    """The error for a mistyped name, with the nearest valid ones."""
    valid = list(dict.fromkeys(valid))
    spellings = {**(aliases or {}), **{choice.lower(): choice for choice in valid}}
    matches = difflib.get_close_matches(name.lower(), spellings, n=3, cutoff=0.55)
    near = dict.fromkeys(spellings[match] for match in matches)
    message = f"unknown {what} {name!r}."
    if near:
        message += f" Did you mean {' or '.join(map(repr, near))}?"
    if len(valid) <= 16:
        message += f" Valid: {', '.join(valid)}."
    return UsageError(message)
