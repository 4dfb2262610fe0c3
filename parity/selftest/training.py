"""Scoring the training judge, and a tolerance on the loss curve, on the shipped workloads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from parity.backends.base import Backend, Target
from parity.backends.sim.backend import sim as sim_backend
from parity.backends.sim.faults import FLOATS, KINDS
from parity.checks.base import execute
from parity.checks.selection import Selection
from parity.checks.training.check import TrainingCheck
from parity.checks.training.plan import plan_resume, plan_training
from parity.result import Result, Verdict
from parity.runner.pool import WorkerPool
from parity.selftest.population import Planted, plantable
from parity.selftest.scores import LOSS_CURVE, OURS, PLAIN, TRAINING, Faulty, Honest, Job
from parity.selftest.split import held_out, lot

ORDERS = ("pairwise", "blocked", "split", "sequential", "fma")
FAULTS_PER_CHECK = 14


@dataclass(frozen=True)
class TrainingMeasurement:
    pool: WorkerPool
    sim: Backend
    is_selected: Callable[[Planted], bool]

    def jobs(self, runs: int) -> list[Job]:
        """Enough checks for this many honest runs, taking each workload in turn."""
        settings = replace(self.pool.settings, modes=("eager",))
        selection, by_workload = Selection(settings, [self.sim]), defaultdict(list)
        planned = chain(plan_training(selection), plan_resume(selection))
        for check in sorted(planned, key=lambda check: lot(settings.seed, check.id)):
            # A scheduler launches no kernel, and the others run partly elsewhere.
            if check.name != "scheduler" and not (check.saver or check.loader or "ranks" in check.workload.options):
                by_workload[check.name].append(check)
        in_turn = [check for turn in zip_longest(*by_workload.values()) for check in turn if check]
        return [Job(check.id, partial(self._visit, check)) for check in in_turn[: -(-runs // (1 + len(ORDERS)))]]

    def _visit(self, check: TrainingCheck) -> Iterator[Faulty | Honest]:
        plain = self._run(check, "")
        yield _honest(PLAIN, plain)
        launched = {
            kernel: [dtype for dtype in dtypes if dtype in FLOATS] for kernel, dtypes in plain.placement.device.items()
        }
        candidates = list(plantable(launched))
        for order in ORDERS:
            specs = [candidate.spec for candidate in candidates if candidate.kind in (order, "ulp")]
            yield _honest(order, self._run(check, ";".join(specs)))
        # A kind first and then a kernel, or the few kinds that fit an optimizer would seldom be drawn.
        seed = self.pool.settings.seed
        faults = sorted(candidates, key=lambda planted: lot(seed, check.id, planted.spec))
        by_kind = {fault.kind: fault for fault in faults if not KINDS[fault.kind].honest}
        for kind in sorted(by_kind, key=lambda kind: lot(seed, check.id, kind))[:FAULTS_PER_CHECK]:
            if self.is_selected(planted := by_kind[kind]):
                result = self._run(check, planted.spec)
                caught = sorted(_failing(result) - _failing(plain))
                changed = bool(caught) or not _alike(result, plain)
                yield Faulty(kind, planted.spec, check.id, planted.held_out, changed, {TRAINING: caught})

    def _run(self, check: TrainingCheck, faults: str) -> Result:
        backend = sim_backend(self.pool.settings, faults)
        try:
            return execute(replace(check, target=Target(backend, "eager", check.target.precision)), self.pool)
        finally:
            self.pool.worker(backend).close()


def _failing(result: Result) -> set[str]:
    """A run that left no curve fails either rule."""
    curve_passed = result.details.get("paddle_rule", {}).get("passed", not result.verdict.failed)
    return {rule for rule, fails in ((OURS, result.verdict.failed), (LOSS_CURVE, not curve_passed)) if fails}


def _alike(a: Result, b: Result) -> bool:
    curves = [result.details.get("curves", {}).get("device", []) for result in (a, b)]
    return a.ratio == b.ratio and np.array_equal(*curves)


def _honest(implementation: str, result: Result) -> Honest:
    row = Honest(implementation, result.id, TRAINING, held_out(kind=implementation), result.verdict.value)
    row.samples, row.alarms = (
        int(result.verdict.ran or result.verdict is Verdict.INCONCLUSIVE),
        dict.fromkeys(_failing(result), 1),
    )
    row.messages = [result.message] if result.verdict.failed else []
    return row
