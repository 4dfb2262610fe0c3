"""Packing a user's class or function so that a worker can load it (`parity.worker.code`)."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import marshal
import os
import site
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from parity.cases.training import Code
from parity.custom import REFERENCES
from parity.errors import UsageError
from parity.protocol.recording import EXTENSION

_CACHED: Any = type(functools.cache(id))


def pack(thing: Any, role: str, same_interpreter: bool) -> Code:
    """Prepare a user's function or model to be sent to a worker.

    It goes by value if the interpreters match, so that lambdas and local classes work, and otherwise by name.
    """
    if not callable(thing):
        raise UsageError(f"`{role}` must be a class or a function, not {thing!r}")
    label = f"the {role} {getattr(thing, '__qualname__', type(thing).__qualname__)}"
    named = _by_name(thing)
    if named and ("module" in named or not same_interpreter):
        return {**named, "label": label}
    if not same_interpreter:
        raise UsageError(
            f"{label} cannot reach another interpreter (--parity-python): "
            "pass a class or a function that is defined at the top level of a file"
        )
    try:
        references = {"references": _by_value(REFERENCES)["pickle"]} if REFERENCES else {}
        return {**_by_value(thing), **references, "path": list(sys.path), "label": label}
    except Exception as error:
        if named:  # it uses something of its module's that cannot be pickled, but the worker can make its own
            return {**named, "label": label}
        raise UsageError(
            f"{label} cannot be sent to a worker ({type(error).__name__}: {error}); "
            "pass a class or a function that builds what it needs"
        ) from None


def for_a_script(thing: Any, packed: Code) -> Code:
    """By name if it can be, so that the script runs the user's code as it is then, and not as it was."""
    named = _by_name(thing)
    is_generated = getattr(thing, "__module__", "").startswith(EXTENSION)
    return {**named, "label": packed["label"]} if named and not is_generated else packed


def _by_name(thing: Any) -> Code | None:
    module, name = inspect.getmodule(thing), getattr(thing, "__qualname__", "")
    file = getattr(module, "__file__", None)
    if not (module and file and name) or module.__name__ == "__main__":
        return None
    resolved: Any = module
    for part in name.split("."):
        resolved = getattr(resolved, part, None)
    if resolved is not thing:
        return None
    if _installed(file):
        return {"module": module.__name__, "name": name}
    own = [entry for entry in sys.path if not _installed(os.path.join(entry, ""))]
    return {"file": file, "name": name, "path": [os.path.dirname(file), *own]}


def _by_value(thing: Any) -> Code:
    """The user's own modules go along whole: pytest imports them under names that a worker could not."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module for name, module in list(sys.modules.items()) if _unimportable(name, module) and name not in registered
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        file = io.BytesIO()
        (pickler := _Pickler(file)).dump(thing)
        return {"pickle": file.getvalue(), "extensions": sorted(pickler.extensions)}
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.extensions: set[str] = set()  # the libraries of the custom ops that it has met, for the worker to load

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, FunctionType) and (module := thing.__module__ or "").startswith(EXTENSION):
            folder = os.path.dirname(thing.__code__.co_filename)
            self.extensions.add(os.path.join(folder, f"{module.removeprefix(EXTENSION)}.so"))
        if isinstance(thing, _CACHED) and thing.__module__ in cloudpickle.list_registry_pickle_by_value():
            raise TypeError(f"the cached function {thing.__qualname__} pickles only by the name of its module")
        if thing is sys.modules.get("paddle._C_ops", self):  # It goes by the name of another module.
            return importlib.import_module, ("paddle._C_ops",)
        if isinstance(thing, CodeType):  # cloudpickle may drop its file's name, from which `to_static` reads the source
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)

    def persistent_id(self, thing: Any) -> tuple[Any, ...] | None:
        """Paddle pickles a parameter as a plain tensor, which no optimizer would take."""
        if type(thing).__name__ != "EagerParamBase":
            return None
        attributes = {name: getattr(thing, name) for name in ("trainable", "regularizer", "need_clip")}
        return id(thing), thing.numpy(), {**attributes, "learning_rate": thing.optimize_attr.get("learning_rate", 1.0)}


def _unimportable(name: str, module: Any) -> bool:
    """Test modules and conftest files. A worker that kept one would also miss what a test changed in it."""
    if not isinstance(module, ModuleType) or vars(module).get("__name__") != name:
        return False
    file = vars(module).get("__file__")
    if not file or _installed(file):
        return False
    stem = os.path.join(*name.split("."))
    places = (os.path.join(os.path.abspath(entry), stem) for entry in sys.path)
    findable = any(file in (f"{place}.py", os.path.join(place, "__init__.py")) for place in places)
    return "@pytest_ar" in vars(module) or not (findable or name.partition(".")[0] == "parity")


def _installed(file: str) -> bool:
    return os.path.abspath(file).startswith(_libraries()) or os.path.abspath(file) in _libraries()


@functools.cache
def _libraries() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
