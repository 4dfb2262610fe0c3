"""What was and was not judged on each rank, for the report and for the terminal."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from parity.cases.kernels import main_launch, where
from parity.checks.ops.audit import Audit
from parity.protocol.recording import IN_GRAPH
from parity.report.sign_off import judged_in_words
from parity.vocabulary import abridged
from parity.watch.recording import RecordingInfo
from parity.watch.verdicts import Verdicts

_MOST_NAMED = 12


def account_of(about: RecordingInfo, verdicts: Verdicts) -> dict[str, Any]:
    ranks = [
        {
            "rank": process.rank,
            "steps": audit.steps,
            **audit.coverage(),
            "not_judged": audit.unjudged(),
            "on_the_cpu": {launch.kernel: n for launch, n in audit.count.launched.items() if not launch.on_device},
            "graphs": dict(audit.graphs),
            "first_not_finite": _first_overflow(audit),
            "losses": [[step, _storable(loss)] for step, loss in verdicts.losses.get(process, {}).items()],
        }
        for process, audit in verdicts.audits.items()
    ]
    return {"command": about.command, "status": about.status, "ranks": ranks}


def _storable(loss: float) -> float | str:
    """JSON has no NaN and no infinity."""
    return loss if math.isfinite(loss) else str(loss)


def _first_overflow(audit: Audit) -> dict[str, Any] | None:
    if not audit.first_overflow:
        return None
    seen, honest = audit.first_overflow
    kernel = main_launch(seen).kernel
    scaled = honest and audit.loss_scaled and seen.in_backward
    return {"kernel": kernel, **vars(seen.site), "where": where(seen), "honest": honest, "under_loss_scaler": scaled}


def summary_lines(account: dict[str, Any]) -> Iterator[str]:
    """The account, for the terminal."""
    for rank in account["ranks"]:
        yield judged_in_words(rank)
        for why in dict.fromkeys(rank["not_judged"].values()):
            kernels = [kernel for kernel, reason in rank["not_judged"].items() if reason == why]
            yield f"  not judged, since {why}: {abridged(kernels, _MOST_NAMED)}"
        if on_cpu := rank["on_the_cpu"]:
            yield f"  {sum(on_cpu.values()):,} more ran on the CPU: {abridged(list(on_cpu), _MOST_NAMED)}"
        if graphs := [f"{name} ({count} calls)" for name, count in rank["graphs"].items()]:
            named = abridged(graphs, _MOST_NAMED)
            yield f"  not judged, since {IN_GRAPH}: {named}"
        if first := rank["first_not_finite"]:
            yield f"  the first NaN or infinity came from {first['kernel']} (step {first['step']}, {first['where']})"
            yield f"    {_meaning(first)}"


def _meaning(first: dict[str, Any]) -> str:
    if first["under_loss_scaler"]:
        return "It is an honest overflow of a scaled gradient. The loss scaler skips such a step."
    if first["honest"]:
        return "Honest arithmetic gives one too on those inputs, so look at the model or its precision."
    return "Its inputs were finite, and the result was not shown to be right."
