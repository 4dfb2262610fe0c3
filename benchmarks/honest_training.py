"""False alarms: train the honest software device on many seeds, in every precision, and count the verdicts."""

from __future__ import annotations

import argparse
import collections
import sys

from parity.backends.sim.backend import sim
from parity.checks.base import execute
from parity.checks.selection import Selection
from parity.checks.training.plan import plan_training
from parity.runner.pool import WorkerPool
from parity.settings import Settings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["conv_softmax", "lenet"])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--mode", default="eager")
    arguments = parser.parse_args()
    verdicts: collections.Counter[tuple[str, str]] = collections.Counter()
    with WorkerPool() as pool:
        for seed in range(arguments.seeds):
            pool.settings = Settings(seed=seed, modes=(arguments.mode,))
            for check in plan_training(Selection(pool.settings, [sim()])):
                if check.name in arguments.workloads:
                    result = execute(check, pool)
                    verdicts[check.name, result.verdict.value] += 1
                    if result.verdict != "pass":
                        print(f"seed {seed}, {result.id}: {result.describe()}", flush=True)
            print(f"{seed + 1} of {arguments.seeds} seeds done", file=sys.stderr, flush=True)
    for (name, verdict), count in sorted(verdicts.items()):
        print(f"{name:14}{verdict:14}{count}")
    return int(not verdicts or any(verdict != "pass" for _, verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
