"""Scoring every rule on op checks. The work goes check by check, so that each truth is computed once."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

from parity.backends.base import Backend, Target
from parity.backends.sim.build import LIBRARY
from parity.backends.sim.faults import FLOATS
from parity.cases.op import Op
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import checks
from parity.checks.selection import Selection
from parity.runner.lab import Lab
from parity.runner.process import WorkerLost
from parity.selftest.bench import Bench
from parity.selftest.population import Planted
from parity.selftest.pytorch.host import PyTorch
from parity.selftest.scores import LISTED, OP_RULES, PLAIN, PYTORCH, Faulty, Honest, Job
from parity.selftest.split import held_out
from parity.settings import LEVELS


@dataclass
class Station:
    """What is to be tried on one check. Honest implementations meet `full` where its samples are drawn anyway."""

    faulty: list[Planted] = field(default_factory=list)
    honest: list[Planted] = field(default_factory=list)


class OpMeasurement:
    def __init__(self, lab: Lab, sim: Backend, torch: PyTorch | None) -> None:
        self._lab, self._sim, self._torch = lab, sim, torch

    def jobs(self, ops: Mapping[Op, set[str]], faulty: Iterable[Planted], honest: Iterable[Planted]) -> list[Job]:
        """Of `ops` and their variants, PyTorch is shown those that it has."""
        stations: dict[OpCheck, Station] = defaultdict(Station)
        selection = Selection(self._lab.settings, [self._sim])
        for op in (op for op in ops if self._torch and op.name in self._torch.ops):
            for target in selection.targets(["eager"], [each for each in op.dtypes if each in FLOATS]):
                stations |= {check: Station() for check in checks(op, target) if check.variant in ops[op]}
        for each in faulty:
            stations[self._check(each, each.ops[0])].faulty.append(each)
        for each in honest:
            stations[self._check(each, each.ops[0])].honest.append(each)
        return [Job(_label(check), partial(self._visit, check, station)) for check, station in stations.items()]

    def _visit(self, check: OpCheck, station: Station) -> Iterator[Faulty | Honest]:
        @cache
        def bench(check: OpCheck, level: str) -> Bench:
            with self._lab.case():
                return Bench(check, self._lab, level)

        for level in LEVELS if station.faulty else [self._lab.settings.level]:
            yield from self._honest(bench(check, level), station.honest)
        for planted in station.faulty:
            yield self._faulty(planted, bench)
        bench.cache_clear()

    def _honest(self, bench: Bench, variants: Iterable[Planted]) -> Iterator[Honest]:
        check, torch = bench.check, self._torch

        def row(implementation: str, kind: str = "") -> Honest:
            return Honest(implementation, _label(check), bench.level, held_out(check.kernels[0], kind))

        with self._lab.case():
            yield bench.score(row(PLAIN))
        for planted in variants:
            with self._planted(planted):
                yield bench.score(row(planted.kind, planted.kind), lambda batch: batch.on_sim()[0])
        if torch and check.name in torch.ops and check.target.precision in FLOATS:
            for name, listed in ((PYTORCH, False), (LISTED, True))[: 1 + torch.has_differences(check)]:
                with self._lab.case():
                    yield bench.score(row(name), partial(torch.answers, check, listed))

    def _faulty(self, planted: Planted, bench: Callable[[OpCheck, str], Bench]) -> Faulty:
        """Scored by the first of the kernel's ops on which the fault changes anything."""
        for op in planted.ops:
            found = {level: self._catch(planted, bench(self._check(planted, op), level)) for level in LEVELS}
            if changed := any(changed for changed, _ in found.values()):
                break
        caught = {level: rules for level, (_, rules) in found.items()}
        return Faulty(planted.kind, planted.spec, op.name, planted.held_out, changed, caught)

    def _catch(self, planted: Planted, bench: Bench) -> tuple[bool, list[str]]:
        try:
            with self._planted(planted):
                return bench.catch()
        except WorkerLost:
            return True, list(OP_RULES)

    def _check(self, planted: Planted, op: Op) -> OpCheck:
        return OpCheck(name=op.name, target=Target(self._sim, "eager", planted.dtype), op=op, variant=planted.variant)

    @contextlib.contextmanager
    def _planted(self, planted: Planted) -> Iterator[None]:
        plant = partial(self._lab.worker(self._sim).call, "parity.worker.planting:plant", library=LIBRARY)
        with self._lab.case():
            plant(faults=planted.spec)
            try:
                yield
            finally:
                plant(faults="")


def _label(check: OpCheck) -> str:
    return "-".join(filter(None, [check.name, check.variant, check.target.precision]))
