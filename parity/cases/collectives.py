"""The samples of each call of `paddle.distributed`: what every rank puts in, and how it makes the call."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from parity.judge.formats import FORMATS, numpy_dtype
from parity.protocol.collectives import POINT_TO_POINT, CollectiveCall

REDUCING = ("all_reduce", "reduce", "reduce_scatter")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
# The point-to-point calls come early, since Paddle makes others of them.
CALLS = (
    *("all_reduce", "broadcast", "all_gather", "reduce", "reduce_scatter", *POINT_TO_POINT),
    *("gather", "scatter", "alltoall", "alltoall_single", "barrier"),
)
DTYPES = ("float32", "float16", "bfloat16", "int64", "float64", "int32", "int8", "uint8", "bool")  # those of NCCL
SMOKE_DTYPES = DTYPES[:4]
OF_MESSAGES = CALLS[CALLS.index("send") + 1 : -1]
_JOINING = ("concat", "split", "split_with_num", "stack")
_OF_OBJECTS = ("all_gather", "broadcast", "scatter", "send")
_OF_ONE_TENSOR = ("all_gather", "reduce_scatter", "alltoall", "alltoall_single")
_ENTRIES = (*REDUCING, "broadcast", "all_gather", "send", "alltoall_single")  # one call for each entry
_OF_LISTS = ("all_gather", "reduce_scatter", "alltoall")
# Parallel training overlaps these calls of two groups.
_OF_HYBRID = ("all_reduce", "broadcast", "all_gather", "reduce_scatter")
_LARGE = {"smoke": (1 << 16) + 3, "quick": (1 << 20) + 3, "full": (1 << 24) + 3}  # elements
_LONG = {"smoke": _LARGE["smoke"], "quick": (1 << 18) + 3, "full": (1 << 21) + 3}  # for samples that vary more too
_FUSED = (1 << 21) + 3  # elements; gradients reach `all_reduce` joined into buffers of many megabytes


@dataclass(frozen=True)
class Sample:
    """One call on all ranks. Its name lists whatever differs from these defaults."""

    call: str
    dtype: str
    group: tuple[int, ...]
    subgroup: bool = False
    op: str = ""
    root: int = -1
    shape: tuple[int, ...] = (67,)
    splits: str = ""  # uneven or empty
    form: str = "list"  # or tensor, or object
    layout: str = "start"  # of a longer buffer; or whole, offset, strided or in-place
    manner: str = "sync"  # or async, calc-stream, late, side-stream, two-at-once or two-groups
    extreme: bool = False  # whether it has large values, infinities and NaN, which a loss scaler must get to see

    @property
    def name(self) -> str:
        changed = [field.name for field in fields(self)[4:] if getattr(self, field.name) != field.default]
        changed += ["group"] * self.subgroup
        return "/".join(f"{name}={getattr(self, name)}".replace(" ", "") for name in changed) or "typical"

    @property
    def around(self) -> dict[str, list[str]]:
        """The device's kernels with which Paddle may join or split its tensors, each with its dtypes."""
        if self.form == "object":
            return {kernel: [self.dtype, "int64"] for kernel in (*_JOINING, "cast", "sum", "numel")}
        is_joined = self.form == "list" and self.call in (*_OF_LISTS, "scatter")
        return {
            kernel: [self.dtype] for kernel in (*_JOINING * is_joined, *["contiguous"] * (self.layout == "strided"))
        }

    @property
    def is_split(self) -> bool:
        """Whether Paddle copies its result apart, into a list."""
        return self.form != "tensor" and self.call in ("all_gather", "gather", "alltoall")

    @property
    def may_be_refused(self) -> bool:
        """Whether some versions of Paddle refuse it before they ask the device."""
        return self.layout == "strided" or self.form == "object" or self.op == "avg" or self.splits == "empty"

    def of_rank(self, rank: int, seed: int) -> CollectiveCall:
        """Every host draws the same numbers for it."""
        rng = np.random.default_rng([seed, rank, zlib.crc32(f"{self.call} {self.name}".encode())])
        inputs, outputs, peers = self._shapes(rank) if rank in self.group else ([], [], [])
        arrays = [_values(rng, shape, self.dtype, self.op, len(self.group)) for shape in inputs]
        arrays = [_with_extremes(rng, array, len(self.group)) for array in arrays] if self.extreme else arrays
        how = {name: getattr(self, name) for name in ("dtype", "op", "root", "form", "layout", "manner")}
        return CollectiveCall(
            self.call, list(self.group), self.subgroup, arrays, outputs, peers, bool(self.splits), **how
        )

    def _shapes(self, rank: int) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]], list[int]]:
        """Those of a rank's inputs and outputs, and their peers in a point-to-point call."""
        one, count, at = [self.shape], len(self.group), self.group.index(rank)
        following, preceding = self.group[(at + 1) % count], self.group[at - 1]
        if self.call == "send":  # From the root on, each rank gets two messages and then sends two.
            sent, received = 2 * (following != self.root), 2 * (rank != self.root)
            return one * sent, one * received, [following] * sent + [preceding] * received
        if self.call == "batch_isend_irecv":
            return one, one, [following, preceding]
        if self.call.startswith("alltoall"):
            return [self._part(at, to) for to in range(count)], [self._part(by, at) for by in range(count)], []
        inputs = {"reduce_scatter": count, "scatter": count * (rank == self.root), "barrier": 0}.get(self.call, 1)
        outputs = {"all_gather": count, "gather": count * (rank == self.root), "barrier": 0}.get(self.call, 1)
        return one * inputs, one * outputs, []

    def _part(self, sender: int, receiver: int) -> tuple[int, ...]:
        if not self.splits:
            return self.shape
        rows = 1 + 2 * sender + 3 * receiver
        return (0 if self.splits == "empty" and (sender + 1) % len(self.group) == receiver else rows, *self.shape[1:])


def samples(call: str, dtype: str, ranks: int, level: str, over_gloo: bool = False) -> Iterator[Sample]:
    """Every reduction and root in each dtype. The rest is the same for all, so below `full` only float32 has it."""
    # Paddle tags a message of gloo's with the number of calls so far, which only two ranks keep in step.
    in_pair = over_gloo and call in POINT_TO_POINT
    group = tuple(range(ranks))[-2 * in_pair :]
    ops, roots = _reductions(dtype) if call in REDUCING else [""], _roots(call, group)
    base = Sample(
        call, dtype, group, in_pair, op=ops[0], root=roots[-1], form="tensor" if call in _OF_ONE_TENSOR else "list"
    )
    yield from (replace(base, op=op, root=root) for op in ops for root in (roots if op == ops[0] else roots[-1:]))
    if dtype in FORMATS and call != "barrier":
        yield from (replace(base, op=op, extreme=True) for op in (("sum", "max") if call in REDUCING else ops))
    if call in _ENTRIES and not over_gloo:
        yield from _long_ones(base, ops, roots, level)
    if dtype == "uint8" and call in _OF_OBJECTS and not in_pair:
        yield replace(base, form="object")
    if dtype == "float32" or level == "full":
        for vary in _VARIATIONS[: 1 if call == "barrier" else None]:
            yield from vary(base, level)
        if call in _OF_HYBRID and not over_gloo:
            yield replace(base, manner="two-groups")


def _long_ones(base: Sample, ops: list[str], roots: list[int], level: str) -> Iterator[Sample]:
    """A library has another algorithm for long messages, which may mistake the dtype, the reduction or the root."""
    long = replace(base, shape=(_LONG[level],))
    if base.dtype != "float32":
        yield long
    if base.dtype == "float32" or level == "full":
        yield from (replace(long, op=op) for op in ops[1:])
        yield from (replace(long, root=root) for root in roots[:-1][:1])


def _reductions(dtype: str) -> list[str]:
    return ["max", "min"] if dtype == "bool" else ["sum", "max", "min", "prod", *["avg"] * (dtype in FORMATS)]


def _roots(call: str, group: tuple[int, ...]) -> list[int]:
    return list(group) if call in (*ROOTED, "send") else [-1]


def _in_subgroups(base: Sample, level: str) -> Iterator[Sample]:
    """In these, a rank's place is not its number."""
    for group in dict.fromkeys([base.group[-2:], (base.group[0], base.group[-1])]):
        yield from (replace(base, group=group, subgroup=True, root=root) for root in _roots(base.call, group))


def _in_shapes(base: Sample, level: str) -> Iterator[Sample]:
    large = max(_LARGE[level], _FUSED if base.call == "all_reduce" else 0)
    yield from (replace(base, shape=shape) for shape in ((1,), (5, 3, 7), (large,)))
    if base.call in ("all_reduce", "broadcast"):
        yield replace(base, shape=())
    if base.call == "alltoall_single":
        yield from (replace(base, shape=(1, 3), splits=splits) for splits in ("uneven", "empty"))


def _in_forms(base: Sample, level: str) -> Iterator[Sample]:
    yield from (replace(base, layout=layout) for layout in ("whole", "offset"))
    if base.call in ("all_gather", "reduce_scatter"):  # Sharded training keeps a rank's part inside the whole.
        yield replace(base, layout="in-place")
    # Some ranks would refuse the others, and leave the rest waiting.
    if base.call not in (*POINT_TO_POINT, "gather", "scatter"):
        yield replace(base, layout="strided")
    if base.call in _OF_LISTS:
        yield from (replace(base, form="list", manner=manner) for manner in ("sync", "async"))


def _in_manners(base: Sample, level: str) -> Iterator[Sample]:
    manners = ["late", "side-stream", *["async", "two-at-once", "calc-stream"] * (base.call != "batch_isend_irecv")]
    yield from (replace(base, manner=manner) for manner in manners)


_VARIATIONS: tuple[Callable[[Sample, str], Iterator[Sample]], ...] = (_in_subgroups, _in_shapes, _in_forms, _in_manners)


def _values(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, op: str, ranks: int) -> np.ndarray:
    """Integers use all the bits that the reduction leaves, so those of int64 lie beyond 2**53."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in FORMATS:
        reach = 1 if op == "prod" else 6
        exponents, signs = rng.integers(-reach, reach + 1, shape, np.int8), 1 - 2 * rng.integers(0, 2, shape, np.int8)
        return np.asarray(np.ldexp(signs * rng.uniform(0.7, 1.4, shape), exponents)).astype(numpy_dtype(dtype))
    largest = int(np.iinfo(dtype).max)
    largest = {"sum": largest // ranks, "prod": int(largest ** (1 / ranks) * 0.999)}.get(op, largest)
    return np.asarray(rng.integers(0 if dtype == "uint8" else -largest, largest, shape, dtype, endpoint=True))


def _with_extremes(rng: np.random.Generator, array: np.ndarray, ranks: int) -> np.ndarray:
    large = rng.uniform(-1, 1, array.shape) * (FORMATS[array.dtype.name].max / (ranks + 1))
    special = rng.choice([np.inf, -np.inf, np.nan], array.shape)
    return np.where(rng.random(array.shape) < 0.1, special, large).astype(array.dtype)
