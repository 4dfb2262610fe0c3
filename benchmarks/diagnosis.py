"""How often the diagnosis is right, on faults planted in sim: `causes` for op checks, `kernels` for training runs."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.backends.sim.faults import KINDS
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.checks.selection import Selection
from parity.checks.training.plan import plan_training
from parity.diagnose.doctor import Doctor
from parity.judge.causes import CAUSES, UNKNOWN
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError, WorkerLost
from parity.selftest.population import drawn, faulty_kernels, plantable
from parity.selftest.split import lot
from parity.settings import Settings


def diagnosed(pool, check, faults):
    """None if the check does not catch the fault."""
    check = replace(check, target=replace(check.target, backend=sim(faults=faults)))
    result = execute(check, pool)
    result = Doctor(pool).diagnose(check, result) if result.verdict.failed else None
    pool.worker(check.target).close()
    return result


def reproduces(pool, result, faults):
    """Whether its script fails on the faulty device and passes on the honest one."""
    if not (script := result.diagnosis.get("script")):
        return "no script"
    statuses = []
    for planted in (faults, ""):
        with pool.case(), pool.fresh(sim(faults=planted), {"PYTHONPATH": str(Path(__file__).parent)}) as worker:
            try:
                statuses.append(worker.call("scripts:status", text=script))
            except (RemoteError, WorkerLost) as error:
                statuses.append(1 if planted else str(error)[:200])
    return "script tells" if statuses == [1, 0] else f"SCRIPT GIVES {statuses}"


def causes(pool, args):
    for planted in drawn(faulty_kernels(pool.facts(sim()).kernels), args.count, args.seed):
        if args.kind and planted.kind not in args.kind:
            continue
        op = planted.ops[0]
        check = OpCheck(name=op.name, op=op, variant=planted.variant, target=Target(sim(), "eager", planted.dtype))
        if result := diagnosed(pool, check, planted.spec):
            right = CAUSES.get(planted.cause, UNKNOWN)
            outcome = "right" if result.cause == right else "unknown" if result.cause in (UNKNOWN, None) else "WRONG"
            yield (
                planted.spec,
                result,
                [f"cause {outcome}" + " (it has none of the named causes)" * (not planted.cause)],
            )


def kernels(pool, args):
    checks = plan_training(Selection(replace(pool.settings, modes=()), [sim()]))
    checks = [check for check in checks if "ranks" not in check.workload.options]
    checks = [replace(check, workload=replace(check.workload, steps=3, resume_at=None)) for check in checks]
    launched, found = {}, 0
    for turn in range(10 * args.count):
        check = min(checks, key=lambda check: lot(args.seed, turn, check.id))
        if check.id not in launched:
            launched[check.id] = list(plantable(execute(check, pool).placement.device))
        faults = [planted for planted in launched[check.id] if not KINDS[planted.kind].honest]
        planted = min(faults, key=lambda planted: lot(args.seed, turn, planted.spec))
        if result := diagnosed(pool, check, planted.spec):
            yield planted.spec, result, ["kernel named first" if result.kernel == planted.kernel else "ANOTHER KERNEL"]
            found += 1
        if found == args.count:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["causes", "kernels"])
    parser.add_argument("--count", type=int, default=8, help="faults of each kind for causes; in all for kernels")
    parser.add_argument("--kind", action="append")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tally = Counter()
    with WorkerPool(Settings()) as pool:
        for faults, result, marks in {"causes": causes, "kernels": kernels}[args.what](pool, args):
            marks.append(reproduces(pool, result, faults))
            tally.update(["caught", *marks])
            print(f"{faults} in {result.title}: {result.kernel}, {result.cause}: {marks} {result.notes}", flush=True)
    for mark, count in sorted(tally.items()):
        print(f"{count:5} {count / tally['caught']:7.1%}  {mark}")


if __name__ == "__main__":
    main()
