"""Building static programs, in either IR."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, ContextManager, Iterator

import paddle

from parity.errors import ParityError, Unsupported
from parity.worker import device


def static_mode() -> ContextManager[None]:
    """Static mode for a while, and then whichever mode was on before."""
    return paddle.base.framework._dygraph_guard(None)


def eager_mode() -> ContextManager[None]:
    """Eager mode for a while, with the place and the settings that it has if it is on."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


@contextlib.contextmanager
def building(startup: object) -> Iterator[None]:
    """A new main program. Names restart, so the programs of one job, in any process, share their variables."""
    with paddle.static.program_guard(paddle.static.Program(), startup), paddle.utils.unique_name.guard():
        yield


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """No kernel runs while code is traced into a program, so an error there is not the device's."""
    try:
        yield
    except ParityError:
        raise
    except Exception as error:
        raise untraceable(error) from error


@functools.cache
def intern_positive_zero() -> None:
    """Paddle keeps one attribute for both zeros, with the sign of the first that a graph in this process has."""
    with static_mode(), building(paddle.static.Program()):
        paddle.scale(paddle.static.data("x", [1], "float32"), 1.0, 0.0)


def as_outputs(values: Any) -> Any:
    """What a `to_static` graph should return for these values, however they are nested.

    Paddle 3 replaces an op by oneDNN's while `to_static` still holds the old op's output, and crashes on that. It does
    not replace a copy.
    """

    def copied(value: Any) -> Any:
        return paddle.assign(value) if type(value).__name__ == "Value" else value

    return paddle.utils.map_structure(copied, values) if device.current().name == "onednn" else values


def untraceable(error: Exception) -> Unsupported:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    reason = lines[-1] if lines[0].startswith("In transformed code") else f"{type(error).__name__}: {lines[0]}"
    program = "a static program" if paddle.framework.use_pir_api() else "a program in the legacy IR"
    return Unsupported(f"Paddle {paddle.__version__} cannot build this as {program}: {reason}")
