"""Standing between a model and the functions that it calls."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable, Mapping

Handler = Callable[[str, Callable, tuple, dict], Any]  # takes a call's name, function and arguments, and makes it


class Interceptor:
    """Hands calls to `handler`, but for those that another such call makes. Other threads' go to `elsewhere`."""

    def __init__(self, handler: Handler) -> None:
        self.handler, self._thread = handler, threading.get_ident()
        self.elsewhere: Handler | None = None
        self.inside = self._on = False
        self._replacements: list[tuple[Any, str, Any, Any]] = []

    def methods(self, owner: Any, names: Mapping[str, str]) -> None:
        """`names` has the name to report for each attribute."""
        for attribute in (each for each in names if hasattr(owner, each)):
            original = getattr(owner, attribute)
            self._replacements.append((owner, attribute, original, self._wrapped(names[attribute], original)))

    def functions(self, named: Mapping[str, Callable], modules: str = "") -> None:
        """Code imports functions by name, so each is replaced in every module whose name starts with `modules`."""
        wrappers = {id(function): self._wrapped(name, function) for name, function in named.items()}
        for name, module in list(sys.modules.items()):
            if name.startswith(modules) and ".libpaddle" not in name:
                wrapped = (each for each in list(getattr(module, "__dict__", {}).items()) if id(each[1]) in wrappers)
                self._replacements += [(module, key, value, wrappers[id(value)]) for key, value in wrapped]

    def switch(self, on: bool) -> None:
        self._on = on
        for owner, name, original, wrapper in self._replacements:
            setattr(owner, name, wrapper if on else original)

    def _wrapped(self, name: str, function: Callable) -> Callable:
        @functools.wraps(function)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            is_own = threading.get_ident() == self._thread
            if self._on and self.elsewhere and not is_own:
                return self.elsewhere(name, function, args, kwargs)
            if self.inside or not self._on or not is_own:  # a model may have kept a reference to this wrapper
                return function(*args, **kwargs)
            self.inside = True
            try:
                return self.handler(name, function, args, kwargs)
            finally:
                self.inside = False

        return intercepted
