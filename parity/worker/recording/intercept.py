"""Standing between a model and the functions that it calls."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from typing import Any, Callable, Iterator, Mapping

Handler = Callable[[str, Callable, tuple, dict], Any]  # takes a call's name, function and arguments, and makes it


class _State(threading.local):
    inside = False


class Interceptor:
    """Hands calls to `handler`, but for those that another such call makes.

    Only the calls of the thread that made it are handed over, unless `any_thread` is set.
    """

    def __init__(self, handler: Handler, any_thread: bool = False) -> None:
        self.handler, self.any_thread, self.state = handler, any_thread, _State()
        self._thread, self._on = threading.get_ident(), False
        self._replacements: list[tuple[Any, str, Any, Any]] = []

    def methods(self, owner: Any, names: Mapping[str, str]) -> None:
        """`names` has the name to report for each attribute."""
        for attribute in (name for name in names if hasattr(owner, name)):
            original = getattr(owner, attribute)
            self._replacements.append((owner, attribute, original, self._wrapped(names[attribute], original)))

    def functions(self, named: Mapping[str, Callable], modules: str = "") -> None:
        """Code imports functions by name, so each is replaced in every module whose name starts with `modules`."""
        wrappers = {id(function): self._wrapped(name, function) for name, function in named.items()}
        for name, module in list(sys.modules.items()):
            members = getattr(module, "__dict__", {}) if name.startswith(modules) and ".libpaddle" not in name else {}
            if not wrappers.keys().isdisjoint(map(id, members.values())):  # Few of the thousands of modules have any.
                wrapped = (item for item in list(members.items()) if id(item[1]) in wrappers)
                self._replacements += [(module, key, value, wrappers[id(value)]) for key, value in wrapped]

    def switch(self, on: bool) -> None:
        self._on = on
        for owner, name, original, wrapper in self._replacements:
            setattr(owner, name, wrapper if on else original)

    @contextlib.contextmanager
    def switched_on(self) -> Iterator[None]:
        self.switch(True)
        try:
            yield
        finally:
            self.switch(False)

    def originals(self) -> list[tuple[Any, str, Any]]:
        """The owner, name and original of each function that it replaces."""
        return [replacement[:3] for replacement in self._replacements]

    def _wrapped(self, name: str, function: Callable) -> Callable:
        state = self.state

        @functools.wraps(function)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            # A model may have kept a reference to this wrapper, and call it when it is switched off.
            if state.inside or not self._on or not (self.any_thread or threading.get_ident() == self._thread):
                return function(*args, **kwargs)
            state.inside = True
            try:
                return self.handler(name, function, args, kwargs)
            finally:
                state.inside = False

        return intercepted


def wrap(owner: Any, name: str, handler: Callable) -> None:
    """Replace a function for good. The handler takes the original, and then the call's arguments."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: handler(original, *args, **kwargs)))
