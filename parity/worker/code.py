"""Load the code that the host names or sends. It is the user's own, so it is trusted."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import io
import pickle
import sys
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from parity.custom import REFERENCES
from parity.errors import UsageError
from parity.worker.custom import compile_extensions_once


def load(code: dict) -> Any:
    """The object that `parity.cases.training_code` packed: by module or file and qualified name, or by value."""
    sys.path.extend(entry for entry in code.get("path", ()) if entry not in sys.path)
    try:
        for library in code.get("extensions", ()):
            load_op_meta_info_and_register_op(library)
        if "label" in code:  # It is a user's.
            compile_extensions_once()
            REFERENCES.update(_Unpickler(code["references"]).load() if "references" in code else {})
        loaded = _Unpickler(code["pickle"]).load() if "pickle" in code else _by_name(code)
    except Exception as error:
        label = code.get("label") or code["name"]
        raise UsageError(f"{label} cannot be loaded in the worker: {type(error).__name__}: {error}") from error
    bound = functools.partial(loaded, **code["kwargs"]) if code.get("kwargs") else loaded
    return bound() if code.get("call") else bound


def as_function(op: Any) -> Any:
    is_py_layer = isinstance(op, type) and issubclass(op, paddle.autograd.PyLayer)
    return (lambda *args, **kwargs: op.apply(*args, **kwargs)) if is_py_layer else op


class _Unpickler(pickle.Unpickler):
    """Makes the parameters of a Layer that was built on the host anew, in this process's mode and on its device."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._made: dict = {}

    def persistent_load(self, described: tuple) -> Any:
        identity, value, attributes = described
        if identity not in self._made:
            attr = paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(value), **attributes)
            self._made[identity] = paddle.create_parameter(list(value.shape), value.dtype.name, attr=attr)
        return self._made[identity]


def _by_name(code: dict) -> Any:
    module = _from_file(code["file"]) if "file" in code else importlib.import_module(code["module"])
    return functools.reduce(getattr, code["name"].split("."), module)


@functools.lru_cache(maxsize=None)
def _from_file(path: str) -> Any:
    return import_file(path, f"parity_user_{_from_file.cache_info().currsize}")


def import_file(path: str, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
