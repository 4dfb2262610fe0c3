"""What `parity watch` costs on sim: a whole run, a judged step, a step that is not watched, and the judge's memory."""

import argparse
import contextlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
from itertools import pairwise
from pathlib import Path

from measuring import peak_megabytes, seconds

from parity.backends.sim.backend import sim

SCRIPT = Path(__file__).with_name("baselines") / "plain_steps.py"
WATCH = [sys.executable, "-m", "parity", "watch"]
JUDGED, UNWATCHED = 3, 12
SETTLING = 6  # steps after the judged ones, in which the allocator is still finding its size


def step_seconds(times):
    return [end - start for start, end in pairwise(json.loads(times.read_text()))]


def steps(folder, size):
    """Recording and judging are timed apart and added, although a run does both at once."""
    times, env = folder / "times.json", sim().env
    script = [sys.executable, SCRIPT, "resnet18", str(JUDGED + SETTLING + UNWATCHED), str(size), times]
    seconds(script, **env)
    plain = statistics.median(step_seconds(times)[-UNWATCHED:])
    seconds([*WATCH, "--device=sim", f"--steps={JUDGED}", f"--record={folder / 'resnet18'}", "--", *script], **env)
    recorded, unwatched = step_seconds(times)[:JUDGED], statistics.median(step_seconds(times)[-UNWATCHED:])
    judging = seconds([*WATCH, f"--from={folder / 'resnet18'}"]) / JUDGED
    print(f"resnet18 at {size} pixels: a plain step takes {plain:.2f} s")
    recording = statistics.mean(recorded)
    print(f"  recorded: {recording / plain:.1f}x; and judged: {(recording + judging) / plain:.1f}x")
    print(f"  not watched: {unwatched / plain:.2f}x")


def whole_run(folder, size, steps):
    """The default watching, from the command's start to its end. Memory and disk are also given for a tenth of it."""

    def script(count):
        return [sys.executable, SCRIPT, "resnet18", str(count), str(size), folder / "times.json"]

    def watched(count):
        taken, disk, done = [], [0], threading.Event()

        def measure_disk():
            while not done.wait(0.2):
                with contextlib.suppress(OSError):  # a part has just been deleted
                    disk.append(sum(file.stat().st_size for file in folder.rglob("*.calls")))

        threading.Thread(target=measure_disk, daemon=True).start()
        command = [*WATCH, "--device=sim", "--", *script(count)]
        megabytes = peak_megabytes(lambda: taken.append(seconds(command, TMPDIR=str(folder))), every=1)
        done.set()
        print(f"  {count} steps: at most {megabytes:.0f} MB of memory, and {max(disk) / 2**20:.0f} MB of disk")
        return taken[0]

    plain = seconds(script(steps), **sim().env)
    print(f"resnet18 at {size} pixels: {steps} plain steps take {plain:.0f} s")
    watched(steps // 10)
    print(f"  watched: {watched(steps) / plain:.2f}x")


def memory(folder):
    """The peak of a process that judges and does nothing else."""
    peaks = []
    for depth in (10, 100):
        script = [sys.executable, SCRIPT, str(depth), "1", "16", folder / "times.json"]
        seconds([*WATCH, "--device=sim", f"--record={folder / str(depth)}", "--", *script])
        peaks.append(
            float(subprocess.check_output([sys.executable, __file__, "--judge", folder / str(depth)]).split()[-1])
        )
    print(f"the judge's memory: {peaks[0]:.0f} MB at 10 blocks, {peaks[1]:.0f} MB at 100: {peaks[1] / peaks[0]:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs="+", default=[32, 224], help="of the images")
    parser.add_argument("--whole", type=int, metavar="STEPS", help="measure only a whole run, of so many steps")
    parser.add_argument("--judge", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.judge:
        seconds([*WATCH, f"--from={args.judge}"])
        return print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
    if args.whole:
        with tempfile.TemporaryDirectory() as folder:
            return whole_run(Path(folder), args.size[0], args.whole)
    for size in args.size:
        with tempfile.TemporaryDirectory() as folder:
            steps(Path(folder), size)
    with tempfile.TemporaryDirectory() as folder:
        memory(Path(folder))


if __name__ == "__main__":
    main()
