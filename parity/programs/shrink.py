"""Shrinking a program that goes wrong, so that its shape holds only what the fault needs.

Invariant: each step gives a program that has a truth, has no new part in its shape, is simpler by
`_complexity`, and still goes wrong. A new part could bring in another fault, and hide this one. The passes need not
keep a program valid: most of what they propose has no truth, and costs no call of the device.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.judge.arithmetic import Arithmetic
from parity.judge.formats import numpy_dtype
from parity.programs.program import TENSOR_NAME, Program, is_float
from parity.programs.tensors import Discard
from parity.programs.truth import CONDITION, MEANINGLESS, Evaluation, Truth, truth_of

Pass = Callable[[Program], Iterator[Program]]
_MOST_RUNS = 150
_ORDINARY = np.random.default_rng(0).normal(size=101).round(2)
_STAND_INS = ("{}", "{} * 2.0", "{}.reshape([-1])", "{}.scale_(2.0)")  # for any operation, a view, and a write
_OPERATIONS = ast.Call | ast.BinOp | ast.IfExp | ast.Subscript | ast.UnaryOp


def shrink(
    program: Program, truth: Truth, arithmetic: Arithmetic, is_wrong: Callable[[Program, Truth], bool]
) -> tuple[Program, Truth]:
    tried: set[str] = set()
    runs, has_shrunk = 0, True

    def step(simplify: Pass) -> tuple[Program, Truth] | None:
        nonlocal runs
        for candidate, its_truth in _with_truths(simplify(program), arithmetic, tried) if runs < _MOST_RUNS else ():
            if its_truth.shape <= truth.shape and _complexity(candidate, its_truth) < _complexity(program, truth):
                runs += 1
                if is_wrong(candidate, its_truth):
                    return candidate, its_truth
        return None

    while has_shrunk:
        has_shrunk = False
        for simplify in PASSES:
            while simpler := step(simplify):
                (program, truth), has_shrunk = simpler, True
    return program, truth


def neighbours(program: Program, arithmetic: Arithmetic) -> Iterator[tuple[Program, Truth]]:
    """The programs that lack one statement of this one, or one thing in its history."""
    return _with_truths(itertools.chain(_fewer_statements(program), _shorter_history(program)), arithmetic, set())


def _with_truths(
    programs: Iterator[Program], arithmetic: Arithmetic, tried: set[str]
) -> Iterator[tuple[Program, Truth]]:
    for program in map(Program.pruned, programs):
        if program.inputs and (key := _fingerprint(program)) not in tried:
            tried.add(key)
            try:
                truth = truth_of(program, arithmetic)
            except (Discard, *MEANINGLESS):
                continue
            yield program, truth


def _complexity(program: Program, truth: Truth) -> tuple[int, ...]:
    lines = len(program.body.splitlines())
    return len(truth.shape), len(program.calls), lines, len(program.outputs), len(program.state), len(program.body)


def _fingerprint(program: Program) -> str:
    calls = [
        (*(operand.tobytes() for operand in call.inputs.values()), *list(vars(call).values())[1:])
        for call in program.calls
    ]
    return repr([str(program), calls, list(program.state), sorted(program.frozen), program.open_sizes, program.export])


def _shorter_history(program: Program) -> Iterator[Program]:
    calls = program.calls
    for i in range(len(calls)) if len(calls) > 1 else ():
        if calls[i].dtype == calls[0].dtype and (i or calls[1].before != "to"):
            yield replace(program, calls=(*calls[:i], *calls[i + 1 :]))
    yield replace(program, export="")
    yield from (replace(program, open_sizes=False), replace(program, frozen=frozenset()))
    for change in ({"grad": False}, {"grad": True}, {"amp": ""}, {"deferred": False}):
        yield replace(program, calls=tuple(replace(call, **change) for call in calls))
    for i, call in enumerate(calls):
        plain_call = replace(call, before="" if call.before != "to" else "to")
        same_inputs = {name: operand.astype(call.inputs[name].dtype) for name, operand in calls[0].inputs.items()}
        for changed in (plain_call, replace(call, inputs=same_inputs)):
            yield replace(program, calls=(*calls[:i], changed, *calls[i + 1 :]))


def _earlier_outputs(program: Program) -> Iterator[Program]:
    """Return one tensor alone, or one fewer, and compute nothing after the last statement that has a part in it."""
    outputs, variables = program.outputs, dict.fromkeys(re.findall(r"\bv\d+\b", program.body))
    fewer = [tuple(name for name in outputs if name != dropped) for dropped in outputs if len(outputs) > 1]
    swapped = [tuple(new if name == old else name for name in outputs) for old in outputs for new in variables]
    for kept in [*((name,) for name in variables), *fewer, *(names for names in swapped if len(set(names)) > 1)]:
        statements = [ast.unparse(statement) for statement in ast.parse(program.body).body]
        while statements and not set(kept) & set(TENSOR_NAME.findall(statements[-1])):
            statements.pop()
        yield replace(program, outputs=kept, body="\n".join(statements))
        yield replace(program, outputs=kept)


def _fewer_statements(program: Program) -> Iterator[Program]:
    """Drop a statement, or put one of its blocks in its place. What it defined is then one of the tensors it read."""

    def replacements(node: ast.AST) -> Iterator[list[ast.stmt]]:
        if isinstance(node, ast.stmt):
            yield from ([], *filter(None, [getattr(node, "body", None), getattr(node, "orelse", None)]))

    for node, body in _edits(program.body, replacements):
        yield replace(program, body=body)
        target, *others = TENSOR_NAME.findall(ast.unparse(node)) or [""]
        for other in dict.fromkeys(others) if isinstance(node, ast.Assign) else ():
            yield _renamed(replace(program, body=body), target, other)


def _given_instead(program: Program) -> Iterator[Program]:
    """Make an input of what a statement computes, of a condition, and of a parameter or a buffer."""
    number = 1 + max(int(digits) for name in TENSOR_NAME.findall(str(program)) for digits in re.findall(r"\d+", name))
    statements = ast.parse(program.body).body
    for i, statement in enumerate(statements):
        name = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else ""
        with contextlib.suppress(Discard, *MEANINGLESS):
            values = _values(replace(program, body="\n".join(map(ast.unparse, statements[: i + 1]))), name)
            ordinary = [
                np.resize(_ORDINARY, value.shape).astype(value.dtype) if is_float(value) else value for value in values
            ]
            # An input that takes a gradient cannot be written to.
            for form, given in itertools.product(
                (f"x{number}", f"x{number} * 2.0", f"x{number} * 1"), (ordinary, values)
            ):
                lines = [*map(ast.unparse, statements[:i]), f"{name} = {form}", *map(ast.unparse, statements[i + 1 :])]
                yield _with_input(replace(program, body="\n".join(lines)), f"x{number}", given)
    for condition, outcome in itertools.product(CONDITION.finditer(program.body), (True, False)):
        body = f"{program.body[: condition.start(1)]}x{number}{program.body[condition.end(1) :]}"
        yield _with_input(replace(program, body=body), f"x{number}", [np.array(outcome)] * len(program.calls))
    for name, array in program.state.items():
        yield replace(program, state={other: kept for other, kept in program.state.items() if other != name})
        values = [array.astype(numpy_dtype(call.dtype)) if is_float(array) else array for call in program.calls]
        frozen = program.frozen | ({f"x{number}"} if not program.wants_gradient(name, array) else set())
        yield _with_input(_renamed(replace(program, frozen=frozen), name, f"x{number}"), f"x{number}", values)


def _simpler_expressions(program: Program) -> Iterator[Program]:
    """Put an operand in the place of an expression, as it is, scaled or as a view; and simplify an index."""

    def replacements(node: ast.AST) -> Iterator[ast.AST]:
        texts: list[str] = []
        if isinstance(node, _OPERATIONS):
            names = list(dict.fromkeys(TENSOR_NAME.findall(ast.unparse(node))))
            texts += [form.format(name) for form in _STAND_INS for name in names]
            texts += [ast.unparse(child) for child in ast.iter_child_nodes(node) if isinstance(child, _OPERATIONS)]
        if isinstance(node, ast.Subscript):
            items = [ast.unparse(item) for item in getattr(node.slice, "elts", []) if isinstance(node.slice, ast.Tuple)]
            items = items or [ast.unparse(node.slice)]
            for i, simpler in ((i, simpler) for i in range(len(items)) for simpler in ([], [":"], [":1"])):
                texts.append(f"{ast.unparse(node.value)}[{', '.join([*items[:i], *simpler, *items[i + 1 :]]) or ':'}]")
        if isinstance(node, ast.AugAssign):
            texts.append(f"{ast.unparse(node.target)} = {ast.unparse(node.value)}")
        for text in texts:
            statement = ast.parse(text).body[0]
            yield statement.value if isinstance(statement, ast.Expr) else statement

    return (replace(program, body=body) for _, body in _edits(program.body, replacements))


def _edits(body: str, replacements: Callable[[ast.AST], Iterator[object]]) -> Iterator[tuple[ast.AST, str]]:
    """Each node, last first, with the source that each of its replacements gives."""
    tree = ast.parse(body)
    for position, node in reversed(list(enumerate(ast.walk(tree)))):
        for replacement in replacements(node):
            twin = copy.deepcopy(tree)
            source = ast.unparse(_Replacer(list(ast.walk(twin))[position], replacement).visit(twin))
            with contextlib.suppress(SyntaxError):  # as for an empty block, or a `break` outside its loop
                compile(source, "<program>", "exec")
                yield node, source


class _Replacer(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: object) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self._new if node is self._old else self.generic_visit(node)


def _renamed(program: Program, old: str, new: str) -> Program:
    body = TENSOR_NAME.sub(lambda name: new if name[0] == old else name[0], program.body)
    return replace(
        program, body=body, outputs=tuple(dict.fromkeys(new if output == old else output for output in program.outputs))
    )


def _with_input(program: Program, name: str, values: list[np.ndarray]) -> Program:
    calls = (
        replace(call, inputs={**call.inputs, name: value}) for call, value in zip(program.calls, values, strict=True)
    )
    return replace(program, calls=tuple(calls))


def _values(program: Program, name: str) -> list[np.ndarray]:
    """What a variable holds at the end of each call."""
    results = Evaluation(replace(program, outputs=(name,)), Arithmetic(), lambda part: None).results()
    return [want.value.astype(numpy_dtype(want.dtype)) for want in results if want.name.startswith("output")]


PASSES: tuple[Pass, ...] = (
    _shorter_history,
    _earlier_outputs,
    _fewer_statements,
    _given_instead,
    _simpler_expressions,
)
