"""What each rank must hold after a collective, given what all the ranks put in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from parity.judge.formats import FORMATS
from parity.protocol.collectives import POINT_TO_POINT, Exchange, entry_of_call
from parity.protocol.ops import POISON
from parity.result import Failure, Mismatch

Bounded = tuple[np.ndarray, np.ndarray | None]  # a truth and its budget; with none, the bits must be the same
_FOLDS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def judge(exchanges: Sequence[Exchange], sample: str) -> tuple[float, list[Mismatch]]:
    """The worst error as a share of its budget, and the mismatches, for all the ranks' parts in one call."""
    by_rank, ratio, mismatches = {exchange.rank: exchange for exchange in exchanges}, 0.0, []
    expected: list[Bounded] = []
    for rank, own in sorted(by_rank.items()):
        if not (expected and own.name == "all_reduce"):  # There it is the same for all ranks.
            expected = _expected(own, by_rank)
        entry, tensor = entry_of_call(own.name, is_sender=False), f"rank {rank}"
        if own.damage:
            mismatches.append(Mismatch(f"{tensor}, other memory", sample=sample, note=own.damage, kernel=entry))
        for got, (want, budget) in zip(own.outputs, expected, strict=False):
            if got.size != want.size:
                note = f"{got.size} elements, not {want.size}"
                mismatches.append(Mismatch(tensor, sample=sample, note=note, failure=Failure.SHAPE, kernel=entry))
                continue
            share, error, allowed, note = _compare(got.reshape(-1), want.reshape(-1), budget)
            ratio = max(ratio, share)
            if share > 1:
                entry = entry_of_call(own.name, is_sender=not _is_unwritten(got.reshape(-1), want.reshape(-1)))
                note += "; if xccl_send sent the right bytes, xccl_recv is at fault" * (entry == "xccl_send")
                mismatches.append(Mismatch(tensor, error, allowed, sample=sample, note=note, kernel=entry))
    return ratio, mismatches or list(_disagreements(exchanges, sample))


def _expected(own: Exchange, by_rank: Mapping[int, Exchange]) -> list[Bounded]:
    """Each of this rank's outputs. Away from the root, those of a `reduce` may hold anything."""
    if own.name in POINT_TO_POINT:
        queues = {rank: iter(_addressed(sender, own.rank)) for rank, sender in by_rank.items()}
        return [(next(queues[peer]), None) for peer in own.peers[len(own.inputs) :]]
    inputs, position = [by_rank[rank].inputs for rank in own.group], own.group.index(own.rank)
    if own.name in ("all_reduce", "reduce", "reduce_scatter"):
        terms = [parts[position if own.name == "reduce_scatter" else 0] for parts in inputs]
        return [] if own.name == "reduce" and own.rank != own.root else [reduced(terms, own.op)]
    if own.name in ("broadcast", "scatter"):
        return [(by_rank[own.root].inputs[position if own.name == "scatter" else 0], None)]
    if own.name == "barrier":  # Its output is the number of ranks that had arrived when this one left.
        return [(np.array([len(own.group)]), None)]
    return [(parts[position if own.name.startswith("alltoall") else 0], None) for parts in inputs]


def _addressed(sender: Exchange, receiver: int) -> list[np.ndarray]:
    return [part for part, peer in zip(sender.inputs, sender.peers, strict=False) if peer == receiver]


def reduced(terms: Sequence[np.ndarray], op: str) -> Bounded:
    """The budget allows any order of the terms, with a rounding after each step. An average may divide first."""
    flat, format = np.stack([term.reshape(-1) for term in terms]), FORMATS.get(terms[0].dtype.name)
    if format is None:
        total = _FOLDS[op].reduce(flat, dtype=flat.dtype)
        return total // len(flat) if op == "avg" else total, None
    with np.errstate(all="ignore"):
        wide = flat.astype(
            np.result_type(np.longdouble if format.bits > 24 else np.float64, 1j if flat.dtype.kind == "c" else 1)
        )
        divisor = len(flat) if op == "avg" else 1
        truth, magnitude = _FOLDS[op].reduce(wide) / divisor, _FOLDS[op].reduce(np.abs(wide))
        steps = {"max": 0, "min": 0, "avg": len(flat) + 1}.get(op, len(flat) - 1)
        budget = np.expm1(steps * format.unit_roundoff) * magnitude / divisor + steps * format.smallest_normal
        may_overflow = (magnitude > format.max) & np.isfinite(wide).all(0)
        # Libraries differ on whether a maximum keeps a NaN.
        return truth, np.where(may_overflow | (np.isnan(truth) & (not steps)), np.inf, np.nan_to_num(budget, posinf=0))


def _compare(got: np.ndarray, want: np.ndarray, budget: np.ndarray | None) -> tuple[float, float, float, str]:
    """The worst element's share of its budget, its error, that budget, and a sentence about it."""
    with np.errstate(all="ignore"):
        if budget is None:
            shares = np.where(_differ(got, want), np.inf, 0.0)
        else:
            got = got.astype(want.dtype)
            is_right = (got == want) | (np.isnan(got) & np.isnan(want)) | np.isinf(budget)
            shares = np.where(is_right, 0.0, np.nan_to_num(np.abs(got - want) / budget, nan=np.inf, posinf=np.inf))
        if (worst := float(shares.max(initial=0))) <= 1:
            return worst, 0.0, 0.0, ""
        wrong = np.flatnonzero(shares > 1)
        errors = np.abs(got[wrong].astype(np.clongdouble) - want[wrong].astype(np.clongdouble))
    largest = int(np.argmax(np.nan_to_num(errors, nan=np.inf)))
    at = wrong[largest]
    shown = [value.item() if budget is None else complex(value).real for value in (got[at], want[at])]
    note = f"{len(wrong)} of {want.size} wrong; element {at} is {shown[0]!r}, not {shown[1]!r}"
    return worst, float(errors[largest]), 0.0 if budget is None else float(budget[at]), note


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where the bits differ. One NaN is as good as another."""
    if first.dtype != second.dtype:
        return np.ones(first.shape, bool)
    word = min(first.itemsize, 8)  # bytes
    words = (np.ascontiguousarray(array).view(f"u{word}") for array in (first, second))
    differ = np.asarray(np.not_equal(*words).reshape(first.size, first.itemsize // word).any(1))
    return differ & ((first == first) | (second == second)) if differ.any() else differ


def _is_unwritten(got: np.ndarray, want: np.ndarray) -> bool:
    """Whether the wrong elements still hold what a check put there. If so, the receiver is at fault."""
    wrong = got[_differ(got, want)]
    return bool(np.all(wrong if wrong.dtype.kind == "b" else wrong.view(np.uint8) == POISON))


def _disagreements(exchanges: Sequence[Exchange], sample: str) -> Iterator[Mismatch]:
    """Replicas of a model drift apart unless an `all_reduce` gives all of them the very same bits."""
    answered = [exchange for exchange in exchanges if exchange.name == "all_reduce" and exchange.outputs]
    for other in answered[1:]:
        first, own = answered[0].outputs[0].reshape(-1), other.outputs[0].reshape(-1)
        if count := np.count_nonzero(_differ(first, own)):
            note = f"{count} of {own.size} elements differ from those of rank {answered[0].rank}"
            yield Mismatch(f"rank {other.rank}, bits", sample=sample, note=note, kernel="xccl_all_reduce")
