"""What a program should give, and its shape. Its source is run on our own tensors, and Paddle has no part in it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np

from parity.calls.truth import quietly, tracked
from parity.judge.arithmetic import Arithmetic, working
from parity.judge.compare import Expected, expected
from parity.judge.formats import FORMATS, numpy_dtype
from parity.judge.tracked import Tracked, gradients, stored
from parity.programs.program import Call, Program, Shape, is_buffer, is_float
from parity.programs.tensors import Discard, Invalid, Memory, Module, Runtime, Tensor

# A definition or Python itself raises one of these on a statement that means nothing.
MEANINGLESS = (
    Invalid, ArithmeticError, AssertionError, AttributeError, LookupError, NameError, NotImplementedError, TypeError,
    ValueError,
)  # fmt: skip
# The parts of a shape that can be read from the source.
_IN_SOURCE = {
    part: re.compile(pattern, re.MULTILINE)
    for part, pattern in {
        "if": r"\bif (?!self\.training)",
        "if-alone": r"^( *)if (?!self\.training).*:\n(\1 +.*\n)*\1 +.*$(?!\n\1 |\n\1else)",
        "training": r"self\.training",
        "while": r"\bwhile ",
        "for": r"\bfor ",
        "break": r"\b(break|continue)\b",
        "alias": r"^\s*v\d+ = ([xv]|self\.[wb])\d+( if |$)| else ([xv]|self\.[wb])\d+$",
        "shape": r"\.shape\b",
        "parameter": r"self\.w",
        "buffer": r"self\.b",
    }.items()
}
_REBINDS_INPUT = re.compile(r"^\s*(\w+, )*(x|self\.[wb])\d+(,|, .*)? =", re.MULTILINE)
_COUNTED_LOOP = re.compile(
    r"while (?:paddle\.logical_and\()?(v\d+) < (?:3|x\d+)\b.*\n(?: .*\n)* +\1 = \1 \+ 1$", re.MULTILINE
)
CONDITION = re.compile(r"\bif (.*?)(:$| else )", re.MULTILINE)


@dataclass(frozen=True)
class Truth:
    """`results` are named as the program's script names them."""

    results: list[Expected]
    shape: Shape


class Evaluation:
    """A program's model, on our own tensors."""

    def __init__(self, program: Program, arithmetic: Arithmetic, note: Callable[[str], None], nudge: int = 0) -> None:
        self._program, self._arithmetic = program, arithmetic
        self.runtime = Runtime(program.declarations, note, nudge)
        self._model = SimpleNamespace(training=True)
        self.scope: dict[str, Any] = {}

    def formats(self, call: Call) -> AbstractContextManager[None]:
        return quietly(self._arithmetic.working(call.amp or call.dtype, stepwise=True))

    def begin(self, call: Call) -> None:
        paddle = Module(self.runtime)
        self.scope = {"paddle": paddle, "F": paddle.nn.functional, "self": self._model, "inf": np.inf}
        for tensor in vars(self._model).values():
            if isinstance(tensor, Tensor):
                tensor.memory.readers = 0
        self.runtime.grad_enabled, self.runtime.under_amp, self.runtime.decisions = call.grad, bool(call.amp), 0

    def give(self, name: str, array: np.ndarray, grad: bool) -> Tensor:
        """Put an input, a parameter or a buffer in place."""
        owner, _, attribute = name.rpartition(".")
        holder = "buffer" if is_buffer(name) else "parameter" if owner else "input"
        tensor = Tensor(self.runtime, Memory(tracked(array, grad), holder), array.dtype.name)
        (vars(self._model) if owner else self.scope)[attribute] = tensor
        return tensor

    def tensor(self, name: str) -> Tensor:
        owner, _, attribute = name.rpartition(".")
        tensor = (vars(self._model) if owner else self.scope)[attribute]
        if not isinstance(tensor, Tensor):
            raise Invalid(f"{name} is no tensor")
        return tensor

    def execute(self, source: str) -> None:
        for part in parts_in(source):
            self.runtime.note(part)
        exec(_compiled(source), self.scope)  # the source is the generator's own

    def results(self) -> Iterator[Expected]:
        """Make each call. All is read at the end, since a later call must leave an earlier one's results alone."""
        program, held = self._program, dict[str, tuple[Tensor, Call]]()
        shares: dict[str, list[Expected]] = {}
        for number, call in enumerate(program.calls):
            with self.formats(call):
                for name, array in program.state.items() if not number else ():
                    self.give(name, array, program.wants_gradient(name, array))
                if self._prepare(call):
                    shares = {name: parts for name, parts in shares.items() if "self." not in name}
                self.begin(call)
                leaves = {f"gradient of {name}": self.tensor(name) for name in program.state}
                for name, array in call.inputs.items():
                    tensor = self.give(name, array, program.wants_gradient(name, array))
                    held[f"{name} after call {number}"] = tensor, call
                    leaves[f"gradient of {name} in call {number}"] = tensor
                self.execute(program.body)
                outputs = [self.tensor(name) for name in program.outputs]
                for part in _of_outputs(outputs):
                    self.runtime.note(part)
                held |= {f"output {i} of call {number}": (output, call) for i, output in enumerate(outputs)}
                for want in _gradients(outputs, leaves) if call.grad else ():
                    shares.setdefault(want.name, []).append(want)
        held |= {name: (self.tensor(name), program.calls[-1]) for name in program.state}
        for name, (tensor, call) in sorted(held.items(), key=lambda item: not item[0].startswith("output")):
            with self.formats(call):
                is_cast = call.amp and name.startswith("output") and tensor.dtype in FORMATS  # as the script does
                yield _expected(name, tensor.read(), "float32" if is_cast else tensor.dtype)
        yield from map(_accumulated, shares.values())

    def _prepare(self, call: Call) -> bool:
        """Do to the model what comes before the call. Returns whether that clears its gradients."""
        if call.before in ("train", "eval", "reload"):
            self._model.training = call.before != "eval"
        if call.before not in ("to", "set_value", "reload"):
            return False
        for name, first in self._program.state.items():
            tensor, is_halved = self.tensor(name), call.before == "set_value" and not is_buffer(name)
            if is_float(first):
                content = tensor.read()
                array = (content.value / (1 + is_halved)).astype(numpy_dtype(call.dtype))
                memory = self.give(name, array, self._program.wants_gradient(name, first)).memory
                if content.error is not None:
                    memory.content.error, memory.content.depth = (
                        content.error + FORMATS[call.dtype].spacing(np.abs(array.astype(float))),
                        2,
                    )
        return True


def truth_of(program: Program, arithmetic: Arithmetic) -> Truth:
    """Raises `Discard` if the program can prove nothing, and one of `MEANINGLESS` if it is no program."""
    if _REBINDS_INPUT.search(program.body):
        raise Invalid("an input's name is given to another tensor")
    if program.body.count("while ") > len(_COUNTED_LOOP.findall(program.body)):
        raise Invalid("wrong numbers could make a loop endless")
    shape = set(parts_of_history(program))
    results = list(Evaluation(program, arithmetic, shape.add).results())
    if any(want.budget is not None and not np.isfinite(want.budget + want.value).all() for want in results):
        raise Discard("its numbers leave the ordinary range")
    if not any(want.name.startswith("output") and want.value.any() and want.conclusive for want in results):
        raise Discard("zeros would pass")
    if (inverted := CONDITION.sub(r"if not (\1)\2", program.body)) != program.body:  # a graph holds both branches
        list(Evaluation(replace(program, body=inverted), arithmetic, shape.add).results())
    # The tracked functions know when a decision is close, but a definition may decide on plain values.
    for nudge in (1, -1) if program.declarations else ():
        if not all(map(_is_near, results, Evaluation(program, arithmetic, shape.add, nudge).results())):
            raise Discard("rounding could flip a decision")
    return Truth(results, frozenset(shape))


def parts_in(source: str) -> list[str]:
    return [part for part, pattern in _IN_SOURCE.items() if pattern.search(source)]


def parts_of_history(program: Program) -> list[str]:
    calls, differ = program.calls, any(map(program.open_axes, program.inputs))
    given = {**calls[0].inputs, **{name: array for name, array in program.state.items() if not is_buffer(name)}}
    present = {
        "grad": program.has_gradients,
        "frozen": program.has_gradients
        and any(is_float(value) and name in program.frozen for name, value in given.items()),
        "second-call": len(calls) > 1,
        "no_grad-first": any(after.grad > before.grad for before, after in itertools.pairwise(calls)),
        "no_grad-later": any(after.grad < before.grad for before, after in itertools.pairwise(calls)),
        "other-sizes": differ,
        "open-sizes": differ and program.open_sizes,
        "amp": any(call.amp for call in calls),
        "deferred": any(call.deferred and call.grad for call in calls),
        "integer-buffer": not all(map(is_float, program.state.values())),
    }
    events = [program.export, *(call.before for call in calls)]
    return [*(part for part, is_there in present.items() if is_there), *filter(None, events)]


def upstream(shape: list[int], output: int) -> np.ndarray:
    """The gradient that an output is given. The script has the same formula, and each value is exact in any dtype."""
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) * 5 + output) % 7 / 4 - 0.625


def _of_outputs(outputs: list[Tensor]) -> Iterator[str]:
    if any(output.memory.holder in ("parameter", "buffer") for output in outputs):
        raise Invalid("it returns its own state")
    if any(output.memory.holder for output in outputs):
        yield "returns-input"
    if any(output.memory.readers and (output.positions is not None or not output.memory.holder) for output in outputs):
        yield "returns-operand"
    if len({output.memory for output in outputs}) < len(outputs):
        yield "returns-twice"


def _gradients(outputs: list[Tensor], leaves: Mapping[str, Tensor]) -> Iterator[Expected]:
    wanting = {name: tensor for name, tensor in leaves.items() if tensor.takes_gradient}
    used = {i: output for i, output in enumerate(outputs) if output.takes_gradient}
    upstreams = [Tracked(upstream(output.shape, i)) for i, output in used.items()]
    slopes = gradients(
        [output.read() for output in used.values()], upstreams, [leaf.read() for leaf in wanting.values()]
    )
    for (name, tensor), slope in zip(wanting.items(), slopes, strict=True):
        yield _expected(name, stored(slope), tensor.dtype)


def _expected(name: str, value: Any, dtype: str) -> Expected:
    """Under AMP the budget is that of half precision, while the tensor keeps its dtype."""
    want = expected(
        name, value, working().storage.name if value.dtype.kind == "f" and value.error is not None else dtype
    )
    return replace(want, dtype=dtype, signed_zeros=False, unbiased=False)


def _accumulated(shares: list[Expected]) -> Expected:
    if len(shares) == 1:
        return shares[0]
    unit = FORMATS[shares[-1].dtype].unit_roundoff * len(shares)
    budgets = [(0.0 if want.budget is None else want.budget) + unit * np.abs(want.value) for want in shares]
    value = np.sum([want.value for want in shares], 0)
    return replace(shares[-1], value=np.asarray(value), budget=np.asarray(np.sum(budgets, 0)))


def _is_near(want: Expected, other: Expected) -> bool:
    if want.budget is None or want.value.shape != other.value.shape:
        return np.array_equal(want.value, other.value)
    return bool(np.all(np.abs(want.value - other.value) <= want.budget))


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<program>", "exec")
