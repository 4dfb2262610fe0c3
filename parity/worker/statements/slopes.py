"""The reference's gradient against finite differences in float64, and the first op after which they part.

Autograd holds some things constant by design: what is detached or has `stop_gradient`, what is computed under
`no_grad`, random draws, and numbers that went through Python. So the runs that are differenced get those from the first
run, and a straight-through estimator is no fault. Neither is a kink: the weights are first moved to a point in general
position, two step sizes must agree, and so must the slopes on either side.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Iterator

import numpy as np
import paddle
from paddle import _C_ops
from paddle.distributed import fleet

from parity import protocol
from parity.protocol.recording import CUSTOM, Site, is_in_place
from parity.protocol.training import Slopes, WrongStatement
from parity.worker import custom
from parity.worker.ops import recorded
from parity.worker.recording.intercept import Interceptor
from parity.worker.recording.sites import Sites
from parity.worker.training import tensors
from parity.worker.training.job import Job
from parity.worker.training.patching import patched
from parity.worker.training.reference.replica import Replica, default_dtype, eagerly

_DIRECTIONS = 2
_STEPS = (1e-7, 1e-9, 1e-11)
_TOLERANCE = 1e-4  # of a typical slope; a kernel may keep a constant in float32
_MOST_EXCUSED = 4  # ops
# Their gradient is, by design, not the slope of their result.
_OWN_GRADIENT = re.compile(rf"{CUSTOM}$|.*(quantize|gumbel_softmax|spectral_norm|warpctc|warprnnt|yolo_loss)")
_WRITES = ("__setitem__", "set_value", "copy_", "fill_", "zero_")
_CASTS = ("astype", "cast", "float", "half", "bfloat16")
_OF_RECOMPUTE = ("preserve_rng_state", "use_reentrant", "offload_indices")
_MOST_MAGNIFIED = 1e3  # a weight's direction, so that one with a small gradient has a say too
_ROUGH = "its loss is too steep, or lies on a kink, as it may after rounding"
_UNSEEN = "it writes to a tensor where autograd is not meant to see that"
_REWRITE = "assign to the base instead, as in y[0] = y[0] * 10, and take any view of it afterwards"


class _Unfit(Exception):
    """Finite differences can say nothing of this model, for the reason in the message."""


class _Stop(BaseException):
    """Ends a forward pass after some op. A model's own `except Exception` lets it through."""


def check(job: protocol.training.Job) -> Slopes:
    hooks = paddle.Tensor, "register_hook", lambda *_: _NoHook()  # one may change a gradient as it likes
    data = paddle.Tensor, "data", property(paddle.Tensor.data.__get__, _refuse_data)
    with default_dtype("float64"), eagerly(), patched([hooks]):
        try:
            model = _Model(Job.from_message(job))
            with patched([data]), _without_recompute():
                return Slopes(model.first_wrong_statement())
        except _Unfit as reason:
            return Slopes(None, str(reason))
        except Exception as error:  # the model has trained already, so it is these experiments that it cannot stand
            return Slopes(None, f"it raised {protocol.requests.gist(type(error).__name__, str(error))}")


def _refuse_data(tensor: Any, value: Any) -> None:
    raise _Unfit(_UNSEEN)


@contextlib.contextmanager
def _without_recompute() -> Iterator[None]:
    """`recompute` is a `PyLayer`, but one whose gradient should be the slope of the function that it is given."""

    def call(name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        return args[0](*args[1:], **{key: value for key, value in kwargs.items() if key not in _OF_RECOMPUTE})

    interceptor = Interceptor(call)
    interceptor.functions({"recompute": fleet.utils.recompute, "fleet.recompute": fleet.recompute.recompute})
    with interceptor.switched_on():
        yield


class _NoHook:
    def remove(self) -> bool:
        return True


class _Model:
    def __init__(self, job: Job) -> None:
        self._replica, random = Replica(job, "float64"), np.random.default_rng(0)
        self._held = tensors.model_tensors(self._replica.model)
        self._weights = {key: tensor for key, tensor in self._held.items() if not tensor.stop_gradient}
        self._point = {key: tensor.numpy() for key, tensor in self._held.items()}
        for key in self._weights:  # a weight that starts at zero would hide the branch behind it
            distance = 1e-3 * _size(self._point[key]) or 0.05
            self._point[key] = self._point[key] + distance * random.standard_normal(self._point[key].shape)
        self._excused: set[str] = set()  # the ops that give some operand no gradient, as a loss gives its labels none

    def first_wrong_statement(self) -> WrongStatement | None:
        for _ in range(_MOST_EXCUSED):
            first, error = self._compare(None)
            if not error:
                return None
            right, wrong = 0, len(first.constants)
            while wrong - right > 1:
                middle = (right + wrong) // 2
                right, wrong = (right, middle) if self._compare(middle)[1] else (middle, wrong)
            if wrong == len(first.constants) and not self._compare(wrong)[1]:
                raise _Unfit(_ROUGH)
            last = self._run(_Pass(self._excused, stop=wrong)).last
            if not last.leaves_operand_out():
                rewrite = _REWRITE if last.is_write else ""
                return WrongStatement(last.site.file, last.site.line, last.name, *error, rewrite)
            self._excused.add(last.name)
        raise _Unfit(f"{', '.join(sorted(self._excused))} give some operands no gradient")

    def _compare(self, stop: int | None) -> tuple[_Pass, tuple[float, float] | None]:
        """The first pass, and the slope by autograd and by differences if they disagree.

        With a `stop`, the slope is that of all the results of so many ops, and not of the loss.
        """
        first = self._run(_Pass(self._excused, stop))
        middle, gradients = float(first.total), self._gradients(first.total)
        sizes = {key: _size(self._point[key]) for key in self._weights}
        says = {key: size * np.linalg.norm(gradients.get(key, 0.0)) for key, size in sizes.items()}
        loudest = max(says.values()) or 1.0
        sizes = {key: size * loudest / max(says[key], loudest / _MOST_MAGNIFIED) for key, size in sizes.items()}
        for seed in range(_DIRECTIONS):
            random = np.random.default_rng(seed + 1)
            direction = {key: size * random.standard_normal(self._point[key].shape) for key, size in sizes.items()}
            terms = [gradient * direction[key] for key, gradient in gradients.items()]
            slope = float(sum(term.sum() for term in terms))
            allowed = _TOLERANCE * np.sqrt(sum(np.square(term).sum() for term in terms))
            coarser = None
            for step in _STEPS:
                above, below = (self._moved(first, direction, way * step) for way in (1, -1))
                finer, noise = (above - below) / (2 * step), 1e-14 * abs(above) / step
                if abs(finer - slope) <= allowed + noise:
                    break
                bend, gap = abs(above + below - 2 * middle) / step, abs(finer - slope)
                is_settled = coarser is not None and abs(finer - coarser) <= noise + min(abs(finer), gap) / 100
                if is_settled and bend <= 4 * noise + gap / 1000:
                    return first, (slope, finer)
                coarser = finer
            else:
                if stop is None:
                    raise _Unfit(_ROUGH)
        return first, None

    def _gradients(self, total: Any) -> dict:
        for weight in self._weights.values():
            weight.clear_gradient(False)
        if not total.stop_gradient:
            total.backward()
        return {key: tensors.to_numpy(weight.grad) for key, weight in self._weights.items() if weight.grad is not None}

    def _moved(self, first: _Pass, direction: dict, step: float) -> float:
        moves = {key: step * part for key, part in direction.items()}
        return float(self._run(_Pass(self._excused, first.stop, first), moves).total)

    def _run(self, forward: _Pass, moves: dict | None = None) -> _Pass:
        point = {key: value + moves[key] if moves and key in moves else value for key, value in self._point.items()}
        for key, tensor in self._held.items():
            tensors.assign(tensor, point[key])
        replica = self._replica
        batch = replica.tensors_of(replica.job.batches[0])
        replica.model.train()
        paddle.seed(0)
        forward.run(lambda: replica.objective(batch)[0]["loss"])
        if not all(np.array_equal(weight.numpy(), point[key]) for key, weight in self._weights.items()):
            raise _Unfit("it changes its weights in its forward pass")
        return forward


@dataclass
class _Op:
    name: str
    site: Site
    operands: list
    results: list
    is_write: bool

    def leaves_operand_out(self) -> bool:
        operands = [tensor for tensor in self.operands if not tensor.stop_gradient]
        results = [tensor for tensor in self.results if not tensor.stop_gradient]
        if self.is_write or not operands:
            return False
        upstreams = [paddle.rand(result.shape, result.dtype) for result in results]
        gradients = paddle.grad(results, operands, upstreams, allow_unused=True) if results else [None]
        return any(gradient is None or not gradient.numpy().any() for gradient in gradients)


@dataclass
class _Pass:
    """One forward pass. The `first` keeps what autograd holds constant, and later ones are given that."""

    excused: set[str]
    stop: int | None = None
    first: _Pass | None = None
    constants: list[tuple[str, dict]] = field(default_factory=list)  # of each op, by position among its arguments
    results: list = field(default_factory=list)
    cut_off: list = field(default_factory=list)  # the operands of ops whose own gradient is not checked
    probes: dict = field(default_factory=dict)
    orphans: set[int] = field(default_factory=set)  # the tensors that depend on a weight without autograd's knowing

    def run(self, loss: Callable[[], Any]) -> None:
        try:
            with _intercepted(self._call), custom.py_layers(lambda _, function, args: self._cut(args, function(*args))):
                total = loss()
            self.total = total + self._probed(self.cut_off)
        except _Stop:
            self.total = self._probed(self.results)

    def _call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        is_write, operands = is_in_place(name) or name in _WRITES, _tensors([args, kwargs])
        varies = paddle.is_grad_enabled() and any(map(self._varies, operands))
        args, kwargs = self._with_constants(name, args, kwargs, args[0] if is_write else None)
        with self._writing(args[0], varies) if is_write else contextlib.nullcontext():
            returned = function(*args, **kwargs)
        if name in _CASTS and returned.is_floating_point():  # float32 would be too coarse to difference
            returned = args[0].astype("float64")
        if name in self.excused or _OWN_GRADIENT.match(name):
            returned, varies = self._cut(operands, returned), False
        # The rest of a tuple are by-products, such as a batch's mean.
        results = [
            tensor
            for tensor in _tensors(returned[0] if isinstance(returned, tuple) else returned)
            if _holds_floats(tensor)
        ]
        if varies and all(operand.stop_gradient for operand in operands):
            self.orphans.update(map(id, results))
        self.results += results if paddle.is_grad_enabled() else []
        if len(self.constants) == self.stop:
            self.last = _Op(name, Sites().here(0), operands, results, is_write)
            raise _Stop
        return returned

    def _varies(self, tensor: Any) -> bool:
        return not tensor.stop_gradient or id(tensor) in self.orphans

    def _cut(self, operands: Any, results: Any) -> Any:
        self.cut_off += filter(_holds_floats, _tensors(operands))
        return paddle.utils.map_structure(lambda x: x.detach() if isinstance(x, paddle.Tensor) else x, results)

    @contextlib.contextmanager
    def _writing(self, target: Any, varies: bool) -> Iterator[None]:
        sharing = [tensor for tensor in self.results if tensor._is_shared_buffer_with(target)]
        is_seen = varies and any(tensor is target for tensor in sharing)
        before = None if is_seen or not any(map(self._varies, sharing)) else _copied(target)
        self.orphans.update(map(id, sharing) if is_seen else ())
        yield
        if before is not None and _differ(target, before):
            raise _Unfit(_UNSEEN)

    def _with_constants(self, name: str, args: tuple, kwargs: dict, target: Any) -> tuple[tuple, dict]:
        def is_constant(leaf: Any) -> bool:
            if not isinstance(leaf, paddle.Tensor):
                return isinstance(leaf, float)
            return (
                leaf is not target and leaf._is_initialized() and not (paddle.is_grad_enabled() and self._varies(leaf))
            )

        leaves = paddle.utils.flatten([args, kwargs])
        own = {i: leaf for i, leaf in enumerate(leaves) if is_constant(leaf)}
        if self.first is None:
            self.constants.append((name, {i: _copied(leaf) for i, leaf in own.items()}))
            return args, kwargs
        kept_name, kept = (*self.first.constants[len(self.constants) :][:1], ("", {}))[0]
        if (kept_name, kept.keys()) != (name, own.keys()):
            raise _Unfit("it does not make the same calls twice")
        self.constants.append((name, {}))
        given = [_copied(kept[i]) if i in kept and _differ(leaf, kept[i]) else leaf for i, leaf in enumerate(leaves)]
        args, kwargs = paddle.utils.pack_sequence_as([args, kwargs], given)
        return args, kwargs

    def _probed(self, results: list) -> Any:
        """A sum in which each of these has about the same say."""
        if self.first is None:
            for i, result in enumerate(results):
                if self._varies(result) and np.isfinite(values := result.numpy()).all():
                    weights = np.random.default_rng(i).standard_normal(values.shape)
                    self.probes[i] = paddle.to_tensor(weights / (_size(values) or 1) / np.sqrt(values.size))
        terms = ((results[i].astype("float64") * probe).sum() for i, probe in (self.first or self).probes.items())
        return sum(terms, paddle.zeros([]))


def _intercepted(handler: Callable) -> ContextManager[None]:
    interceptor = Interceptor(handler)
    interceptor.functions(recorded.functions(), "paddle")
    interceptor.methods(paddle.Tensor, {name: name for name in (*recorded.OPERATORS, *_WRITES, *_CASTS, "clone")})
    interceptor.methods(_C_ops, {"_run_custom_op": CUSTOM})
    return interceptor.switched_on()


def _tensors(nest: Any) -> list:
    return [leaf for leaf in paddle.utils.flatten([nest]) if isinstance(leaf, paddle.Tensor)]


def _holds_floats(tensor: Any) -> bool:
    return tensor.is_floating_point() and tensor._is_initialized() and 0 not in tensor.shape


def _copied(leaf: Any) -> Any:
    return leaf._copy_to(leaf.place, True).detach() if isinstance(leaf, paddle.Tensor) else leaf


def _differ(leaf: Any, kept: Any) -> bool:
    """One that has not moved stays itself, since something may yet be written through a view of it."""
    return not isinstance(leaf, paddle.Tensor) or leaf.numpy().tobytes() != kept.numpy().tobytes()


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
