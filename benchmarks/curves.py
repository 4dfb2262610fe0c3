"""How often `parity curves` raises a false alarm, and finds a drift, on training runs on sim."""

import argparse
import sys
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
from measuring import seconds

from parity.backends.sim.backend import sim
from parity.backends.sim.faults import KINDS
from parity.curves.noise import compare
from parity.selftest.training import ORDERS

SCRIPT = Path(__file__).with_name("baselines") / "loss_curves.py"
KERNELS = ("matmul", "matmul_grad", "conv2d", "conv2d_grad", "mean", "sum", "tanh", "gelu")
FAULTS = (
    "matmul:scale,factor=1.05",
    "adam:bias_correction;momentum:attribute,name=mu,value=0.8",
    "cross_entropy_with_softmax:scale,output=loss,factor=1.01",
)
DRIFT, AGREEMENT = 0.01, 0.003


def trained(folder, faults, seeds):
    """The losses of each run, by its name. They are kept in the folder."""
    file = folder / f"{faults[:60]} {seeds}.npz"
    if not file.exists():
        seconds([sys.executable, SCRIPT, file, *map(str, seeds)], **sim().env, PARITY_SIM_FAULTS=faults)
    return dict(np.load(file))


def honest_variant(order):
    kinds = (KINDS[order], KINDS["ulp"])
    return ";".join(f"{kernel}:{kind.name}" for kind in kinds for kernel in KERNELS if kind.applies(kernel, "float32"))


def rows_of(name, runs, faulty, count):
    """Yields each trial's row of the table, and its comparison. A drift counts where the references agree closely."""
    for chosen in combinations(range(len(runs)), count):
        references = np.array([runs[i] for i in chosen])
        for run in (run for i, run in enumerate(runs) if i not in chosen):
            yield from ((row, compare(run, references, 0.0, None)) for row in ("honest", f"honest, {name.split()[0]}"))
            found = compare(run * (1 + DRIFT * np.clip(np.linspace(-1, 2, len(run)), 0, 1)), references, 0.0, None)
            yield from [("with a drift added", found)] * (found.agreement <= AGREEMENT)
        for found in (compare(run, references, 0.0, None) for run in faulty):
            drift = np.max(np.abs(found.means.run / found.means.centre - 1))
            yield from [("with a planted fault", found)] * bool(drift >= DRIFT * 0.999 and found.agreement <= AGREEMENT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs are kept")
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    honest = [trained(args.folder, faults, args.seeds) for faults in ("", *map(honest_variant, ORDERS))]
    faulty = [trained(args.folder, faults, args.seeds) for faults in FAULTS]
    for count in (2, 3):
        answers = defaultdict(Counter)
        for name in honest[0]:
            runs = list({variant[name].tobytes(): variant[name] for variant in honest}.values())
            for row, found in rows_of(name, runs, [variant[name] for variant in faulty], count):
                answers[row]["undecided" if found.may_be_a_burst else "outside" if found.departure else "within"] += 1
        print(f"against {count} references:")
        for row, counts in sorted(answers.items()):
            print(f"  {row}: {counts.total()} trials, {counts['outside']} outside, {counts['undecided']} undecided")


if __name__ == "__main__":
    main()
