"""Users' own ops: C++ extensions and `PyLayer`s. No dispatcher launches them, so Paddle's log does not show them."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
from pathlib import Path
from typing import Any, Callable, Iterator

import paddle
from paddle import _C_ops
from paddle.autograd import PyLayer
from paddle.base import core
from paddle.utils import cpp_extension

from parity.errors import Unsupported
from parity.protocol.recording import RUN_VARIABLE

Handler = Callable[[str, Callable, tuple], Any]  # takes an op's name, its function and its arguments, and calls it
_apply = core.eager.PyLayer.__dict__["apply"]


@contextlib.contextmanager
def py_layers(handler: Handler) -> Iterator[None]:
    """Inside it, each call of a `PyLayer` goes to the handler. In a graph it is traced, as by `to_static`."""

    def apply(layer: type, /, *args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode():
            function = _apply.__get__(None, layer)
        elif not paddle.base.dygraph.base.in_to_static_mode():
            raise Unsupported("Paddle traces a PyLayer only under to_static")
        else:
            function = paddle.jit.dy2static.py_layer.StaticPyLayer(layer).apply
        return handler(layer.__name__, functools.partial(function, **kwargs), args)

    before = vars(PyLayer).get("apply", _apply)
    PyLayer.apply = classmethod(apply)
    try:
        yield
    finally:
        PyLayer.apply = before


@contextlib.contextmanager
def calls() -> Iterator[dict[str, bool]]:
    """Yields the custom ops that the block calls, each with whether its results have all lain off the CPU."""
    seen: dict[str, bool] = {}

    def note(name: str, function: Callable, args: tuple) -> Any:
        seen.setdefault(name, True)
        results = function(*args)
        tensors = [result for result in paddle.utils.flatten(results) if isinstance(result, paddle.Tensor)]
        seen[name] &= not any(tensor.place.is_cpu_place() for tensor in tensors)
        return results

    # Paddle 2 calls the second with a context first, into which it writes the results.
    owner = _C_ops if hasattr(_C_ops, "_run_custom_op") else core.eager
    run, at = owner._run_custom_op, int(owner is core.eager)
    owner._run_custom_op = lambda *args: note(args[at], run, args)
    try:
        with py_layers(note):
            yield seen
    finally:
        owner._run_custom_op = run


@functools.lru_cache(maxsize=None)
def compile_extensions_once() -> None:
    """Make `cpp_extension.load` safe to call from each worker, and again in one.

    Paddle lets processes build in one folder at once, and gives a module with no ops if a library is loaded twice.
    """
    module, modules = cpp_extension.cpp_extension, {}
    load, build = module.load, module._jit_compile

    @functools.wraps(load)
    def load_once(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if name not in modules:
            folder = Path(kwargs.get("build_directory") or cpp_extension.get_build_directory())
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / f"{name}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                modules[name] = load(name, sources, *args, **kwargs)
        return modules[name]

    def build_once(setup_file: str, *args: Any) -> None:
        """Even to find that nothing has changed takes seconds. No source changes within one run."""
        stamp = Path(setup_file).with_suffix(".run")
        key = hashlib.sha256(os.environ[RUN_VARIABLE].encode() + Path(setup_file).read_bytes()).hexdigest()
        if not (stamp.exists() and stamp.read_text() == key):
            build(setup_file, *args)
            stamp.write_text(key)

    cpp_extension.load = module.load = load_once
    module._jit_compile = build_once
