"""Paddle's public functions."""

from __future__ import annotations

import importlib
import inspect

import paddle

# Of these, the classes count too, since a distribution is one.
_MODULES = (
    "fft", "signal", "distribution", "geometric", "sparse", "sparse.nn.functional", "nn.quant", "vision.ops",
    "incubate.nn.functional",
)  # fmt: skip


def functions() -> list:
    """A list for each function, of the paths under `paddle` that it goes by. A method goes with its namesake."""
    modules = {"": paddle, "linalg.": paddle.linalg, "nn.functional.": paddle.nn.functional}
    named = {
        prefix + name: getattr(module, name, None) for prefix, module in modules.items() for name in module.__all__
    }
    named = {path: function for path, function in named.items() if inspect.isroutine(function)}
    for name, method in inspect.getmembers(paddle.Tensor, inspect.isroutine):
        if not name.startswith("_"):
            named[f"Tensor.{name}"] = named.get(name) or named.get(f"linalg.{name}") or method
    for path in _MODULES:
        module = importlib.import_module(f"paddle.{path}")
        named.update((f"{path}.{name}", getattr(module, name)) for name in module.__all__)
    paths: dict = {}
    for path, function in named.items():
        paths.setdefault(id(function), []).append(path)
    return list(paths.values())
