"""Peak memory of a training check at ten times its usual number of steps, as a ratio to the usual."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import psutil

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.training import Workload
from parity.cases.workloads import catalogue
from parity.checks.base import execute
from parity.checks.training.check import TrainingCheck
from parity.runner.lab import Lab
from parity.settings import Settings

LIMIT = 1.05


def peak_megabytes(workload: Workload) -> float:
    """Of this process and all its workers together, counting shared pages once."""
    check = TrainingCheck(kind="train", name=workload.name, target=Target(sim(), "eager", "float32"), workload=workload)
    host, peak = psutil.Process(), 0
    with Lab() as lab, ThreadPoolExecutor(1) as pool:
        result = pool.submit(execute, check, lab)
        while wait([result], timeout=0.05).not_done:
            peak = max(peak, sum(map(_bytes, [host, *host.children(recursive=True)])))
    assert result.result().verdict == "pass", result.result().describe()
    return peak / 2**20


def _bytes(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.Error:  # it has just ended
        return 0


def main() -> int:
    workloads = {entry.workload.name: entry.workload for entry in catalogue(Settings()) if not entry.variant}
    ratios = []
    for name in ("conv_softmax", "lenet", "transformer"):
        usual = workloads[name]
        short, long = peak_megabytes(usual), peak_megabytes(replace(usual, steps=10 * usual.steps))
        ratios.append(long / short)
        print(f"{name:14}{usual.steps:5} steps {short:5.0f} MB   ten times as many {long:5.0f} MB   ×{ratios[-1]:.2f}")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
