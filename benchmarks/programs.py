"""Generated programs.

`cost` times the default set on each backend against an import of Paddle. `chains` plants each fault that only a chain
shows, and counts those that the default set catches. `listed` searches the CPU with no bug listed but those that it has
met so far, and says how many programs it took to meet each.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace

from measuring import seconds

from parity.backends.cpu import cpu
from parity.backends.sim.backend import sim
from parity.backends.sim.faults import CHAINS
from parity.checks.base import execute
from parity.checks.programs.plan import plan_programs
from parity.checks.selection import Selection
from parity.known.entries import Known, paddle_bugs
from parity.runner.pool import WorkerPool
from parity.settings import Settings

_SUITE = "parity/suite/test_programs.py"


def cost(_):
    baseline = seconds([sys.executable, "-c", "import paddle"], 3)
    for backend in ("cpu", "sim"):
        taken = seconds([sys.executable, "-m", "parity", "run", _SUITE, "-m", backend], 2)
        print(f"{backend}: {taken:.1f} s, {taken / baseline:.1f} imports of Paddle (at most 10)")


def chains(seed):
    caught = Counter()
    with WorkerPool(Settings(seed=seed)) as pool:
        for kind in CHAINS:
            for kernel in sorted(kind.kernels):
                backend = sim(faults=kind.spec(kernel, "float32"))
                results = (execute(check, pool) for check in plan_programs(Selection(pool.settings, [backend])))
                failed = next((result for result in results if result.verdict.failed), None)
                pool.worker(backend).close()
                caught[bool(failed)] += 1
                print(kind.name, kernel, f"{failed.id}: {failed.faults[0].sample}" if failed else "MISSED", flush=True)
    print(f"{caught[True]} of {caught.total()} caught")


def listed(seed):
    of_ops = [entry for entry in paddle_bugs() if "program" not in entry.patterns.get("kind", ())]
    unmet, met, programs = [entry for entry in paddle_bugs() if entry not in of_ops], [], 0
    for turn in range(seed, seed + 4):
        with WorkerPool(Settings(seed=turn)) as pool:
            for check in plan_programs(Selection(pool.settings, [cpu(pool.settings)])):
                result = execute(replace(check, bugs=Known([*of_ops, *met])), pool)
                programs += result.details["programs"]["right"] + len(result.details["shrunk"])
                for entry in [entry for entry in unmet if entry.concerns(result.subject)]:
                    if any(entry.covers(mismatch, "fail") for mismatch in result.mismatches):
                        unmet.remove(entry)
                        met.append(entry)
                        print(f"after {programs} programs: {entry.reason}", flush=True)
    print(f"{len(met)} met in {programs} programs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "chains", "listed"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    globals()[args.what](args.seed)
