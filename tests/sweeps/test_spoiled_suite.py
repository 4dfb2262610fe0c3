"""Each kernel that the shipped suite launches is garbled in turn, and some check must then fail.

The kernels are read from sim's own log, so the suite's view of what it launched plays no part.
"""

import contextlib
import functools
import zlib
from collections import defaultdict
from dataclasses import replace

import pytest

from parity.backends.cpu import REFERENCE
from parity.backends.sim.backend import sim
from parity.bundles.folder import write
from parity.bundles.recording import record
from parity.bundles.replay import RecordedCheck
from parity.cases.ops import most_direct
from parity.checks.base import execute
from parity.checks.inference.plan import plan_inference
from parity.checks.layers import plan_layers
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.checks.training.plan import plan_resume, plan_training
from parity.runner.pool import WorkerPool
from parity.settings import Settings
from parity.verdict.exit import Run, Status, exit_status

PARTS = {"smoke": 4, "bundle": 4, "quick": 16, "full": 256}  # so that the whole sweep can be shared out and resumed
SAMPLED = 6  # checks of each entry point
MOST_TRIES = 12  # checks for one kernel
EXCEPTIONS = {
    "empty": "it only allocates, so any values are right",
    "empty_like": "it only allocates, so any values are right",
}
caught = defaultdict(set)  # the kernels that earlier parts have dealt with, by entry point


def pytest_generate_tests(metafunc):
    whole = metafunc.config.option.whole
    parts = [(entry, part) for entry, count in PARTS.items() for part in (range(count) if whole else [None])]
    metafunc.parametrize(("entry", "part"), parts)


@functools.cache
def planned(settings):
    with WorkerPool(settings) as pool:
        selection = Selection(settings, [sim()], {sim(): pool.facts(sim()).kernels})
    plans = [plan_ops] if settings.bundle else [plan_ops, plan_layers, plan_training, plan_resume, plan_inference]
    return [check for plan in plans for check in plan(selection)]


class Suite:
    """Runs the checks of one level as `parity run -m sim` does, or from a bundle."""

    def __init__(self, entry, folder, pools):
        self.folder, self.log = folder, folder / "launches"
        self.pool = pools.enter_context(WorkerPool(Settings(level="smoke" if entry == "bundle" else entry)))
        self.board = entry == "bundle" and pools.enter_context(
            WorkerPool(replace(self.pool.settings, bundle=folder / "bundle"))
        )
        self.checks = planned(replace(self.pool.settings, bundle=bool(self.board)))

    def run(self, check, **environment):
        pool, device = self.board or self.pool, replace(sim(), late_env=environment)
        check = replace(check, target=replace(check.target, backend=device))
        if self.board:
            paddle = self.pool.facts(REFERENCE).paddle_version
            bundle = write(self.folder / "bundle", self.pool.settings, paddle, [(check, record(check, self.pool))])
            check = RecordedCheck(**vars(check), bundle=bundle)
        return execute(check, pool)

    def launched_by(self, check):
        """The result on the honest device, and the kernels that it launched."""
        self.log.write_text("")
        result = self.run(check, PARITY_SIM_LOG=str(self.log))
        with self.log.open() as lines:
            return result, {line.split()[0] for line in set(lines)}

    def fails_if_garbled(self, kernel, launchers):
        """One failure makes a run's status 1, so only the likeliest checks are tried."""
        own = [check for check in self.checks if check.kind == "op" and kernel in check.kernels]
        own.sort(key=lambda check: most_direct(kernel, check.target.precision) is not check.op)
        try:
            tries = [*own[:MOST_TRIES], *launchers[:MOST_TRIES]]
            results = (self.run(check, PARITY_SIM_FAULTS=f"{kernel}:garbled") for check in tries)
            return any(exit_status(Run([result])).status == Status.FAILED for result in results)
        finally:
            device = replace(sim(), late_env={"PARITY_SIM_FAULTS": f"{kernel}:garbled"})
            (self.board or self.pool).worker(device).close()
            (self.board or self.pool).beside(device).close()


def sampled(checks, entry):
    """By their ids, so that a new check hardly moves the sample. At `full` a model or a giant tensor takes minutes."""
    brief = [check for check in checks if entry != "full" or (check.kind == "op" and not check.op.giant)]
    return sorted(brief, key=lambda check: zlib.crc32(check.id.encode()))[:SAMPLED]


@pytest.mark.slow
def test_a_garbled_kernel_fails_the_suite(entry, part, tmp_path):
    with contextlib.ExitStack() as pools:
        suite, launchers, false_alarms = Suite(entry, tmp_path, pools), defaultdict(list), []
        size = -(-len(suite.checks) // PARTS[entry])
        checks = sampled(suite.checks, entry) if part is None else suite.checks[part * size :][:size]
        for check in checks:
            result, kernels = suite.launched_by(check)
            false_alarms += [f"{check.id}: {result.describe()}"] if result.verdict.failed else []
            for kernel in kernels - caught[entry] - EXCEPTIONS.keys() if not result.verdict.failed else ():
                launchers[kernel].append(check)
        missed = [kernel for kernel in sorted(launchers) if not suite.fails_if_garbled(kernel, launchers[kernel])]
    caught[entry] |= launchers.keys() - set(missed)
    print(f"{entry}: {len(checks)} checks; missed {missed}; garbled", *sorted(launchers))
    assert caught[entry] and (false_alarms, missed) == ([], [])
