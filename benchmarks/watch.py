"""What `parity watch` costs on sim: a judged step, a step that is not watched, and the judge's memory."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from measuring import seconds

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
    parser.add_argument("--judge", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.judge:
        seconds([*WATCH, f"--from={args.judge}"])
        return print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
    for size in args.size:
        with tempfile.TemporaryDirectory() as folder:
            steps(Path(folder), size)
    with tempfile.TemporaryDirectory() as folder:
        memory(Path(folder))


if __name__ == "__main__":
    main()
