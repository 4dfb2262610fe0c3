"""Each speed and memory target, as a ratio to a baseline that is measured in the same run. Use an idle machine."""

import argparse
import compileall
import contextlib
import os
import pickle
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from measuring import peak_megabytes, seconds

import parity
from parity.backends.base import Target
from parity.backends.sim.backend import sim
from parity.cache import cache_dir
from parity.calls.answers import packed
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.checks.training.plan import plan_training
from parity.report.document import Report
from parity.runner.pool import WorkerPool
from parity.runner.process import WorkerCrash
from parity.settings import Settings

HERE = Path(__file__).parent
PYTHON = sys.executable
IMPORT = [PYTHON, "-c", "import paddle"]
RUN = [PYTHON, "-m", "parity", "run", "-q", "--parity-device=sim"]


def row(work, ours, baseline, target, unit="s"):
    print(f"| {work} | {ours:.4g} {unit} | {baseline:.4g} {unit} | {ours / baseline:.2f}× | {target} |", flush=True)


def cold(command):
    shutil.rmtree(cache_dir() / "truths", ignore_errors=True)
    return seconds(command)


def one_op(_):
    ours = seconds([*RUN, "--parity-op=tanh"], 3)
    row("one op, the whole command", ours, seconds(IMPORT, 3), "3×")


def devices(_):
    ours = seconds([PYTHON, "-m", "parity", "devices"], 3)
    row("`parity devices`", ours, seconds(IMPORT, 3), "3×")


def in_imports(work, command, target, runs=3, **env):
    """A machine has fast and slow spells. So each run is set against the median of the imports just around it."""
    cold_time, imports, pairs = seconds(command, **env), [seconds(IMPORT) for _ in range(3)], []
    for _ in range(runs):
        warm = seconds(command, **env)
        imports += [seconds(IMPORT) for _ in range(3)]
        pairs.append((warm, statistics.median(imports[-6:])))
    pairs.sort(key=lambda pair: pair[0] / pair[1])
    row(f"{work}, caches warm", *pairs[runs // 2], target)
    row(f"the same, the worst of {runs}", *pairs[-1], "")
    row("the same, with the caches as they were", cold_time, statistics.median(imports), "")


def smoke(_):
    in_imports("the smoke level", [*RUN[:-1], "--parity-level=smoke"], "25×")


def smoke_on_sim(_):
    """With `sim` named, every one of its kernels runs in every dtype, as when the selftest counts what is caught."""
    in_imports("the smoke level on `sim`", [*RUN, "--parity-level=smoke"], "25×")


def default(_):
    in_imports("`parity run`", RUN[:-1], "120×", runs=1)


def collectives(_):
    in_imports("the collectives on two cards", [*RUN, "-m", "collective"], "20×", PARITY_SIM_DEVICES="2")


def sweep(args):
    """All that `--parity-device sim -m op` runs in eager mode, or every N-th op of it."""
    checks = [check for check in plan_ops(Selection(Settings(), [sim()])) if check.target.mode == "eager"]
    chosen = set(list(catalogue())[:: args.every])
    checks = [check for check in checks if check.name in chosen]
    with tempfile.TemporaryDirectory() as folder:
        command = only(checks, folder)
        first, warm = cold([*command, f"--parity-report={folder}/report"]), seconds(command)
        write_plain_cases(checks, Report.load(Path(folder, "report")).results, folder)
        plain = [PYTHON, "-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider", "-p", "no:parity"]
        baseline = seconds([*plain, HERE / "baselines/plain_ops.py"], PLAIN_CASES=folder, **sim().env)
        row(f"a sweep of {len(checks)} op checks, caches warm", warm, baseline, "1.2×")
        row("the same, caches cold, with a report", first, baseline, "3×")
        row("`-n 2` against serial, caches warm", seconds([*command, "-n2"]), warm, "0.63×")


def only(checks, folder):
    """The command that runs these op checks."""
    Path(folder, "chosen").write_text("\n".join(check.id for check in checks))
    os.environ.update(CHOSEN=f"{folder}/chosen", PYTHONPATH=os.pathsep.join([str(HERE), *sys.path[1:]]))
    return [*RUN, "-m", "op", "-p", "chosen"]


def write_plain_cases(checks, results, folder):
    """Without the calls that a plain file would have to skip: on them the CPU is wrong, and may wreck its process."""
    for number, (check, result) in enumerate(zip(checks, results, strict=True)):
        wrong = {mismatch.sample for mismatch in result.mismatches}
        safe = (sample for sample in check.samples(Settings()) if not sample.empty and not sample.not_on_cpu)
        drawn = [sample for sample in safe if sample.name not in wrong]
        drawn = drawn if result.verdict.ran else []  # A sparse op that falls back would crash it.
        op = check.op
        function = dict(zip(("module", "name"), op.run.split(":"), strict=True)) if op.run else op.api
        pairs = [
            (packed(op, converted(sample, in_float32)), packed(op, converted(sample, for_paddle))) for sample in drawn
        ]
        Path(folder, f"{number}.case").write_bytes(pickle.dumps((function, pairs)))


def converted(sample, convert):
    def array(original):
        return replace(original, data=convert(original.data))

    return sample.with_arrays(array, upstream=sample.upstream and array(sample.upstream))


def in_float32(data):
    return data.astype(np.float32) if data.dtype.name in ("float16", "bfloat16") else data


def for_paddle(data):
    return data.view("uint16") if data.dtype.name == "bfloat16" else data


def crashes(_):
    count = 40
    with WorkerPool() as pool:
        worker = pool.worker(sim())
        worker.ready()
        began = time.perf_counter()
        for _ in range(count):
            with contextlib.suppress(WorkerCrash):
                worker.call("os:abort")
            assert worker.call("parity.worker.health:computes", kernel="add")
        ours = (time.perf_counter() - began) / count
    fresh = [PYTHON, "-c", "import paddle; paddle.ones([3]) + 1"]
    row("a crash and the next case, against a new process", ours, seconds(fresh, 3, **sim().env), "0.05×")


def training(_):
    command = [*RUN, "parity/suite/test_training.py::test_training[conv_softmax-sim-eager-float32]"]
    first, warm = cold(command), seconds(command, 3)
    baseline = seconds([PYTHON, HERE / "baselines/plain_training.py"], 3, **sim().env)
    row("`conv_softmax` with resume, the whole command, caches warm", warm, baseline, "2×")
    row("the same, caches cold", first, baseline, "")


def cases(args):
    checks = [check for check in plan_ops(Selection(Settings(), [sim()])) if check.target.mode == "eager"]
    with tempfile.TemporaryDirectory() as folder:
        tenfold("the op checks", lambda times: cold(only(checks[:: 30 * args.every // times], folder)), 0.5)


def steps(_):
    checks = plan_training(Selection(Settings(modes=("eager",), precisions=("float32",)), [sim()]))
    for check in (check for check in checks if check.name in ("conv_softmax", "lenet") and not check.variant):

        def train(times, check=check):
            shutil.rmtree(cache_dir() / "truths", ignore_errors=True)
            passes(replace(check, workload=replace(check.workload, steps=times * check.workload.steps)))

        tenfold(f"the steps of `{check.name}`", train, 0.25)


def tenfold(what, work, every):
    found = []
    for times in (1, 10):
        began = time.perf_counter()
        found.append((peak_megabytes(partial(work, times), every), time.perf_counter() - began))
    (peak_1, time_1), (peak_10, time_10) = found
    row(f"ten times {what}: time", time_10, time_1, "11×")
    row(f"ten times {what}: peak memory", peak_10, peak_1, "1.5×", "MB")


def large(_):
    images, channels = (100, 16, 125, 125), (16,)
    calls = {
        **{name: ([(5000, 5000)], {}) for name in ("tanh", "softmax", "sum")},
        "conv2d": ([images, (16, 16, 3, 3)], {"padding": 1}),
        "layer_norm": ([(5000, 5000)], {"normalized_shape": [5000]}),
        "batch_norm": ([images, *[channels] * 4], {"training": True}),
    }
    idle = peak_megabytes(partial(judge, "tanh", [(3, 3)], {}))
    for name, (shapes, attributes) in calls.items():
        peak, own = peak_megabytes(partial(judge, name, shapes, attributes)), 4 * np.prod(shapes[0]) / 2**20
        row(f"judging `{name}` of 25 million float32, against their bytes", peak - idle, own, "12×", "MB")


def judge(name, shapes, attributes):
    arrays = (Array(np.random.default_rng(0).standard_normal(shape, np.float32)) for shape in shapes)
    given = (Sample("large", "float32", tuple(arrays), attributes),)
    passes(OpCheck(name=name, op=catalogue()[name], target=Target(sim(), "eager", "float32"), given=given))


def passes(check):
    with WorkerPool() as pool:
        result = execute(check, pool)
        assert result.verdict == "pass", result.describe()


def main():
    timed = (one_op, devices, smoke, smoke_on_sim, default, collectives, sweep, crashes, training)
    parts = {part.__name__: part for part in (*timed, cases, steps, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--every", type=int, default=1, help="take every N-th op of the catalogue")
    args = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the parity command does, and so for the baselines too
    compileall.compile_dir(Path(parity.__file__).parent, quiet=1)  # as an install does, and has done for Paddle
    print("| Work | Ours | Baseline | Ratio | Target, at most |\n|---|---|---|---|---|")
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
