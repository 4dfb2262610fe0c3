"""The first statement of a model after which its graph differs from eager mode, on the same device.

A function is cut off after a statement, and made to return a projection of each tensor that it then holds. The
bisection starts at the model's `forward`, and goes on into whichever function that statement calls is wrong alone.
"""

from __future__ import annotations

import ast
import copy
import inspect
import itertools
import os
import sys
import tempfile
import textwrap
import types
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import paddle

from parity import protocol
from parity.protocol.training import WrongStatement, name_of
from parity.worker.recording.sites import is_the_users
from parity.worker.training import tensors
from parity.worker.training.job import Job
from parity.worker.training.randomness import without_dropout
from parity.worker.training.reference.replica import eagerly

_TOLERANCE = 1e-3  # of a tensor's norm. Both sides have the same kernels, and a run has failed already
_NUMBERS = itertools.count()
_REWRITES = (
    ((ast.If, ast.IfExp, ast.While), "give each branch a new tensor of its own, as in y = x * 1, or use paddle.where"),
    ((ast.Expr,), "use the function that returns a new tensor, and assign its result"),
)


def locate(job: protocol.training.Job, full_graphs: Sequence[bool]) -> WrongStatement | None:
    """`full_graphs` has the values of `to_static`'s argument to try."""
    spec = Job.from_message(job)
    with paddle.utils.unique_name.guard():
        model = spec.build_model()
    held = tensors.model_tensors(model)
    objective = spec.objective(model)
    inputs = [paddle.to_tensor(array) for array in objective.inputs_of(spec.batches[0])]

    def reset() -> None:
        for key, tensor in held.items():
            tensors.assign(tensor, spec.weights[name_of(key)])
            tensor.clear_gradient(False) if not tensor.stop_gradient else None
        paddle.seed(0)

    model.train()
    with tempfile.TemporaryDirectory() as folder, without_dropout():
        reset()
        with eagerly():
            calls = _calls_of(lambda: objective.apply(model, inputs))
        searches = (_Search(list(tensors.trainable(model).values()), reset, folder, graph) for graph in full_graphs)
        return next(filter(None, (search.within(calls) for search in searches)), None)


@dataclass
class _Call:
    """A call of one of the user's functions. `line` is the caller's."""

    code: types.CodeType
    globals: dict
    variables: dict  # those that hold tensors, as they were on entry
    others: dict
    line: int
    callees: list[_Call] = field(default_factory=list)


def _calls_of(run: Callable[[], Any]) -> list[_Call]:
    outermost: list[_Call] = []
    stack: list[tuple[types.FrameType, _Call]] = []

    def profile(frame: types.FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if event == "return" and stack and stack[-1][0] is frame:
            stack.pop()
        if event == "call" and is_the_users(code.co_filename, "") and not code.co_name.startswith(("<", "__")):
            variables = {name: value for name, value in frame.f_locals.items() if _tensors(value)}
            if variables:
                others = {name: value for name, value in frame.f_locals.items() if name not in variables}
                call = _Call(code, frame.f_globals, _copied(variables), others, stack[-1][0].f_lineno if stack else 0)
                (stack[-1][1].callees if stack else outermost).append(call)
                stack.append((frame, call))

    sys.setprofile(profile)
    try:
        run()
    finally:
        sys.setprofile(None)
    return outermost


@dataclass
class _Search:
    weights: list
    reset: Callable[[], None]
    folder: str
    full_graph: bool

    def within(self, calls: Sequence[_Call]) -> WrongStatement | None:
        return next(filter(None, map(self._in_call, calls)), None)

    def _in_call(self, call: _Call) -> WrongStatement | None:
        try:
            lines, start = inspect.getsourcelines(call.code)
            (function,) = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), start - 1).body
        except (OSError, SyntaxError):  # it has no source
            return None
        assert isinstance(function, ast.FunctionDef)
        cuts = list(_cuts(function.body, call))
        difference = self._difference(call, function.body, whole=True)
        if not difference:
            return self.within(call.callees)  # a function that cannot be run alone may still call a wrong one
        right, wrong = -1, len(cuts) - 1
        while wrong - right > 1:
            middle = (right + wrong) // 2
            if found := self._difference(call, _up_to(function.body, cuts[middle])):
                wrong, difference = middle, found
            else:
                right = middle
        statement = cuts[wrong]
        span = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
        kinds = (statement, *(node for node in ast.walk(statement) if isinstance(node, ast.IfExp)))
        rewrite = next((text for types_, text in _REWRITES if any(isinstance(node, types_) for node in kinds)), "")
        own = WrongStatement(call.code.co_filename, statement.lineno, *difference, rewrite)
        return self.within([callee for callee in call.callees if callee.line in span]) or own

    def _difference(self, call: _Call, body: list, whole: bool = False) -> tuple[str, float, float] | None:
        """What first differs, with its worst element in the graph and in eager mode."""
        try:
            with eagerly():
                held = {} if whole else self._compiled(call, body, "locals()")(*_copied(call.variables).values())
                names = [name for name, value in held.items() if _floats(value)]
                function = self._compiled(call, body, "None" if whole else f"_project([{', '.join(names)}])")
                eager = self._results(function, call, whole)
            graph = self._results(paddle.jit.to_static(function, full_graph=self.full_graph), call, whole)
        except Exception:  # what is left of a function may not run at all
            return None
        floor = max((np.linalg.norm(value) for name, value in eager.items() if name != "a value"), default=0) / 1e3
        for name, want in eager.items():
            got = graph[name] if graph[name].shape == want.shape else np.full(want.shape, np.inf)
            room = _TOLERANCE * (np.sqrt(want[1]) if name == "a value" else np.linalg.norm(want) + floor)
            errors = np.abs(got - want)[0] if name == "a value" else np.linalg.norm(got - want)
            if np.isfinite(want).all() and not np.all(errors <= room):
                place = np.unravel_index(np.argmax(np.nan_to_num(np.abs(got - want), nan=np.inf)), want.shape)
                return name.partition(" #")[0], float(got[place]), float(want[place])
        return None

    def _results(self, function: Callable, call: _Call, whole: bool) -> dict[str, np.ndarray]:
        self.reset()
        leaves = _copied(call.variables)
        # The function may write to its arguments, which a leaf does not allow.
        arguments = _mapped(lambda x: x if x.stop_gradient else x.clone(), leaves)
        returned = function(*arguments.values())
        projections = _project(returned) if whole else returned
        if not projections.stop_gradient:
            projections[0].sum().backward()
        sources = [tensor for tensor in (*_floats(leaves), *self.weights) if not tensor.stop_gradient]
        gradients = (
            np.zeros(source.shape) if source.grad is None else tensors.to_numpy(source.grad) for source in sources
        )
        return {
            "a value": projections.numpy(),
            **{f"a gradient #{i}": gradient for i, gradient in enumerate(gradients)},
        }

    def _compiled(self, call: _Call, body: list, result: str) -> Callable:
        """`to_static` reads a function's source, so that must lie in a file."""
        number = next(_NUMBERS)
        others = [f"{name} = _others[{name!r}]" for name in call.others]
        statements = textwrap.indent("\n".join([*others, *map(ast.unparse, body), f"return {result}"]), "    ")
        statements = statements.replace("super()", "super(_others['__class__'], self)")
        source = f"def cut_{number}({', '.join(call.variables)}):\n{statements}\n"
        path = os.path.join(self.folder, f"cut_{number}.py")
        with open(path, "w", encoding="utf-8") as file:
            file.write(source)
        scope = {**call.globals, "_project": _project, "_others": call.others}
        exec(compile(source, path, "exec"), scope)  # it is a part of the user's own model
        return scope[f"cut_{number}"]


def _cuts(body: Sequence[ast.stmt], call: _Call) -> Iterator[ast.stmt]:
    """The statements after which a function can be cut, in order. A conditional on a tensor stays whole."""
    for statement in body:
        names = {node.id for node in ast.walk(getattr(statement, "test", statement)) if isinstance(node, ast.Name)}
        is_python = isinstance(statement, ast.If) and names <= call.others.keys() | call.globals.keys()
        if is_python or isinstance(statement, (ast.For, ast.With)):
            yield from _cuts([*statement.body, *getattr(statement, "orelse", ())], call)  # type: ignore[attr-defined]
        else:
            yield statement


def _up_to(body: Sequence[ast.stmt], last: ast.stmt) -> list:
    kept = []
    for statement in itertools.takewhile(lambda statement: statement.lineno <= last.lineno, body):
        kept.append(copy.copy(statement))
        for block in ("body", "orelse") if statement is not last else ():
            if isinstance(getattr(statement, block, None), list):
                setattr(kept[-1], block, _up_to(getattr(statement, block), last))
    return kept


@paddle.jit.not_to_static
def _project(nest: Any) -> Any:
    """Two rows: each tensor's product with an uneven one, and its squared norm."""
    flat = [tensor.reshape([-1]).astype("float32") for tensor in _floats(nest)]
    products = [(tensor * paddle.cos(paddle.cumsum(paddle.ones_like(tensor)))).sum() for tensor in flat]
    return paddle.stack([paddle.stack(products), paddle.stack([(tensor * tensor).sum() for tensor in flat])])


def _floats(nest: Any) -> list:
    return [tensor for tensor in _tensors(nest) if paddle.is_floating_point(tensor)]


def _tensors(nest: Any) -> list:
    found: list = []
    _mapped(found.append, nest)
    return found


def _mapped(function: Callable, nest: Any) -> Any:
    """`nest` with the function applied to its tensors. A weight is left as it is."""
    if type(nest) in (list, tuple):
        return type(nest)(_mapped(function, item) for item in nest)
    if type(nest) is dict:
        return {key: _mapped(function, item) for key, item in nest.items()}
    is_tensor = type(nest) is paddle.Tensor or type(nest).__name__ in ("Value", "Variable")
    return function(nest) if is_tensor else nest


def _copied(variables: dict) -> dict:
    """Leaves with the same values."""
    return _mapped(lambda x: paddle.to_tensor(x.detach().clone(), stop_gradient=x.stop_gradient), variables)
