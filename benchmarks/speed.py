"""Each speed and memory target, as a ratio to a baseline that is measured in the same run. Use an idle machine."""

import argparse
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.checks.base import execute
from parity.checks.ops import answers, trial
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.runner.lab import Lab
from parity.runner.process import WorkerCrash
from parity.settings import Settings

HERE = Path(__file__).parent
PYTHON = sys.executable
RUN = [PYTHON, "-m", "parity", "run", "-q", "--parity-device=sim"]


def measured(command, times=1, **env):
    """The least seconds of some runs, and the peak megabytes of the whole process tree, counting shared pages once."""
    seconds, peak = [], 0
    for _ in range(times):
        began = time.perf_counter()
        process = psutil.Popen(command, env={**os.environ, **env}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                process.wait(0.5)
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(True)]))
        assert not process.returncode, command
        seconds.append(time.perf_counter() - began)
    return min(seconds), peak / 2**20


def row(work, ours, baseline, target, unit="s"):
    print(f"| {work} | {ours:.3g} {unit} | {baseline:.3g} {unit} | {ours / baseline:.2f}× | {target} |", flush=True)


def one_op(_):
    ours = measured([*RUN, "--parity-op=tanh"], 3)[0]
    row("one op, the whole command", ours, measured([PYTHON, "-c", "import paddle"], 3)[0], "3×")


def sweep_arguments(every):
    """Eager checks in the three dtypes that accelerators are used in."""
    names = [name for name in list(catalogue())[::every] if name not in ("nll_loss", "ctc_loss")]  # they can crash
    settings = Settings(ops=tuple(names), modes=("eager",), precisions=("float32", "float16", "bfloat16"))
    return settings, [f"--parity-op={','.join(names)}", "--parity-mode=eager", "--parity-dtype=fp32,fp16,bf16"]


def plain_cases(settings):
    def packed(op, sample):
        def as_paddle(array):
            return (
                Array(array.data.view("uint16"), array.grad, array.layout) if array.data.dtype == "bfloat16" else array
            )

        return answers.packed(
            op, sample.with_arrays(as_paddle, upstream=sample.upstream and as_paddle(sample.upstream))
        )

    for check in plan_ops(Selection(settings, [sim()])):
        op, drawn = check.op, [each for each in check.samples(settings) if not each.empty]  # some of those crash
        function = dict(zip(("module", "name"), op.run.split(":"), strict=True)) if op.run else op.api
        yield function, [(packed(op, trial._in_float32(each)), packed(op, each)) for each in drawn]


def sweep(args):
    settings, arguments = sweep_arguments(args.every)
    with tempfile.TemporaryDirectory() as folder:
        cases = list(plain_cases(settings))
        Path(folder, "cases").write_bytes(pickle.dumps(cases))
        plain = [
            PYTHON,
            "-m",
            "pytest",
            "-q",
            "-c",
            os.devnull,
            "-p",
            "no:cacheprovider",
            HERE / "baselines/plain_ops.py",
        ]
        baseline = measured(plain, PLAIN_CASES=f"{folder}/cases", **sim().env)[0]
        serial = measured([*RUN, *arguments])[0]
        row(f"a sweep of {len(cases)} op checks, truths computed", serial, baseline, "3×")
        measured([PYTHON, "-m", "parity", "record", f"{folder}/bundle", *arguments])
        row("the same, from a bundle", measured([*RUN, f"--parity-bundle={folder}/bundle"])[0], baseline, "1×")
    row("the same with `-n 2`, against serial", measured([*RUN, *arguments, "-n2"])[0], serial, "0.63×")


def crashes(_):
    count = 40
    with Lab() as lab:
        worker = lab.worker(sim())
        worker.ready()
        began = time.perf_counter()
        for _ in range(count):
            with contextlib.suppress(WorkerCrash):
                worker.call("os:abort")
            assert worker.call("parity.worker.health:computes", kernel="add")
        ours = (time.perf_counter() - began) / count
    fresh = [PYTHON, "-c", "import paddle; paddle.ones([3]) + 1"]
    row("a crash and the next case, against a new process", ours, measured(fresh, 3, **sim().env)[0], "0.05×")


def training(_):
    ours = measured([*RUN, "parity/suite/test_training.py::test_training[conv_softmax-sim-eager-float32]"], 2)[0]
    baseline = measured([PYTHON, HERE / "baselines/plain_training.py"], 2, **sim().env)[0]
    row("`conv_softmax` with resume, the whole command", ours, baseline, "2×")


def scaling(args):
    (time_1, peak_1), (time_10, peak_10) = (measured([*RUN, *sweep_arguments(args.every * k)[1]]) for k in (10, 1))
    row("ten times the ops: time", time_10, time_1, "11×")
    row("ten times the ops: peak memory", peak_10, peak_1, "1.5×", "MB")


def large(_):
    size = 25_000_000
    small, whole = (measured([PYTHON, __file__, f"--judge={elements}"])[1] for elements in (10, size))
    row("judging `tanh` of 25 million float32, against their bytes", whole - small, 4 * size / 2**20, "12×", "MB")


def judge_tanh(elements):
    data = np.random.default_rng(0).standard_normal(elements, np.float32)
    given = (Sample("large", "float32", (Array(data),)),)
    with Lab() as lab:
        check = OpCheck(name="tanh", op=catalogue()["tanh"], target=Target(sim(), "eager", "float32"), given=given)
        assert execute(check, lab).verdict == "pass"
        time.sleep(1)  # so that the small run is sampled too


def main():
    parts = {part.__name__: part for part in (one_op, sweep, crashes, training, scaling, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--every", type=int, default=1, help="sweep every N-th op of the catalogue")
    parser.add_argument("--judge", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.judge:
        return judge_tanh(args.judge)
    print("| Work | Ours | Baseline | Ratio | Target, at most |\n|---|---|---|---|---|")
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
