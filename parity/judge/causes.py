"""Naming the cause of wrong numbers from their pattern. Where no pattern fits, the cause is unknown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.families import OF_EXPONENTIALS, OF_VARIANCES
from parity.judge.compare import Expected, excess
from parity.judge.formats import FORMATS, TF32, Format
from parity.vocabulary import HALVES

CAUSES = {
    "varies": "varies between calls",
    "nan_handling": "NaN or infinity handling",
    "flushed_subnormals": "flushed subnormals",
    "layout": "layout or strides",
    "truncation": "truncation",
    "constant_factor": "a constant factor",
    "call_factor": "a factor that depends on the call",
    "tf32": "TF32 inside",
    "half_precision": "half precision inside",
    "half_accumulator": "half accumulator",
    "row_or_channel": "only one row or channel",
    "tail": "only the tail",
    "past_size": "wrong only past a size",
    "unwritten": "output never written",
    "integers_via_float": "integers through floating point",
    "no_maximum": "overflow for want of subtracting the maximum",
    "one_pass_variance": "one-pass variance",
    "signed_zero": "the sign of zero",
    # These need no pattern.
    "raises": "raises",
    "crashes": "crashes",
    "hangs": "hangs",
    "sticky": "raises, and so does every later call",
    "damages_process": "damages the process, and a later call fails",
    "accepts_invalid": "accepts an invalid argument",
    "shape": "wrong shape",
    "dtype": "wrong dtype",
    "changes_input": "changes its input",
    "overrun": "writes outside its result",
    "no_wait": "does not wait for its stream",
    "leak": "leaks memory",
    "same_draws": "the same draws at each call",
    "state": "wrong in the run, and right when the call is made alone",
    "shared": "Paddle's CPU kernel has the same fault",
    "seeding": "does not follow the seed",
}
UNKNOWN = "unknown"
_NEARLY_ALL = 0.9
_OFF_CENTRE = 10  # standard deviations
_FEWEST_SCALED = 8  # distinct values; fewer may fit one factor by chance
_LEAST_LIMIT = 64  # elements; a fault that spares only smaller tensors is one of a tail or a slice


@dataclass(frozen=True, eq=False)
class Witness:
    """One wrong tensor, of the right shape and dtype."""

    sample: str
    want: Expected
    got: np.ndarray
    special: bool = False  # an input holds NaN or an infinity
    strided: bool = False
    terms: float = 1  # about how many inputs go into each element
    inputs: Sequence[np.ndarray] = ()

    @cached_property
    def shares(self) -> np.ndarray:
        return excess(self.want, self.got)[1].reshape(self.got.shape)

    @cached_property
    def wrong(self) -> np.ndarray:
        return self.shares > 1

    @cached_property
    def wide(self) -> np.ndarray:
        return self.got.astype(np.result_type(self.want.value, np.float64))

    @cached_property
    def budget(self) -> np.ndarray:
        return np.zeros(self.got.shape) if self.want.budget is None else self.want.budget

    @cached_property
    def informative(self) -> np.ndarray:
        """The elements at which an error of a tenth would show."""
        return np.isfinite(self.want.value) & np.isfinite(self.wide) & (np.abs(self.want.value) > 10 * self.budget)

    @cached_property
    def size(self) -> int:
        return max(array.size for array in (self.got, *self.inputs))

    @cached_property
    def largest_input(self) -> float:
        return max(
            (float(np.abs(operand.astype(np.complex128)).max(initial=0)) for operand in self.inputs), default=0.0
        )

    @property
    def only_signs(self) -> bool:
        return bool(self.wrong.any() and np.all((self.wide == self.want.value)[self.wrong]))

    @property
    def format(self) -> Format | None:
        return None if np.iscomplexobj(self.want.value) else FORMATS.get(self.want.dtype)


@dataclass(frozen=True)
class Clues:
    """The wrong tensors of one kernel, and experiments that only the caller can make."""

    witnesses: Sequence[Witness]
    breadth: float  # the share of the samples that are wrong
    varies: Callable[[], bool]  # whether a call, repeated, gives answers that differ beyond the budget
    right_if_flushed: Callable[[], float]  # the share of them that flushing subnormals to zero explains
    truth_on_rounded: Callable[[Witness, Format], Expected | None]  # for its inputs rounded to a format
    unwritten: Callable[[], bool]  # whether the wrong elements hold whatever lay in their memory before
    kernel: str
    right_sizes: Sequence[int]  # of the largest tensor of each ordinary sample that is right

    @cached_property
    def ordinary(self) -> list[Witness]:
        """The witnesses with real, finite numbers of moderate size, in which a pattern can be read."""
        usable = [witness for witness in self.witnesses if not witness.special and witness.informative.any()]
        moderate = [
            witness for witness in usable if 1e-3 < np.median(np.abs(witness.want.value[witness.informative])) < 1e4
        ]
        return moderate or usable


def name_cause(clues: Clues) -> tuple[str, str]:
    """Returns the cause, and a sentence that gives the reason for naming it."""
    with np.errstate(all="ignore"):
        unequal = [witness for witness in clues.witnesses if not witness.only_signs]
        if clues.witnesses and not unequal:
            return CAUSES["signed_zero"], "Only the sign of a zero is wrong."
        clues = replace(clues, witnesses=unequal)
        for test in _TESTS if unequal else ():
            if match := test(clues):
                key, reason = match
                return CAUSES[key], reason
    return UNKNOWN, "The errors fit none of the known patterns."


Cause = tuple[str, str] | None  # a key of `CAUSES` and the reason, if the pattern fits


def _unwritten(clues: Clues) -> Cause:
    if clues.unwritten():
        return "unwritten", "The wrong elements hold what was put in their memory before the call."
    return None


def _varies(clues: Clues) -> Cause:
    if clues.varies():
        return "varies", "The same call gave different answers, further apart than rounding allows."
    return None


def _special_values(clues: Clues) -> Cause:
    def overflows(witness: Witness) -> bool:
        return bool(witness.format and np.all(~(np.abs(witness.want.value[witness.wrong]) <= witness.format.max)))

    if all(witness.special or overflows(witness) for witness in clues.witnesses):
        return "nan_handling", "It is wrong only where an input or the right answer is NaN or infinite."
    return None


def _integers_via_float(clues: Clues) -> Cause:
    def rounded_by(format: Format) -> Callable[[Witness], bool]:
        def test(witness: Witness) -> bool:
            if (
                np.iscomplexobj(witness.got)
                or not witness.inputs
                or any(operand.dtype.kind not in "biu" for operand in witness.inputs)
            ):
                return False
            size = max(witness.largest_input, float(np.abs(witness.want.value.astype(np.float64)).max()))
            near = np.abs(witness.wide - witness.want.value) <= 4 * witness.terms * format.spacing(size)
            if (
                witness.inputs[0].shape == witness.got.shape and witness.inputs[0].itemsize > witness.got.itemsize
            ):  # it wraps
                x = witness.inputs[0].astype(np.float64)
                near |= (format.round(x) != x) | (np.abs(x) >= 2**31)
            return size > 2.0**format.bits and bool(np.mean(near[witness.wrong]) >= _NEARLY_ALL)

        return test

    for format in (FORMATS["float64"], FORMATS["float32"]):
        if _most(clues.witnesses, rounded_by(format)):
            return (
                "integers_via_float",
                f"Only integers past 2^{format.bits} are wrong, by a rounding of {format.name}.",
            )
    return None


def _no_maximum(clues: Clues) -> Cause:
    def overflows(witness: Witness) -> bool:
        past = witness.format and witness.largest_input > np.log(min(witness.format.max, FORMATS["float32"].max))
        return bool(past and not np.isfinite(witness.wide[witness.wrong]).all())

    finite = [witness for witness in clues.witnesses if not witness.special]
    if OF_EXPONENTIALS.search(clues.kernel) and _most(finite, overflows):
        return "no_maximum", "It gives NaN or infinity just where the exponential of an input leaves the range."
    return None


def _one_pass_variance(clues: Clues) -> Cause:
    def off_centre(witness: Witness) -> bool:
        x = witness.inputs[0].astype(np.float64)
        return bool(abs(x.mean()) > _OFF_CENTRE * x.std())

    moderate = [witness for witness in clues.witnesses if not witness.special and 0 < witness.largest_input < 1e6]
    worst = sorted(moderate, key=lambda witness: witness.shares.max())[-1:]
    if OF_VARIANCES.search(clues.kernel) and clues.breadth < 0.25 and _most(worst, off_centre):
        return "one_pass_variance", "It is worst where the mean is far larger than the spread, as E[x²] − E[x]² is."
    return None


def _past_size(clues: Clues) -> Cause:
    sizes = [witness.size for witness in clues.witnesses]
    right, least = clues.right_sizes, min(sizes)
    below = [size for size in right if size < least]
    sharp = len(below) >= max(3, 0.8 * len(right)) and max(below) >= _LEAST_LIMIT
    if sharp and len(set(sizes)) > 1 and not _half_accumulator(clues):
        return "past_size", f"It is right up to {max(below):,} elements, and wrong from {least:,}."
    return None


def _flushed(clues: Clues) -> Cause:
    if all(witness.format for witness in clues.witnesses) and clues.right_if_flushed() >= _NEARLY_ALL:
        return "flushed_subnormals", "It is right if subnormal inputs and results are taken as zero."
    return None


def _layout(clues: Clues) -> Cause:
    # A lone wrong element says nothing of layout: the strided sample may only have drawn an unlucky value.
    if (
        all(witness.strided for witness in clues.witnesses)
        and sum(witness.wrong.sum() for witness in clues.witnesses) > 1
    ):
        return "layout", "It is wrong only on transposed or sliced tensors."

    def permuted(witness: Witness) -> bool:
        if witness.wrong.sum() < 2:
            return False
        order = np.argsort(witness.want.value, None)
        gaps = np.abs(np.sort(witness.wide, None) - witness.want.value.ravel()[order])
        room = 2 * np.maximum(witness.budget.ravel()[order], np.median(witness.budget))
        return bool(np.all(gaps <= room) and witness.shares.max() > 8)

    if _most(clues.ordinary, permuted):
        return "layout", "The values are right, but in the wrong places."
    return None


def _truncation(clues: Clues) -> Cause:
    lows = []  # how far below the truth's size each element is, in last places
    for witness in clues.ordinary:
        if witness.format and witness.format.bits < 24:
            size = np.abs(witness.want.value)
            sharp = witness.informative & (witness.budget < 8 * witness.format.spacing(size))
            lows.append(((size - np.abs(witness.wide)) / witness.format.spacing(size))[sharp])
    low = np.concatenate([np.empty(0), *lows])
    if low.size >= 8 and np.mean((low > -0.05) & (low < 1.05)) >= _NEARLY_ALL and np.mean(low > 0.55) > 0.1:
        return "truncation", f"{low.size} elements are up to one last place too small, and hardly any too large."
    return None


def _constant_factor(clues: Clues) -> Cause:
    usable = [witness for witness in clues.ordinary if not np.iscomplexobj(witness.want.value)]
    if not usable:
        return None
    factor = float(np.median(list(map(_factor, usable))))
    # A slight factor shows only where budgets are tight, but a gross one shows nearly everywhere.
    slight = abs(factor - 1) < 0.05 and len({witness.sample for witness in usable}) > 1
    if (slight or clues.breadth >= 0.4) and _most(usable, lambda witness: _is_scaled(witness, factor)):
        return "constant_factor", f"It is {factor:.8g} times the right answer."
    return None


def _factor_of_the_call(clues: Clues) -> Cause:
    """A factor that was left out may be an attribute or a size. It is then 1 in some calls, and differs in others."""
    usable = [
        witness
        for witness in clues.ordinary
        if witness.format and np.unique(witness.want.value[witness.informative]).size >= _FEWEST_SCALED
    ]
    factors = {witness: _factor(witness) for witness in usable}
    scaled = [witness for witness, factor in factors.items() if factor and _is_scaled(witness, factor)]
    if not _most(usable, scaled.__contains__):
        return None
    examples = {f"{factors[witness]:.4g}": witness.sample for witness in reversed(scaled)}
    listed = ", ".join(f"{factor} on {sample}" for factor, sample in list(examples.items())[::-1][:3])
    return "call_factor", f"It is the right answer times {listed}. Look for an attribute or a size that is left out."


def _factor(witness: Witness) -> float:
    return float(np.median((witness.wide / witness.want.value)[witness.informative]))


def _is_scaled(witness: Witness, factor: float) -> bool:
    rounding = witness.format.spacing(witness.wide) if witness.format else 0
    near = np.abs(witness.wide - factor * witness.want.value) <= abs(factor) * witness.budget + rounding
    wrong = witness.wrong & witness.informative
    return bool(np.mean(near[witness.informative]) >= _NEARLY_ALL and near[wrong].sum() >= max(0.7 * wrong.sum(), 1))


def _narrow_inside(clues: Clues) -> Cause:
    singles = [witness for witness in clues.ordinary if witness.want.dtype in ("float32", "float64")][:12]

    def explained(format: Format, stored: bool) -> Callable[[Witness], bool]:
        def test(witness: Witness) -> bool:
            truth = clues.truth_on_rounded(witness, format)
            if truth is None:
                return False
            room = 2 * witness.budget + stored * format.spacing(np.abs(truth.value))
            return bool(np.mean((np.abs(witness.wide - truth.value) <= room)[witness.informative]) >= _NEARLY_ALL)

        return test

    for name in HALVES:
        half = FORMATS[name]
        if _most(singles, lambda witness, half=half: _representable(witness, half)):  # type: ignore[misc]
            long = [witness for witness in clues.ordinary if _accumulates([witness], half)]
            if long and not _most(long[:3], explained(half, stored=True)):
                return "half_accumulator", f"Every result fits {name}, and the error grows with the number of terms."
            if np.median([_spread(witness) for witness in singles]) < 0.1:
                return "half_precision", f"Every result fits {name} exactly, which the right answers do not."
    for cause, format, name in [("tf32", TF32, "TF32's 11 bits"), ("half_precision", FORMATS["bfloat16"], "bfloat16")]:
        if _most(singles, explained(format, stored=False)):
            return cause, f"It is the right answer for inputs rounded to {name}."
    return None


def _half_accumulator(clues: Clues) -> Cause:
    """This test is for half-precision results. `_narrow_inside` finds the same fault in float32."""
    halves = [witness for witness in clues.ordinary if witness.format and witness.format.bits < 24]
    if not halves:
        return None
    fewest = min(halves, key=lambda witness: witness.terms)
    half = FORMATS[fewest.want.dtype]
    noisy = _spread(fewest) < 4 * half.unit_roundoff * np.sqrt(fewest.terms)
    grows = fewest.terms >= 32 or max(map(_spread, halves)) > 4 * _spread(fewest)
    if noisy and grows and _accumulates(halves, half):
        return "half_accumulator", "The error is a few half-precision roundings, and grows with the number of terms."
    return None


def _confined(clues: Clues) -> Cause:
    large = [witness for witness in clues.ordinary if witness.wrong.any() and witness.got.size > 3]
    slices = Counter(axis for witness in large for axis in _axes_of_one_slice(witness))
    for axis, count in slices.most_common(1):
        if count >= 0.75 * len(large):
            return "row_or_channel", f"In {count} tensors, all that is wrong is one slice along axis {axis}."
    starts = [_start_of_tail(witness) for witness in large]
    if large and np.mean([start > 0 for start in starts]) >= _NEARLY_ALL:
        return "tail", f"Only the end is wrong, from element {min(filter(None, starts))} or later."
    return None


_TESTS = (
    _unwritten,
    _varies,
    _special_values,
    _flushed,
    _integers_via_float,
    _no_maximum,
    _one_pass_variance,
    _layout,
    _truncation,
    _constant_factor,
    _narrow_inside,
    _past_size,
    _confined,
    _half_accumulator,
    _factor_of_the_call,
)


def _most(witnesses: Sequence[Witness], holds: Callable[[Witness], bool]) -> bool:
    return bool(witnesses) and sum(map(holds, witnesses)) >= 0.75 * len(witnesses)


def _representable(witness: Witness, format: Format) -> bool:
    got = witness.wide[witness.informative]
    return bool(np.all(format.round(got) == got) and np.any(got != 0))


def _spread(witness: Witness) -> float:
    """The typical error, relative to the typical element."""
    return float(
        np.linalg.norm((witness.wide - witness.want.value)[witness.informative])
        / np.linalg.norm(witness.want.value[witness.informative])
    )


def _accumulates(witnesses: Sequence[Witness], half: Format) -> bool:
    return any(witness.terms >= 256 and _spread(witness) > 4 * half.unit_roundoff for witness in witnesses)


def _axes_of_one_slice(witness: Witness) -> list[int]:
    axes = []
    for axis, places in enumerate(np.nonzero(witness.wrong) if witness.got.ndim > 1 else ()):
        if witness.got.shape[axis] > 1 and places.min() == places.max():
            wrong, informative = (np.take(mask, places[0], axis) for mask in (witness.wrong, witness.informative))
            if informative.any() and wrong[informative].mean() >= _NEARLY_ALL:
                axes.append(axis)
    return axes


def _start_of_tail(witness: Witness) -> int:
    """Where the wrong end begins, of the whole tensor or else of each row; 0 if it has none."""
    for width in (witness.got.size, witness.got.shape[-1]):
        wrong, informative = witness.wrong.reshape(-1, width), witness.informative.reshape(-1, width)
        start = int(wrong.any(0).argmax())
        if start >= 4 and informative[:, :start].any() and np.mean(wrong[:, start:] | ~informative[:, start:]) >= 0.6:
            return start
    return 0
