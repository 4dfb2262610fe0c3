"""Finding the declaration whose definition is known to hold for a call's arguments.

A definition is trusted only as far as the catalogue tries it: with those parameters, those sorts of value, and those
very strings and switches.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from parity.cases.calls.syntax import Listed
from parity.cases.op import EVERY_DTYPE, DtypeUnderTest, Op, Tensor, call
from parity.cases.recipes import attrs_label, typical_sizes
from parity.cases.samples import Array, leaves

_TENSORS: Any = (Listed, Tensor, Array)
_ORDERS = ("p", "porder", "norm_type")  # of a norm, which at infinity has another formula


@dataclass(frozen=True)
class Signature:
    """Of an API. With no names, a positional argument is known by its position alone."""

    names: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def name(self, position: int) -> str:
        return self.names[position] if position < len(self.names) else str(position)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**{self.name(i): argument for i, argument in enumerate(args)}, **kwargs}

    def chosen(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that differ from their defaults, and have an effect on the result."""
        named = self.bind(args, kwargs)
        idle = ["name"] if isinstance(named.get("name"), str) else []
        idle += ["training"] if {**self.defaults, **named}.get("dropout_p") == 0 else []
        return {name: value for name, value in named.items() if name not in idle and not self._is_default(name, value)}

    def _is_default(self, name: str, value: Any) -> bool:
        plain = value is None or isinstance(value, bool | int | float | str)
        return plain and name in self.defaults and self.defaults[name] == value


@dataclass(frozen=True)
class Usage:
    """How the catalogue calls one declaration."""

    op: Op
    signature: Signature

    def untried(self, made: call) -> list[str]:
        """The parameters to which this call gives what the catalogue never does."""
        named = {name: self.signature.defaults.get(name) for name in self._always()}
        named |= self.signature.chosen(made.args, made.kwargs)
        tried = {(name, _sort(name, value)) for attempt in self._tried() for name, value in attempt.items()}
        return [name for name, value in named.items() if (name, _sort(name, value)) not in tried]

    def without_gradient(self, made: call) -> str:
        """Why the catalogue checks no gradient with this call's attributes, if it checks none."""
        name = "grad/" + attrs_label(self.signature.chosen(made.args, made.kwargs))
        reasons = {pattern: why for pattern, why in self.op.without.items() if pattern.startswith("grad/")}
        return next((why for pattern, why in reasons.items() if fnmatchcase(name, pattern)), "")

    def tensor_for(self, name: str, listed: Listed) -> Tensor | None:
        """What the catalogue draws for a parameter. Where that is a mask or numbers, it is the one that is listed."""
        tensors = [tensor for attempt in self._tried() for tensor in leaves(attempt.get(name), Tensor)]
        return min(tensors, key=lambda tensor: (tensor.dtype == "bool") != (listed.dtype == "bool"), default=None)

    @property
    def typical(self) -> call:
        return _calls(self.op)[0]

    def respelt(self, made: call) -> call:
        """The same call, with each argument given by position or by keyword as the catalogue gives it."""
        signature, most = self.signature, max(len(call.args) for call in _calls(self.op))
        named = {name: signature.defaults.get(name) for name in self._always()}
        named |= signature.chosen(made.args, made.kwargs)
        count = max((i + 1 for i in range(most) if signature.name(i) in named), default=0)
        positional = [named.pop(name, signature.defaults.get(name)) for name in map(signature.name, range(count))]
        return call(*positional, **named)

    def adapted(self, truth: Callable[..., Any] | None) -> Op:
        """The declaration with this definition, taking its arguments however Paddle would."""
        holds = self.op.holds
        return replace(self.op, truth=truth and self._adapt(truth, 0), holds=holds and self._adapt(holds, 1))

    def _adapt(self, function: Callable[..., Any], leading: int) -> Callable[..., Any]:
        def adapted(*args: Any, **kwargs: Any) -> Any:
            made = self.respelt(call(*args[leading:], **kwargs))
            return function(*args[:leading], *made.args, **made.kwargs)

        return adapted

    def _tried(self) -> list[dict[str, Any]]:
        return [self.signature.bind(call.args, call.kwargs) for call in _calls(self.op)]

    def _always(self) -> list[str]:
        """The parameters for which the definition may have no default, or another than Paddle's."""
        first, *rest = self._tried()
        return [name for name in first if all(name in attributes for attributes in rest)]


@cache
def _calls(op: Op) -> list[call]:
    made = (op.call_for(form, typical_sizes(op, form), attrs) for form in op.forms for attrs in ({}, *op.settings))
    return [reading for reading in made if reading]


def _sort(parameter: str, value: Any) -> Any:
    """Values of one sort take the same way through a definition."""
    if isinstance(value, _TENSORS):
        return Tensor
    if isinstance(value, list | tuple):
        return list, bool(leaves(value, _TENSORS)) and all(isinstance(item, _TENSORS) for item in value)
    if isinstance(value, DtypeUnderTest) or (isinstance(value, str) and value in EVERY_DTYPE):
        return DtypeUnderTest
    if isinstance(value, bool | str) or value is None or (parameter in _ORDERS and value in (math.inf, -math.inf)):
        return repr(value)
    return float if isinstance(value, int | float) else type(value)
