"""A statement that calls any op of the catalogue, from its declaration alone, on tensors that the draft has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from parity.cases.op import DtypeUnderTest, Op, Tensor, call
from parity.cases.ops import catalogue, is_shipped
from parity.cases.recipes import attrs_label, is_included, reason_for, takes_any_rank, typical_sizes
from parity.cases.samples import leaves, replaced
from parity.judge.tracked import plain
from parity.programs.draft import Draft
from parity.programs.tensors import Invalid
from parity.vocabulary import CROSSED, FLOATS

_TRIES = 6  # at sizes for which one of the op's tensors is like one of the draft's
_MOST_ELEMENTS = 400


class _Name(str):
    __repr__ = str.__str__


@cache
def chainable(dtype: str, mode: str) -> list[Op]:
    """The ops that are a public function of their arguments alone, and have a definition.

    Those of `incubate` are fused by hand, and the CPU can run few of them.
    """

    def fits(op: Op) -> bool:
        special = op.run or op.random or op.mutates or op.free or op.flags or op.if_registered or op.widens
        is_plain = op.truth and not special and not op.api.startswith(("Tensor.__", "Tensor.astype", "_", "incubate."))
        return bool(is_plain) and is_shipped(op) and dtype in op.dtypes and mode.replace("sot", "to_static") in op.modes

    return [op for op in catalogue().values() if fits(op) and op.kernels[0] != "cast"]


def catalogue_call(draft: Draft) -> None:
    ground, dtype = draft.ground, draft.call.dtype
    op = draft.pick(chainable(dtype, ground.subject.mode))
    if ground.not_on_cpu.intersection(op.kernels):
        raise Invalid("the CPU could not say whether a fault is the device's")
    form, attrs = draft.pick(list(op.forms)), draft.pick([{}, *op.settings]) if draft.one_in(2) else {}
    made, in_hand = _fitted(draft, op, form, attrs)
    if draft.declarations.setdefault(op.api, op.name) != op.name:
        raise Invalid("the program calls this API by another declaration")
    names: list[str] = []

    def argument(tensor: Tensor) -> _Name:
        fitting = _fitting(draft, tensor)
        if in_hand in fitting and in_hand not in names:
            names.append(in_hand)
        elif fitting and draft.one_in(2):
            names.append(draft.pick(fitting))
        else:
            names.append(draft.given(tensor.shape, tensor.domain, tensor.dtype or "", grad=op.grad and tensor.grad))
        has_no_gradient = draft[names[-1]].takes_gradient and not (op.grad and tensor.grad)
        return _Name(names[-1] + ".detach()" * has_no_gradient)

    args, kwargs = replaced(replaced((made.args, made.kwargs), Tensor, argument), DtypeUnderTest, lambda _: dtype)
    sample = "/".join(filter(None, [form, attrs_label(attrs), *_styles(draft, names), CROSSED]))
    grad, prefixes = draft.has_gradients, (dtype, ground.subject.mode, *["grad"] * draft.has_gradients)
    if (
        not is_included(op, sample, grad)
        or reason_for(op.not_on_cpu, sample, *prefixes)
        or ground.is_listed(op, sample, grad)
    ):
        raise Invalid("the op's own checks leave this call out, or know that it is wrong")
    texts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    if op.api.startswith("Tensor."):
        member = f"{texts[0]}.{op.api.removeprefix('Tensor.')}"
        draft.assign(member if op.api.endswith("T") else f"{member}({', '.join(texts[1:])})")
    else:
        draft.assign(f"paddle.{op.api}({', '.join(texts)})".replace("paddle.nn.functional.", "F."))


def _fitted(draft: Draft, op: Op, form: str, attrs: dict[str, Any]) -> tuple[call, str]:
    """A call of the op, and the tensor in hand. If no sizes make it fit, the call starts from new inputs."""
    in_hand, typical = draft.recent(), typical_sizes(op, form)
    own = draft[in_hand].shape
    for _ in range(_TRIES):
        if takes_any_rank(op, form):
            sizes = (
                own if op.ranks[0] <= len(own) <= op.ranks[1] and (not attrs or len(own) == len(typical)) else typical
            )
        else:
            sizes = [draft.pick([*own, min(size, 4)]) for size in typical]
        made = op.call_for(form, tuple(sizes), attrs)
        if made and any(in_hand in _fitting(draft, tensor) for tensor in leaves((made.args, made.kwargs), Tensor)):
            break
    else:
        made = op.call_for(form, typical, attrs)
    tensors = leaves((made.args, made.kwargs), Tensor) if made else []
    if not made or not tensors or not all(0 < np.prod(tensor.shape) <= _MOST_ELEMENTS for tensor in tensors):
        raise Invalid("it has no small call")
    return made, in_hand


def _fitting(draft: Draft, declared: Tensor) -> list[str]:
    """The draft's tensors that have this one's sizes, and lie well inside its domain."""
    domain = declared.domain
    if declared.dtype or domain.source:
        return []

    def is_inside(values: np.ndarray) -> bool:
        clear_of_zero = domain.zero or np.abs(values).min() > 0.05
        return domain.low + 0.01 < values.min() and values.max() < domain.high - 0.01 and clear_of_zero

    return draft.floats(lambda x: x.shape == list(declared.shape) and is_inside(plain(x.read())))


def _styles(draft: Draft, names: Sequence[str]) -> Iterator[str]:
    """What the names of the op's own samples would say of these arguments."""
    tensors = [draft[name] for name in names]
    floats = np.concatenate([[], *(plain(tensor.read()).ravel() for tensor in tensors if tensor.dtype in FLOATS)])
    if len(np.unique(floats)) < len(floats) or np.any(floats * 2 == np.rint(floats * 2)):
        yield from ("ties", "zeros", "constant")
    if np.abs(floats).max(initial=0) > 10:
        yield from ("wide", "offset")
    if any(tensor.positions is not None or tensor.memory.sealed for tensor in tensors):
        yield from ("transposed", "sliced")
    yield f"rank:{tensors[0].ndim}"
    yield from (f"one:{axis}" for axis, size in enumerate(tensors[0].shape) if size == 1)
    yield from (f"frozen:{i}" for i, tensor in enumerate(tensors) if draft.has_gradients and not tensor.takes_gradient)
    yield from ("unused:0", "unused:1") if draft.has_gradients else ()
