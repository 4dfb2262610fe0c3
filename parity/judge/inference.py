"""A model's outputs, against those of its unoptimised graph in float64.

Noisy runs of the reference show what honest rounding can do: how far it moves a number, and which labels, orders and
sizes it can change.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity.judge.training.ledger import distance, widened
from parity.judge.training.rounding import MARGIN, ULPS, Rounding, peak
from parity.result import Failure, Mismatch

Outputs = Sequence[np.ndarray]
_SURVEYED = 2  # probes, to tell whether zeros would pass


@dataclass
class OutputScore:
    mismatches: list[Mismatch] = field(default_factory=list)
    ratio: float = 0.0
    undecided: list[str] = field(default_factory=list)


class Truth:
    """The true outputs of one call. `probe(n)` gives those of the nth noisy run, and runs only if an error needs it."""

    def __init__(self, outputs: Outputs, probe: Callable[[int], Outputs], rounding: Rounding) -> None:
        self.outputs, self._probe, self._rounding = outputs, functools.cache(probe), rounding

    def judge(self, shown: Outputs, sample: str, probes: int) -> OutputScore:
        score = OutputScore()
        if len(shown) != len(self.outputs):
            note = f"{len(shown)}, not {len(self.outputs)}"
            return OutputScore([Mismatch("outputs", sample=sample, note=note, failure=Failure.SHAPE)])
        for index, got in enumerate(shown):
            name, runs = f"output {index}", self._runs(index, probes)
            # Where the size depends on the values, any run that came to this size is as true as the exact one.
            same_size = (run for run in runs if run.shape == got.shape or run.size == got.size == 1)
            mismatch: Mismatch | None
            if (want := next(same_size, None)) is None:
                note = f"shape {list(got.shape)}, not {list(self.outputs[index].shape)}"
                mismatch = Mismatch(name, sample=sample, note=note, failure=Failure.SHAPE)
            else:
                ratio, mismatch = (self._judge_numbers if want.dtype.kind == "f" else _judge_labels)(
                    got, want, same_size, name, sample
                )
                score.ratio = max(score.ratio, ratio)
            if mismatch and len({run.shape for run in self._runs(index, probes)}) > 1:
                score.undecided.append(f"honest rounding changes the size of {name}, so its values cannot be matched")
            elif mismatch:
                score.mismatches.append(mismatch)
        return score

    def vague(self) -> list[str]:
        """The outputs for which zeros, or any label, would pass."""
        names = []
        for index, want in enumerate(self.outputs):
            others = [run for run in self._runs(index, _SURVEYED) if run.shape == want.shape]
            moved = np.max([distance(other, want) for other in others], 0)
            is_sharp = peak(want) > 2 * MARGIN * moved.max(initial=0) if want.dtype.kind == "f" else not moved.all()
            if want.any() and not is_sharp:
                names.append(f"output {index}")
        return names

    def _runs(self, index: int, probes: int) -> Iterator[np.ndarray]:
        return itertools.chain([self.outputs[index]], (self._probe(number)[index] for number in range(probes)))

    def _judge_numbers(
        self, got: np.ndarray, want: np.ndarray, others: Iterator[np.ndarray], name: str, sample: str
    ) -> tuple[float, Mismatch | None]:
        """A tensor has one budget for all its elements, since a sum's error follows its terms and not its value."""
        errors = distance(got, want)
        floor = ULPS * (self._rounding.unit * peak(want) + self._rounding.any_underflow)
        moves = ({name: distance(other, want).max(initial=0.0)} for other in others)
        error, budget = float(errors.max(initial=0.0)), float(widened({name: errors}, {name: floor}, moves)[name])
        if error <= budget:
            return error and error / budget, None
        return error / budget, Mismatch(
            name, error, budget, sample=sample, note=_describe_worst(got, want, errors, errors > budget)
        )


def _judge_labels(
    got: np.ndarray, want: np.ndarray, others: Iterator[np.ndarray], name: str, sample: str
) -> tuple[float, Mismatch | None]:
    """A label is wrong only if every noisy run agrees with the truth on it."""
    wrong = got.reshape(want.shape) != want
    while wrong.any() and (other := next(others, None)) is not None:
        wrong &= other == want
    return (
        (np.inf, Mismatch(name, sample=sample, note=_describe_worst(got, want, wrong, wrong)))
        if wrong.any()
        else (0.0, None)
    )


def _describe_worst(got: np.ndarray, want: np.ndarray, errors: np.ndarray, wrong: np.ndarray) -> str:
    worst = int(np.argmax(errors))
    place = [int(coordinate) for coordinate in np.unravel_index(worst, want.shape)]
    values = f"got {got.flat[worst].item()!r}, want {want.flat[worst].item()!r}"
    return f"{values} at {place}; {np.count_nonzero(wrong)} of {want.size} wrong"


def top1_changes(shown: Outputs, truth: Outputs) -> tuple[int, int]:
    """How many answers differ, and of how many: the best class along the last axis of scores, or a label itself."""
    changed = total = 0
    for got, want in zip(shown, truth, strict=False):
        is_scores = want.dtype.kind == "f" and 2 <= want.ndim <= 3 and want.shape[-1] > 1
        if got.shape == want.shape and want.size and (is_scores or want.dtype.kind != "f"):
            differs = got.astype(float).argmax(-1) != want.argmax(-1) if is_scores else got != want
            changed, total = changed + int(np.sum(differs)), total + np.size(differs)
    return changed, total
