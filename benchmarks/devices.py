"""Whole runs on seeded sim devices that lack half their kernels.

`honest` counts the alarms on devices with no fault. `faulty` plants several faults and a trait or two in each, and
holds the findings against them. `processes` counts those of a default run on a plug-in that cannot be forked.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.backends.sim.faults import KINDS
from parity.checks.base import execute
from parity.diagnose.locate import direct_checks
from parity.families import HELPERS
from parity.runner.pool import WorkerPool
from parity.settings import Settings

# What is planted in every kernel that computes, and the declaration that a finding should name.
TRAITS = {
    "*:flush_subnormals": "flush_to_zero",
    "*:narrow": "narrow_int64",
    "batch_norm:unbiased_variance": "unbiased_variance",
    "tf32": "tf32",
}
PRODUCTS = re.compile(r"(matmul|bmm|mv|multi_dot|(depthwise_)?conv)")  # those whose inputs are all operands
OF_HELPERS = ("raise", "crash", "scale")
OF_THE_PROCESS = ("sticky", "crash", "raise", "overrun", "unwritten")


def left_out(kernels, draws):
    """Half of them, each with its gradient. Only the transfers always stay."""
    forward = sorted({name.removesuffix("_grad") for name in kernels} - {"memcpy_d2h", "memcpy_h2d"})
    chosen = draws.sample(
        [name for name in forward if not name.endswith(("_raw", "_infer", "_xshape"))], len(forward) // 2
    )
    return sorted(name for kernel in chosen for name in (kernel, f"{kernel}_grad") if name in kernels)


def shows(pool, without, kernel, fault):
    """Whether the fault, alone on that device, fails its kernel's own check. Many change nothing there.

    One that hangs is passed over, since each check that meets it would take the whole timeout.
    """
    device = sim(faults=fault, without=without)
    checks = direct_checks("add" if kernel == "strided_copy" else kernel, Target(device, "eager", "float32"))[:1]
    try:
        return any(execute(check, pool).verdict in ("fail", "crash") for check in checks)
    finally:
        pool.worker(device).close()


def faults_for(pool, without, kernels, draws):
    """Three to five, in as many kernels: one of the process, in half of the devices one in a helper, and the rest."""
    numeric = sorted(name for name, kind in KINDS.items() if kind.scored and not kind.honest and name != "tf32")
    asked_for = [(draws.choice(OF_THE_PROCESS), False)] + [(draws.choice(OF_HELPERS), True)] * draws.randrange(2)
    count, planted = draws.randint(3, 5), {}
    while len(planted) < count:
        name, in_helper = asked_for.pop() if asked_for else (draws.choice(numeric), False)
        kind = KINDS[name]
        places = HELPERS if in_helper else sorted(kind.kernels - set(HELPERS))
        places = [place for place in places if "float32" in kernels.get(place, ()) and place not in planted]
        for kernel in draws.sample(places, min(len(places), 5)) if "float32" in kind.dtypes else ():
            fault = kind.spec(kernel, "float32")
            if shows(pool, without, kernel, fault.replace("overrun", "crash")):
                planted[kernel] = fault
                break
    return planted


def traits_for(kernels, faults, draws):
    products = [
        kernel
        for kernel in sorted(KINDS["tf32"].kernels)
        if PRODUCTS.match(kernel) and "float32" in kernels.get(kernel, ())
    ]
    possible = [trait for trait in TRAITS if trait[0] == "*" or trait.partition(":")[0] in (*kernels, "tf32")]
    possible = [fault for fault in possible if fault.partition(":")[0] not in faults]  # sim may refuse the two together
    # What one op alone shows is that kernel's fault, and eager mode never launches `matmul_with_flatten`.
    if len({product.removesuffix("_grad") for product in products} - {"matmul_with_flatten"}) < 2:
        possible.remove("tf32")
    in_products = ";".join(f"{kernel}@float32:tf32" for kernel in products)
    chosen = draws.sample(possible, draws.randint(1, 2))
    chosen = chosen[:1] if all(spec[0] == "*" for spec in chosen) else chosen  # sim takes one such at a time
    return {TRAITS[trait]: in_products if trait == "tf32" else trait for trait in chosen}


def run(options, **switches):
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, **{f"PARITY_SIM_{name.upper()}": value for name, value in switches.items()}}
        command = [sys.executable, "-m", "parity", "run", "-m", "sim", f"--parity-report={folder}", *options]
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        return json.loads(Path(folder, "report.json").read_text())


def honest(pool, without, kernels, draws, options):
    report = run(options, without=without)
    verdicts = Counter(result["verdict"] for result in report["results"])
    alarms = [result for result in report["results"] if result["verdict"] in ("fail", "crash", "timeout", "error")]
    for alarm in alarms:
        print(
            "  ALARM",
            alarm["id"].partition("[")[2],
            alarm["message"][:300].partition("\n")[0],
            alarm["mismatches"][0]["kernel"],
        )
    print(f"  {dict(verdicts)}; findings: {[finding['title'] for finding in report['findings']]}; {report['errors']}")
    return Counter(checks=len(report["results"]), alarms=len(alarms))


def faulty(pool, without, kernels, draws, options):
    faults = faults_for(pool, without, kernels, draws)
    traits = traits_for(kernels, faults, draws)
    report = run(options, without=without, faults=";".join([*traits.values(), *faults.values()]))
    unfound, count = {**faults, **traits}, Counter(planted=len(faults) + len(traits))
    # A missing kernel is planted too, so a finding that names one is neither right nor wrong.
    for finding in (finding for finding in report["findings"] if finding["action"] != "register"):
        named = [
            planted for planted in unfound if planted == finding["kernel"] or planted in (finding["declaration"] or "")
        ]
        count.update(findings=1, right=bool(named))
        if named:
            del unfound[named[0]]
        else:
            print(
                "  FALSE",
                finding["title"],
                finding["cause"],
                [check_id.partition("[")[2] for check_id in finding["results"][:3]],
            )
    print(f"  planted {[*faults.values(), *traits]}; MISSED {list(unfound)}; {report['errors']}")
    return count


def processes(options):
    """Each worker that loads the plug-in keeps a file open, as a runtime does its card, and writes a line there."""
    with tempfile.TemporaryDirectory() as folder:
        starts = Path(folder, "starts")
        is_worker = "os.environ.get('CUSTOM_DEVICE_ROOT') and 'GLOG_vmodule' in os.environ"
        holding = f"import os\nif {is_worker}: card = open({str(starts)!r}, 'a'); print(file=card, flush=True)\n"
        Path(folder, "sitecustomize.py").write_text(holding)
        paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        env = {**os.environ, **sim(type="mydev").env, "PYTHONPATH": paths}
        subprocess.run([sys.executable, "-m", "parity", "run", "--parity-device=mydev", "-q", *options], env=env)
        print(f"{len(starts.read_text())} processes loaded the plug-in")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["honest", "faulty", "processes"])
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 5], metavar=("FIRST", "END"))
    args, options = parser.parse_known_args()  # the rest are for `parity run`
    if args.what == "processes":
        return processes(options)
    total = Counter()
    for seed in range(*args.seeds):
        print(f"seed {seed}", flush=True)
        draws = random.Random(f"{args.what} {seed}")
        with WorkerPool(Settings(timeout=10)) as pool:
            without = ",".join(left_out(pool.facts(sim()).kernels, draws))
            kernels = pool.facts(sim(without=without)).kernels
            total += {"honest": honest, "faulty": faulty}[args.what](pool, without, kernels, draws, options)
        print(f"  so far: {dict(total)}", flush=True)
    if args.what == "faulty":
        print(f"precision {total['right'] / total['findings']:.1%}, recall {total['right'] / total['planted']:.1%}")


if __name__ == "__main__":
    main()
