"""Generating a program: an outline of its history, then its statements, then the inputs of its later calls."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from parity.programs import statements as write
from parity.programs.catalogue_calls import catalogue_call
from parity.programs.draft import BATCH, Draft
from parity.programs.ground import Ground
from parity.programs.program import PREDICTOR, TENSOR_NAME, Call, Program, is_float
from parity.programs.tensors import Discard, Invalid
from parity.programs.truth import MEANINGLESS, Truth, parts_of_history, truth_of
from parity.vocabulary import FLOATS

_ATTEMPTS = 30
_MOST_OUTPUTS = 3


@dataclass(frozen=True)
class Theme:
    """Programs of a few sorts of statement meet more faults than those of all sorts do. A writer may repeat."""

    writers: Sequence[Callable[[Draft], None]]
    steps: int = 4  # the most writers that one program has
    histories: int = 4  # one program in so many is called more than once
    has_events: bool = False
    gradients: int = 2  # programs in three that are differentiated


THEMES = {
    "views": Theme(
        [write.view, write.in_place, write.in_place, write.assignment, write.arithmetic], steps=5, gradients=1
    ),
    "indexing": Theme([write.subscript, write.subscript, write.scattered_assignment, write.arithmetic], 3, 0),
    "control": Theme([write.branch, write.loop, write.arithmetic, write.arithmetic]),
    "fusions": Theme([write.chain, write.chain, write.arithmetic], steps=2, histories=2),
    "catalogue": Theme(
        [catalogue_call, catalogue_call, catalogue_call, write.arithmetic, write.view, write.cast], 4, 0
    ),
    "histories": Theme([write.chain, write.arithmetic, write.arithmetic, write.by_mode, write.buffered], 2, 1, True, 3),
}


def generate(theme: Theme, ground: Ground, random: Random, discarded: Counter[str]) -> tuple[Program, Truth] | None:
    """A program on open ground, or None if none is found. The reasons of those that prove nothing are counted."""
    for _ in range(_ATTEMPTS):
        try:
            program = _program(theme, ground, random)
            truth = truth_of(program, ground.arithmetic)
            ground.require_open(truth.shape)
            return program, truth
        except Discard as reason:
            discarded[str(reason)] += 1
        except MEANINGLESS:
            continue
    return None


def _program(theme: Theme, ground: Ground, random: Random) -> Program:
    outline = Program("", (), {}, _history(theme, ground, random), export=ground.export)
    ground.require_open(parts_of_history(outline))
    draft = Draft(outline, ground, random)
    with draft.evaluation.formats(draft.call):
        draft.given(draft.sizes(), prefix="x")
        for _ in range(2 + draft.below(theme.steps - 1)):
            _write(draft, draft.pick(theme.writers))
        outputs = _outputs(draft)
    inputs = {name: array for name, array in draft.arrays.items() if name.startswith("x")}
    later = [replace(call, inputs=_redrawn(draft, inputs, call.dtype, theme)) for call in outline.calls[1:]]
    program = replace(
        outline,
        body="\n".join(draft.lines),
        outputs=outputs,
        state={name: array for name, array in draft.arrays.items() if name not in inputs},
        calls=(replace(draft.call, inputs=inputs), *later),
        frozen=frozenset(draft.frozen),
        declarations=draft.declarations,
    ).pruned()
    if not program.inputs:
        raise Invalid("it has no input")
    mode, differ = ground.subject.mode, any(map(program.open_axes, program.inputs))
    return replace(
        program,
        open_sizes=differ and (mode == "static" or bool(ground.export) or (mode == "to_static" and draft.one_in(2))),
    )


def _write(draft: Draft, writer: Callable[[Draft], None]) -> None:
    """A writer gets a few tries. What a failed one has left in the draft is harmless, as the truth is computed anew."""
    for _ in range(4):
        with contextlib.suppress(Discard, *MEANINGLESS):
            return writer(draft)


def _outputs(draft: Draft) -> tuple[str, ...]:
    """What nothing reads would otherwise go unseen. Any other tensor that is returned gets a second reader so."""
    names = [name for name in draft.names if draft[name].memory.holder not in ("parameter", "buffer")]
    computed, uses = [name for name in names if name.startswith("v")], TENSOR_NAME.findall("\n".join(draft.lines))
    unread = [name for name in computed if uses.count(name) == 1 or name == computed[-1]]
    outputs = [*unread[-_MOST_OUTPUTS:], *(draft.pick(computed) for _ in range(draft.below(3)))]
    return tuple(dict.fromkeys(outputs or [draft.pick(computed)]))


def _history(theme: Theme, ground: Ground, random: Random) -> tuple[Call, ...]:
    """The calls, as yet with no inputs."""
    below, dtype = random.randrange, ground.subject.precision
    grad = ground.export != PREDICTOR and below(3) < theme.gradients
    if not theme.histories or below(theme.histories):
        return (Call({}, dtype, grad=grad),)
    if not theme.has_events:
        return Call({}, dtype, grad=grad), Call({}, dtype, grad=grad)
    dtypes = [name for name in FLOATS if name in ground.precisions and name != dtype]
    events = ["", "", "", "eval", "eval", "train", "set_value", "reload", *["to"] * 2 * bool(dtypes)]
    calls: list[Call] = []
    for number in range(2 + below(2)):
        before = events[below(len(events))] if number else ["", "", "eval"][below(3)]
        before = "" if before == "reload" and dtype != calls[0].dtype else before
        dtype = dtypes[below(len(dtypes))] if before == "to" else dtype
        amp = "float16" if "O1" in ground.precisions and dtype == "float32" and not below(5) else ""
        calls.append(Call({}, dtype, before, grad and below(2) > 0, amp))
    may_wait = all(call.before in ("", "eval", "train") for call in calls)
    return tuple(replace(call, deferred=may_wait and not below(3)) for call in calls)


def _redrawn(draft: Draft, inputs: dict[str, np.ndarray], dtype: str, theme: Theme) -> dict[str, np.ndarray]:
    """Other values, and most often another batch size. An event meets a stale cache only at the same size."""
    batch = draft.pick([7, 6, 8, 2, 1, *[BATCH] * (7 if theme.has_events else 1)])
    return {
        name: draft.drawn(
            draft.domains[name],
            [batch if size == BATCH else size for size in array.shape],
            dtype if is_float(array) else array.dtype.name,
        )
        for name, array in inputs.items()
    }
