"""The recorder: it makes each call as the model asked for it, and hands on an observation of it."""

from __future__ import annotations

import contextlib
import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterator

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base import core

from parity.errors import Unsupported
from parity.protocol import DTYPE, Array, Launch, Observation, Site, Slot, Tally, gist, writes_to_input
from parity.worker.missing import is_native
from parity.worker.ops import recorded, updates
from parity.worker.ops.tensors import dtype_name, flattened
from parity.worker.recording.intercept import Interceptor
from parity.worker.recording.launches import Launches, dtypes_launched
from parity.worker.recording.shares import Shares
from parity.worker.recording.sites import Sites
from parity.worker.recording.slicing import LARGEST, Places, Whole, first_not_finite, sliced

_RANDOM = re.compile(r"rand|uniform|gaussian|bernoulli|multinomial|poisson|binomial|exponential|gumbel|rrelu|dirichlet")
_TOO_LARGE = "it is too large to judge whole, and its work does not divide"
_MIXED = "its share of a gradient could not be told from those of other ops"
_OVERFLOWED = "the gradient that it was handed had overflowed"


@dataclass
class _Backward:
    """What is kept of a call until its gradients come: for each input, the slice on which its share is judged."""

    site: Site
    shapes: list
    labels: list
    finite: bool
    slices: dict[int, tuple[Places, Observation]]
    upstreams: dict[int, np.ndarray] = field(default_factory=dict)


class Recorder:
    """`emit` takes each observation. With `whole`, calls are not cut down and their gradients are not followed."""

    def __init__(self, emit: Callable[[Any], None], launches: Launches | None = None, whole: bool = False) -> None:
        self.step = 0
        self.launches = launches or Launches()
        self._emit, self._whole = emit, whole
        self._sites, self._shares = Sites(), Shares(self._guarded)
        self._skipped: dict[str, str] = {}
        self._pending: dict[object, _Backward] = {}
        self._interceptor = Interceptor(self._call)
        self._functions = recorded.functions()
        self._interceptor.functions(self._functions, "paddle")
        self._interceptor.methods(paddle.Tensor, {name: name for name in recorded.OPERATORS})
        self._around = Interceptor(self._in_autograd)
        self._around.methods(paddle.Tensor, {"register_hook": "hook"})
        self._around.methods(core.eager, dict.fromkeys(["run_backward", "run_partial_grad"], "backward"))

    def switch(self, on: bool) -> None:
        self._interceptor.switch(on)
        self._around.switch(on)

    @contextlib.contextmanager
    def recording(self, step: int = 0) -> Iterator[None]:
        self.step = step
        self.launches.discard()
        self.switch(True)
        try:
            yield
        finally:
            self.switch(False)
        self._emit(self.tally())

    def tally(self) -> Tally:
        """What has been launched since the last one."""
        self.launches.catch_up()
        self.forget_gradients()
        tally = Tally(self.step, list(self.launches.seen.items()), self._skipped)
        self.launches.seen.clear()
        self._skipped = {}
        return tally

    def forget_gradients(self) -> None:
        """After an update, a backward pass through an older graph would use other weights than were recorded."""
        self._pending.clear()
        self._shares.forget()

    def _in_autograd(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if not self._interceptor.inside:
            self._guarded(self._shares.note_hook if name == "hook" else self._shares.begin_backward)(args[0])
        self._around.inside = False  # a recomputed block runs a backward pass inside another
        return function(*args, **kwargs)

    def _call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if not paddle.in_dynamic_mode():
            return function(*args, **kwargs)
        if name == "linear" and len(args) == 3 and _is_readable(args[2]):
            # It has no kernel, and makes just these two calls. Apart, each has a tighter budget.
            product = self._call("matmul", self._functions["matmul"], (*args[:2], False, False), {})
            return self._call("add", self._functions["add"], (product, args[2]), {})
        self.launches.catch_up()
        try:
            call, why = _Call(name, args, kwargs), ""
        except Exception as error:
            call, why = None, _reason(error)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if call and is_native(error):
                self._guarded(self._observe_error)(call, error)
            raise
        launches = self.launches.new()
        try:
            if call and launches:
                self._observe(call, result, launches)
        except Exception as error:  # nothing that goes wrong here may reach the model
            why = _reason(error)
        if why:
            self._skipped.update({each.kernel + end: why for each in launches for end in ("", "_grad")})
        return result

    def _observe_error(self, call: _Call, error: Exception) -> None:
        launches = self.launches.new()
        if launches and all(each.size <= LARGEST for each in call.inputs):
            inputs = self._after_casts(call, launches, self._sites.here(self.step))
            made = _observation(call.name, call.arguments, inputs, launches, self._sites.here(self.step))
            self._emit(replace(made, outputs={0: ""}, raised=gist(type(error).__name__, str(error))))

    def _observe(self, call: _Call, result: Any, launches: list[Launch]) -> None:
        site, results = self._sites.here(self.step), call.results(result)
        changed, inputs = call.changed(), self._after_casts(call, launches, site)
        if any(a is not b for a, b in zip(inputs, call.inputs)):
            launches = [each for each in launches if each.kernel != "cast"]
        judged = call.judged(result, results)
        wanted = {i: x for i, x in enumerate(results) if not (self._whole or x.stop_gradient) and _is_readable(x)}
        read = sorted({*judged, *wanted})
        outputs = [_read(results[i]) for i in read]
        if call.name == "dropout" and not call.arguments[0][3]:  # what it kept is an input of its definition
            inputs, call.arguments[1]["kept"] = [*inputs, _is_nonzero(outputs[0])], Slot(len(inputs))
        whole = Whole(call.name, call.arguments, inputs, outputs)
        first = len(whole.inputs)
        places = {} if self._whole else whole.places([first + read.index(i) for i in judged], self.step)
        finite = all(each is None for each in whole.wild[:first])
        if places is None:
            self._skipped.update({each.kernel: _TOO_LARGE for each in launches})
        else:
            made, values = self._cut(whole, places, call, launches, site)
            values = [values[read.index(i)] for i in judged]
            overflowed = finite and bool(first) and any(whole.wild[first + read.index(i)] is not None for i in judged)
            dtypes = {i: dtype_name(results[i]) for i in judged}
            self._emit(replace(made, outputs=dtypes, values=values, changed=changed, overflowed=overflowed))
        if wanted and any(each is not None for each in call.sources):
            self._follow(call, whole, {i: (x, first + read.index(i)) for i, x in wanted.items()}, launches, site)

    def _cut(self, whole: Whole, places: Places, call: _Call, launches: list, site: Site) -> tuple[Observation, list]:
        arguments, inputs, outputs = whole.cut(places)
        made = _observation(whole.name, arguments, inputs, launches, site)
        arrays = [Array(x, *how) for x, how in zip(inputs, [*call.manners, (False, "contiguous")])]
        return replace(made, arrays=arrays, whole_shapes=[list(each.shape) for each in whole.inputs]), outputs

    def _after_casts(self, call: _Call, launches: list[Launch], site: Site) -> list[np.ndarray]:
        """The inputs as the kernel got them. A cast inside a call is out of sight, so it is made again, and judged."""
        inputs = list(call.inputs)
        before = [dtype_name(each) for each in call.tensors]
        for i, dtype in enumerate(dtypes_launched(before, launches) if call.name != "cast" else ()):
            if dtype != before[i] and not call.writes:
                inputs[i] = _read(_C_ops.cast(call.tensors[i].detach(), getattr(paddle, dtype)))
                self.launches.discard()
                launch = next(each for each in launches if (each.kernel, each.dtype) == ("cast", before[i]))
                self._observe_cast(call.inputs[i], inputs[i], dtype, [launch], site)
        return inputs

    def _observe_cast(
        self, given: np.ndarray, made: np.ndarray, dtype: str, launches: list, site: Site, back: bool = False
    ) -> None:
        whole = Whole("cast", ((Slot(0), DTYPE + dtype), {}), [given], [made])
        arguments, inputs, values = whole.cut(whole.places([1], self.step) or {})
        overflowed = whole.wild[0] is None and whole.wild[1] is not None
        observation = _observation("cast", arguments, inputs, launches, site)
        self._emit(replace(observation, outputs={0: dtype}, values=values, overflowed=overflowed, in_backward=back))

    def _follow(self, call: _Call, whole: Whole, wanted: dict, launches: list[Launch], site: Site) -> None:
        """Keep the slices on which the gradients will be judged, and ask to see those."""
        slices, key = {}, object()
        for i in (i for i, source in enumerate(call.sources) if source is not None and i < len(whole.inputs)):
            places = whole.places([i], self.step)
            if places is None:
                self._skipped.update({f"{each.kernel}_grad": _TOO_LARGE for each in launches})
            else:
                made = self._cut(whole, places, call, launches, site)[0]
                slices[i] = places, replace(made, outputs={j: dtype_name(x) for j, (x, _) in wanted.items()})
        for launch in launches:
            self._skipped.setdefault(f"{launch.kernel}_grad", _MIXED)
        positions = {i: position for i, (_, position) in wanted.items()}
        finite = all(each is None for each in whole.wild)
        self._pending[key] = _Backward(site, whole.shapes, whole.labels, finite, slices)
        for i, (result, _) in wanted.items():
            result.register_hook(self._guarded(functools.partial(self._take_upstream, key, i)))
        node = next(iter(wanted.values()))[0].grad_fn
        sink = functools.partial(self._take_shares, key, positions)
        self._shares.follow(call.tensors, call.sources, node, call.listed, sink, functools.partial(self._cast, key))

    def _take_upstream(self, key: object, output: int, gradient: Any) -> None:
        """It is read before the op's node runs, since that may write its result over it."""
        if key in self._pending and _is_readable(gradient):
            self._pending[key].upstreams[output] = _read(gradient)

    def _take_shares(self, key: object, positions: dict, node: str, shares: dict) -> None:
        pending, launches = self._pending.get(key), self.launches.claim(node)
        if not (pending and pending.upstreams):
            return
        upstreams = {i: x for i, x in sorted(pending.upstreams.items()) if x.any() or len(pending.upstreams) == 1}
        indices = [i for i in shares if i in pending.slices and _is_readable(shares[i]) and upstreams]
        if any(first_not_finite(each) is not None for each in upstreams.values()):
            self._skipped.update({each.kernel: _OVERFLOWED for each in launches})
            indices = []
        uncut = [i for i in indices if not pending.slices[i][0]]
        for group in filter(None, [uncut, *([i] for i in indices if i not in uncut)]):
            made = _of_gradients(pending, positions, upstreams, {i: _read(shares[i]) for i in sorted(group)})
            named = [replace(each, kernel=f"{each.kernel}_grad") for each in made.launches[-1:]]
            # Only the first observation of a launch counts it.
            self._emit(replace(made, launches=launches or named, repeats_launch=group[0] != [*uncut, *indices][0]))
        for i in shares:
            pending.slices.pop(i, None)
        if not pending.slices:
            pending.upstreams.clear()

    def _cast(self, key: object, made: Any, given: Any) -> None:
        launches = self.launches.claim("Cast")
        if key in self._pending and _is_readable(made) and launches:
            self._observe_cast(_read(given), _read(made), dtype_name(made), launches, self._pending[key].site, True)

    def _guarded(self, function: Callable) -> Callable:
        def guarded(*args: Any) -> None:
            inside, self._interceptor.inside = self._interceptor.inside, True
            try:
                function(*args)
            except Exception as error:
                self._skipped["the recorder"] = _reason(error)
            finally:
                self._interceptor.inside = inside

        return guarded


class _Call:
    """A call that is about to be made. Its inputs are read now, since it may write to them."""

    def __init__(self, name: str, args: tuple, kwargs: dict) -> None:
        if _RANDOM.search(name) or (name == "rnn" and args[5] and not args[12]):
            raise Unsupported("it draws random numbers")
        if "empty" in name or kwargs.get("out") is not None or (name == "topk" and not args[4]):
            raise Unsupported("its result is not determined by its inputs")
        if name == "full_":  # an initializer's tensor has no memory yet
            name, args = "full", args[1:]
        self.name, self._given = name, updates.as_given(name, args)
        self.tensors: list = []
        self._first, self.listed = args[:1], any(_holds_tensors(each) for each in (*args, *kwargs.values()))
        if self._given:
            args, kwargs = (), self._given
        self.arguments = self._plain((args, {key: each for key, each in kwargs.items() if key not in ("name", "out")}))
        self.inputs = [_read(each) for each in self.tensors]
        self.manners = [(not each.stop_gradient, _layout(each)) for each in self.tensors]
        self.sources = [None if each.stop_gradient else each.grad_fn for each in self.tensors]
        self.writes = writes_to_input(name)

    def results(self, result: Any) -> list:
        return flattened(updates.written(self._given) if self._given else self._first if result is None else result)

    def judged(self, result: Any, results: list) -> list[int]:
        return list(range(len(results))) if self._given else recorded.judged(self.name, result)

    def changed(self) -> list[int]:
        pairs = () if self.writes else enumerate(zip(self.tensors, self.inputs))
        return [i for i, (tensor, before) in pairs if _read(tensor).tobytes() != before.tobytes()]

    def _plain(self, value: Any) -> Any:
        if isinstance(value, paddle.Tensor) and _is_readable(value):
            self.tensors.append(value)
            return Slot(len(self.tensors) - 1)
        if isinstance(value, (list, tuple)):
            return (tuple if isinstance(value, tuple) else list)(map(self._plain, value))
        if isinstance(value, dict):
            return {key: self._plain(each) for key, each in value.items()}
        return recorded.plain(value)


def _of_gradients(pending: _Backward, positions: dict, upstreams: dict, shares: dict) -> Observation:
    places, made = pending.slices[next(iter(shares))]

    def cut(array: np.ndarray, position: int) -> np.ndarray:
        fits = array.size == np.prod(pending.shapes[position])  # if not, the judge will say so
        return sliced(array.reshape(pending.shapes[position]), pending.labels[position], places) if fits else array

    return replace(
        made,
        arrays=[replace(each, grad=i in shares) for i, each in enumerate(made.arrays)],
        outputs={i: made.outputs[i] for i in upstreams},
        values=[cut(share, i) for i, share in shares.items()],
        upstream=Array(np.concatenate([cut(each, positions[i]).ravel() for i, each in upstreams.items()])),
        in_backward=True,
        overflowed=pending.finite and any(first_not_finite(each) is not None for each in shares.values()),
    )


def _observation(name: str, arguments: Any, inputs: list, launches: list, site: Site) -> Observation:
    return Observation(name, arguments, list(map(Array, inputs)), [list(x.shape) for x in inputs], {}, launches, site)


def _is_readable(tensor: Any) -> bool:
    dense = isinstance(tensor, paddle.Tensor) and tensor.is_dense()
    return dense and min(tensor.shape, default=0) >= 0 and (tensor._is_initialized() or 0 in tensor.shape)


def _read(tensor: Any) -> np.ndarray:
    return np.asarray(tensor.numpy(), order="C")


def _is_nonzero(array: np.ndarray) -> np.ndarray:
    return np.asarray((array & 0x7FFF if array.dtype == np.uint16 else array) != 0)


def _layout(tensor: Any) -> str:
    return "contiguous" if tensor.is_contiguous() else "transposed" if tensor.ndim > 1 else "sliced"


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(not getattr(each, "stop_gradient", True) for each in value)


def _reason(error: Exception) -> str:
    return (
        str(error)
        if isinstance(error, Unsupported)
        else f"it could not be recorded ({gist(type(error).__name__, str(error))})"
    )
