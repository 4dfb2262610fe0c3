"""A listed call as each declaration of its API would make it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from parity.cases.calls.apis import defines
from parity.cases.calls.matching import Signature, Usage
from parity.cases.calls.syntax import Listed
from parity.cases.op import call

_ON_SPARSE = "parity.worker.ops.sparse:on_sparse"
_IN_PARTS = "parity.worker.ops.fourier:in_parts"


class Reading(NamedTuple):
    usage: Usage
    made: call
    run: Any  # what the worker calls with these arguments, if not the API
    defined: bool = True  # whether the declaration's definition takes them

    @property
    def untried(self) -> list[str]:
        return self.usage.untried(self.made)


def read(api: str, made: call, usage: Usage, grad: bool) -> Reading:
    op = usage.op
    if op.run == _ON_SPARSE:
        return _on_sparse(made, usage)
    if op.run == _IN_PARTS and grad:  # a complex result has a gradient only by its parts
        return _in_parts(made, usage)
    if op.run and op.api == api and defines(op, api):
        return Reading(usage, usage.respelt(made), op.run)
    return Reading(usage, made, None, defines(op, api))


def _on_sparse(made: call, usage: Usage) -> Reading:
    """A list does not say which tensors are sparse, or in which layout. They are those of the declaration."""
    signature, (api, kernel, *declared) = usage.signature, usage.typical.args
    named = signature.bind(made.args, made.kwargs)
    for name, like in signature.bind(declared, {}).items():
        if isinstance(like, dict) and isinstance(values := named.get(name), Listed):
            sparse_axes = len(values.shape) - len(like["values"].shape) + len(like["pattern"].shape)
            named[name] = {**like, "values": values, "pattern": Listed(values.shape[:sparse_axes], "bool")}
    return _renamed(usage, ["_api", "_kernel", *signature.names], {"_api": api, "_kernel": kernel, **named})


def _in_parts(made: call, usage: Usage) -> Reading:
    signature = usage.signature
    named = {"_api": usage.op.api, "_imaginary": None, **signature.bind(made.args, made.kwargs)}
    return _renamed(usage, ["_api", signature.name(0), "_imaginary"], named)


def _renamed(usage: Usage, parameters: list[str], named: dict[str, Any]) -> Reading:
    """For a `run` that has these positional parameters, and takes the API's others by keyword."""
    usage = replace(usage, signature=Signature(parameters, usage.signature.defaults))
    return Reading(usage, usage.respelt(call(**named)), usage.op.run)
