"""From what is asked for to the jobs of a measurement."""

from __future__ import annotations

from dataclasses import dataclass

from parity.backends.sim.backend import sim
from parity.backends.sim.faults import KINDS
from parity.checks.ops.plan import selected
from parity.errors import unknown
from parity.runner.pool import WorkerPool
from parity.selftest.ops import OpMeasurement
from parity.selftest.population import Planted, drawn, faulty_kernels, honest_kernels
from parity.selftest.pytorch.host import PyTorch
from parity.selftest.scores import Job, Scores
from parity.selftest.split import held_out, lot
from parity.selftest.training import TrainingMeasurement


@dataclass(frozen=True)
class Extent:
    """How much to measure. The pool's settings add the seed, and may name ops and dtypes."""

    per_kind: int = 22  # faulty kernels
    runs: int = 204  # honest training runs
    kinds: tuple[str, ...] = ()  # none is all
    tuning: bool = False  # leave out all that is held out
    training_only: bool = False


def prepare(pool: WorkerPool, extent: Extent, torch: PyTorch | None = None) -> tuple[Scores, list[Job]]:
    """Empty scores, and the jobs whose rows fill them."""
    settings = pool.settings
    for name in extent.kinds:
        if name not in KINDS:
            raise unknown("kind of fault", name, KINDS)
    ops, device = selected(settings.ops), sim(settings, faults="")
    facts = pool.facts(device)

    def is_selected(planted: Planted) -> bool:
        return planted.kind in (extent.kinds or KINDS) and not (extent.tuning and planted.held_out)

    def chosen(planted: Planted) -> bool:
        named = planted.variant in ops.get(planted.ops[0], ()) and planted.dtype in (
            settings.precisions or [planted.dtype]
        )
        return named and is_selected(planted)

    faulty = list(filter(chosen, faulty_kernels(facts.kernels)))
    honest = list(filter(chosen, honest_kernels(facts.kernels)))
    shown = {op: variants for op, variants in ops.items() if not (extent.tuning and held_out(op.kernels[0]))}
    jobs = OpMeasurement(pool, device, torch).jobs(shown, drawn(faulty, extent.per_kind, settings.seed), honest)
    jobs = [] if extent.training_only else jobs
    if not settings.ops:
        jobs += TrainingMeasurement(pool, device, is_selected).jobs(extent.runs)
    jobs.sort(key=lambda job: lot(settings.seed, job.label))  # so that any beginning is a fair sample
    index, count = settings.shard or (1, 1)
    setting = {"paddle": facts.paddle_version, "pytorch": torch and torch.version, "seed": settings.seed}
    return Scores({**setting, **vars(extent), "population": len(faulty)}), jobs[index - 1 :: count]
