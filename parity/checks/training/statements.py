"""Faults that are Paddle's own, and so would be in the reference too, traced to a statement of the user's model."""

from __future__ import annotations

from typing import Any

from parity.backends.base import Target
from parity.protocol.training import Job, Slopes, WrongStatement
from parity.result import Mismatch
from parity.runner.pool import WorkerPool
from parity.runner.process import WorkerTimeout

GRADIENT = "the reference's gradient"


def slopes_of(job: Job, pool: WorkerPool) -> Slopes:
    """They have a timeout of their own, since a large model may have used up most of the check's."""
    try:
        with pool.case():
            return pool.reference().call("parity.worker.statements.slopes:check", job=job)
    except WorkerTimeout:
        return Slopes(None, "they took longer than --parity-timeout")


def as_mismatch(wrong: WrongStatement) -> Mismatch:
    note = f"its slope is {wrong.got:.6g} by autograd and {wrong.want:.6g} by finite differences"
    return Mismatch(GRADIENT, note=f"{note}, from `{wrong.what}` at {wrong.file}:{wrong.line} on")


def in_graph(job: Job, target: Target, pool: WorkerPool) -> WrongStatement | None:
    """In eager mode, the model may have made a graph of itself in either way."""
    full_graphs = {"eager": [True, False], "sot": [False]}.get(target.mode, [True])
    with pool.fresh(target.backend) as worker:
        return worker.call("parity.worker.statements.graphs:locate", job=job, full_graphs=full_graphs)


def details_of(wrong: WrongStatement) -> dict[str, Any]:
    return {"file": wrong.file, "line": wrong.line, **({"rewrite": wrong.rewrite} if wrong.rewrite else {})}
