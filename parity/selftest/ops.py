"""Scoring every rule on op checks. The work goes check by check, so that each truth is computed once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

from parity.backends.base import Backend, Target
from parity.backends.sim.faults import FLOATS
from parity.cases.generators import recipes
from parity.cases.op import Op
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import checks
from parity.checks.selection import Selection
from parity.protocol.ops import Answer
from parity.runner.pool import WorkerPool
from parity.runner.process import WorkerLost
from parity.selftest.bench import Batch, Bench
from parity.selftest.peers import PEERS
from parity.selftest.population import Planted
from parity.selftest.pytorch.host import PyTorch
from parity.selftest.scores import LISTED, OP_RULES, PLAIN, PYTORCH, Faulty, Honest, Job
from parity.selftest.split import held_out
from parity.settings import LEVELS


@dataclass
class Station:
    """What is to be tried on one check."""

    faulty: list[Planted] = field(default_factory=list)
    honest: list[Planted] = field(default_factory=list)


class OpMeasurement:
    def __init__(self, pool: WorkerPool, sim: Backend, torch: PyTorch | None) -> None:
        self._pool, self._sim, self._torch = pool, sim, torch

    def jobs(self, ops: Mapping[Op, set[str]], faulty: Iterable[Planted], honest: Iterable[Planted]) -> list[Job]:
        """The jobs that measure `ops`. PyTorch runs those of them, and of their variants, that it has."""
        stations: dict[OpCheck, Station] = defaultdict(Station)
        selection = Selection(self._pool.settings, [self._sim])
        for op in (op for op in ops if self._torch and op.name in self._torch.ops):
            for target in selection.targets(["eager"], [dtype for dtype in op.dtypes if dtype in FLOATS]):
                stations |= {check: Station() for check in checks(op, target) if check.variant in ops[op]}
        for planted in faulty:
            stations[self._check(planted, planted.ops[0])].faulty.append(planted)
        for planted in honest:
            stations[self._check(planted, planted.ops[0])].honest.append(planted)
        return [Job(_label(check), partial(self._visit, check, station)) for check, station in stations.items()]

    def _visit(self, check: OpCheck, station: Station) -> Iterator[Faulty | Honest]:
        bench = cache(lambda check, level: Bench(check, self._pool, level))
        yield from self._honest(bench(check, self._pool.settings.level), station.honest)
        for planted in station.faulty:
            yield self._faulty(planted, bench)
        bench.cache_clear()

    def _honest(self, bench: Bench, variants: Iterable[Planted]) -> Iterator[Honest]:
        check, torch = bench.check, self._torch

        def row(implementation: str, kind: str = "") -> Honest:
            return Honest(implementation, _label(check), bench.level, held_out(check.kernels[0], kind))

        with self._pool.case():
            yield bench.score(row(PLAIN))
        for planted in variants:
            with self._pool.case():
                yield bench.score(row(planted.kind, planted.kind), partial(_answers, planted))
        if torch and check.name in torch.ops and check.target.precision in FLOATS:
            for name, listed in ((PYTORCH, False), (LISTED, True))[: 1 + torch.has_differences(check)]:
                with self._pool.case():
                    yield bench.score(row(name), partial(_of_pytorch, torch, check, listed))

    def _faulty(self, planted: Planted, bench: Callable[[OpCheck, str], Bench]) -> Faulty:
        """Scored by the first of the kernel's ops on which the fault changes anything."""
        for op in planted.ops:
            check = self._check(planted, op)
            try:
                with self._pool.case():
                    changed, caught = _catch(planted, bench(check, "quick"), bench(check, "full"))
                    # The smoke level has only the most direct op.
                    is_in_smoke = op is planted.ops[0] and caught["quick"]
                    caught["smoke"] = (
                        sorted(bench(check, "smoke").catch(planted.spec, caught["quick"])[1]) if is_in_smoke else []
                    )
            except WorkerLost:
                changed, caught = True, {level: sorted(OP_RULES) for level in LEVELS}
            if changed:
                break
        return Faulty(planted.kind, planted.spec, op.name, planted.held_out, changed, caught)

    def _check(self, planted: Planted, op: Op) -> OpCheck:
        return OpCheck(name=op.name, target=Target(self._sim, "eager", planted.dtype), op=op, variant=planted.variant)


def _catch(planted: Planted, quick: Bench, full: Bench) -> tuple[bool, dict[str, list[str]]]:
    rules = set(PEERS if quick.baseline.faults() else OP_RULES)  # to fail anyway is to catch nothing
    changed, early = quick.catch(planted.spec, rules)
    # A sample's values depend on its name and sizes alone, so a catch on one that both levels have stands at both.
    in_quick, in_full = (
        {(recipe.name, recipe.sizes) for recipe in recipes(quick.check.op, level)} for level in ("quick", "full")
    )
    common = {name for name, _ in in_quick & in_full}
    standing = {rule for rule, sample in early.items() if sample.name in common}
    changed_later, late = full.catch(planted.spec, rules - standing)
    return changed or changed_later, {"quick": sorted(early), "full": sorted({*standing, *late})}


def _answers(planted: Planted, batch: Batch) -> list[Answer]:
    return batch.on_sim(planted.spec).answers


def _of_pytorch(torch: PyTorch, check: OpCheck, listed: bool, batch: Batch) -> list[Answer]:
    return torch.answers(check, listed, batch.samples)


def _label(check: OpCheck) -> str:
    return "-".join(filter(None, [check.name, check.variant, check.target.precision]))
