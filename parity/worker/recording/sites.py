"""Where a call is made: in which layer of the model, and on which line of its user's code."""

from __future__ import annotations

import os
import re
import sys
import traceback
from typing import Any

import paddle

import parity
from parity.protocol.recording import EXTENSION, Site

_LIBRARIES = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (paddle, parity))
_FRAME = re.compile(r'  File "(.*)", line (\d+)')


class Sites:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}  # each layer's name, by the layer's identity

    def here(self, step: int) -> Site:
        layers: list = []
        lines: list = []
        for frame, line in traceback.walk_stack(sys._getframe()):
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            if isinstance(owner, paddle.nn.Layer):
                layers.append(owner)
            if not lines and is_the_users(frame.f_code.co_filename, frame.f_globals.get("__name__", "")):
                lines.append((frame.f_code.co_filename, line))
        return Site(step, self._name(layers[0], layers[-1]) if layers else "", *(lines[0] if lines else ()))

    def _name(self, layer: Any, model: Any) -> str:
        if id(layer) not in self._names:
            self._names.update({id(layer): name for name, layer in model.named_sublayers()})
        name = self._names.setdefault(id(layer), "")
        return f"{name} ({type(layer).__name__})" if name else type(layer).__name__


def site_in_graph(op: Any, caller: Site) -> Site:
    """An op knows the stack under which it was traced. An exported one does not, and has the line that ran it."""
    frames = (_FRAME.match(text) for text in reversed(op.callstack))
    lines = ((frame[1], int(frame[2])) for frame in frames if frame and is_the_users(frame[1], ""))
    layer = op.attrs().get("struct_name", "").strip("/")
    return Site(caller.step, layer or caller.layer, *next(lines, (caller.file, caller.line)))


def is_the_users(file: str, module: str) -> bool:
    generated = (file.startswith("<") and module != "__main__") or module.startswith(EXTENSION)
    return not (generated or file.startswith(_LIBRARIES) or module in ("contextlib", "decorator", "runpy"))
