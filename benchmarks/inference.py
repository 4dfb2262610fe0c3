"""`parity infer` on exports of your own, each given as MODEL=SHAPE.

`speed` holds it against a plain script. `faults` plants faults in the kernels that they launch, one at a time.
"""

import argparse
import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from measuring import seconds

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.backends.sim.faults import KINDS
from parity.cases.inference import Deployment
from parity.checks.base import execute
from parity.checks.inference.check import InferenceCheck, InferenceTrial
from parity.checks.inference.files import export_at, inputs_named
from parity.diagnose.doctor import Doctor
from parity.runner.pool import WorkerPool
from parity.selftest.population import plantable


def speed(model, shape):
    export, plain = export_at(Path(model)), Path(__file__).with_name("baselines") / "plain_predictor.py"
    baseline = seconds([sys.executable, plain, export.program, export.weights, shape], 2, **sim().env)
    ours = seconds([sys.executable, "-m", "parity", "infer", model, "--device=sim", f"--input={shape}"], 2)
    print(f"{Path(model).name}: {ours:.1f} s against {baseline:.1f} s, {ours / baseline:.1f}x")


def on_sim(check, faults):
    return replace(check, target=Target(sim(faults=faults), "static", "float32"))


def outputs(check, pool):
    """Of the predictor alone, to tell a fault that changes nothing in this model."""
    prediction = InferenceTrial(check, pool).predict(optimise=False)
    return (
        None
        if prediction.error
        else b"".join(np.asarray(output).tobytes() for call in prediction.outputs for output in call)
    )


def faults(models, count, seed):
    draws, total = random.Random(seed), Counter()
    with WorkerPool() as pool:
        honest = []
        for model, shape in models:
            deployment = Deployment(export_at(Path(model)), list(inputs_named(shape)))
            check = InferenceCheck(
                name=Path(model).name, target=Target(sim(faults=""), "static", "float32"), deployment=deployment
            )
            launched = {
                kernel: ["float32"]
                for kernel, dtypes in execute(check, pool).placement.device.items()
                if "float32" in dtypes
            }
            candidates = [planted for planted in plantable(launched) if not KINDS[planted.kind].honest]
            honest.append((check, outputs(check, pool), candidates))
        while total["faulty"] < count:
            check, right, candidates = draws.choice(honest)
            kind = draws.choice(sorted({candidate.kind for candidate in candidates}))
            planted = draws.choice([candidate for candidate in candidates if candidate.kind == kind])
            candidates.remove(planted)
            faulty = on_sim(check, planted.spec)
            if outputs(faulty, pool) == right:
                total.update(unchanged=1)
                continue
            result = Doctor(pool).diagnose(faulty, execute(faulty, pool))
            named = result.verdict.failed and result.kernel == planted.kernel
            total.update(faulty=1, caught=result.verdict.failed, named=named)
            print(
                check.name,
                planted.spec,
                result.verdict,
                result.kernel,
                result.cause,
                "" if named else "MISSED",
                flush=True,
            )
            pool.worker(faulty.target).close()
    print(dict(total))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "faults"])
    parser.add_argument("models", nargs="+", type=lambda text: text.rsplit("=", 1), metavar="MODEL=SHAPE")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.what == "faults":
        return faults(args.models, args.count, args.seed)
    for model, shape in args.models:
        speed(model, shape)


if __name__ == "__main__":
    main()
