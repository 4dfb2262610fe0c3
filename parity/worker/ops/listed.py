"""What the host must know of a listed call before it runs it."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import warnings
from typing import Any

import paddle

from parity.protocol.ops import OpCall
from parity.protocol.requests import gist
from parity.worker.ops.batch import resolve
from parity.worker.ops.calls import EagerCall
from parity.worker.ops.graph_calls import StaticCall, fresh_program

_PLAIN = (type(None), bool, int, float, str)


def signature(api: str) -> dict:
    """The names of its positional parameters, and the defaults that are plain values."""
    try:
        parameters = inspect.signature(functools.reduce(getattr, api.split("."), paddle)).parameters.values()
    except (AttributeError, TypeError, ValueError):  # absent from this version, or written in C++
        return {}
    positional = itertools.takewhile(lambda parameter: parameter.kind <= parameter.POSITIONAL_OR_KEYWORD, parameters)
    defaults = {parameter.name: parameter.default for parameter in parameters if isinstance(parameter.default, _PLAIN)}
    return {"names": [parameter.name for parameter in positional], "defaults": defaults}


def output_elements(api: str, sample: OpCall) -> int:
    """The number of elements in the call's outputs, as far as a graph can tell without running."""
    with fresh_program(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        call = StaticCall(resolve(api), sample)
        try:
            return sum(math.prod(max(size, 0) for size in output.shape) for output in call.apply(*call.placeholders()))
        except Exception:
            return 0


def refused_shapes(function: Any, sample: OpCall) -> str:
    """The error with which Paddle's inference of shapes turns the call down, if it does."""
    call = EagerCall(resolve(function), sample)
    try:
        call.prepare()
        call.forward()
    except Exception as error:
        return gist(type(error).__name__, str(error)) if "/phi/infermeta/" in str(error) else ""
    return ""
