"""Calling a function in a worker."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from parity.protocol.devices import Placement
from parity.wire import message


@message
@dataclass(frozen=True)
class Request:
    function: str  # `module:function`
    arguments: dict[str, Any]


@message
@dataclass(frozen=True)
class Reply:
    """A function's value. A generator sends one for each item, and then an empty one that is `last`."""

    value: Any = None
    last: bool = True


@message
@dataclass(frozen=True)
class Raised:
    """An exception, in place of a reply."""

    type: str
    message: str
    traceback: str
    deliberate: bool  # it is one of `parity.errors`, and is raised again on the host
    in_suite: bool  # it is a mistake in our own code, in which no device had a part
    native: bool  # compiled code threw it, as a kernel does
    missing: str | None = None  # as for an `Answer`
    placement: Placement | None = None  # of what was being observed, with the last fallback to begin at the end


def gist(type: str, text: str) -> str:
    """An exception in one line. Paddle's messages wrap their point in call stacks."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    point = next((line for line in lines if re.match(r"\(\w+\) |\w+Error: ", line)), lines[0])
    return f"{type}: {point[:400]}"
