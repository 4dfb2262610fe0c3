"""`BuildStrategy`'s switches, with proof that they changed the graph."""

from __future__ import annotations

from collections import Counter
from typing import Any, Mapping

import paddle

from parity.errors import Unsupported, unknown


def compile_with(program: Any, switches: Mapping[str, Any], place: Any, notes: list[str]) -> Any:
    """Raises `Unsupported` if no switch does anything, since the run would then test none of them."""
    plain = _ops(program, {}, place)
    changes = {name: _change(plain, _ops(program, {name: value}, place)) for name, value in switches.items()}
    if not any(changes.values()):
        raise Unsupported(f"{', '.join(switches)} changed nothing in the graph on this device")
    notes.extend(f"{name} {change or 'changed nothing in the graph'}." for name, change in changes.items())
    return paddle.static.CompiledProgram(program, _strategy(switches))


def _strategy(switches: Mapping[str, Any]) -> Any:
    strategy = paddle.static.BuildStrategy()
    for name, value in switches.items():
        if not hasattr(strategy, name):
            raise unknown("BuildStrategy switch", name, (option for option in dir(strategy) if option[0].islower()))
        setattr(strategy, name, value)
    return strategy


def _ops(program: Any, switches: Mapping[str, Any], place: Any) -> Counter:
    compiled = paddle.static.CompiledProgram(program.clone(), _strategy(switches))
    compiled._compile(paddle.static.global_scope().new_scope(), place)
    ops = (node.op() for node in compiled._graph.nodes() if node.is_op() and node.op())
    return Counter(op.type() + ("(addto)" if op.has_attr("use_addto") and op.attr("use_addto") else "") for op in ops)


def _change(before: Counter, after: Counter) -> str:
    if before == after:
        return ""
    removed, added = (
        ", ".join(f"{count} {op}" for op, count in sorted(ops.items())) or "nothing"
        for ops in (before - after, after - before)
    )
    return f"replaced {removed} with {added}"
