"""The recorder: it makes each call as the model asked for it, and hands on an observation of it.

Nothing that goes wrong in recording may reach the model. It becomes the reason why a launch was not judged.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import Any, Callable, Iterator

import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.autograd.py_layer import PyLayerBackward
from paddle.base import core

from parity.custom import REFERENCES
from parity.errors import Unsupported
from parity.protocol import CUSTOM, Launch, Site, Tally, gist, writes_to_input
from parity.worker import custom, device
from parity.worker.missing import before_kernels, is_native
from parity.worker.ops import recorded
from parity.worker.ops.tensors import dtype_name, flattened
from parity.worker.recording.call import LEGACY, Call, is_computed, is_readable, read
from parity.worker.recording.custom import CustomCall, Customs
from parity.worker.recording.gradients import Gradients
from parity.worker.recording.intercept import Handler, Interceptor
from parity.worker.recording.launches import Launches, dtypes_launched, launch_on
from parity.worker.recording.sites import Sites
from parity.worker.recording.slicing import LARGEST, TOO_LARGE, UncutCall, observed_cast

# `nn.BatchNorm(act=…)` calls these. Their twins in `_C_ops` launch the same kernels, and their gradients can be seen.
_LEGACY_ACTIVATIONS = {LEGACY + name for name in ("relu", "sigmoid", "tanh")}
_IN_PART = "only the first of its results can be judged"


class Recorder:
    """`emit` takes each observation. With `whole`, calls are not cut down and their gradients are not followed."""

    def __init__(self, emit: Callable[[Any], None], launches: Launches | None = None, whole: bool = False) -> None:
        self.step, self._follows = 0, not whole
        self._emit, self._launches, self._whole = emit, launches or Launches(), whole
        self._sites, self.gradients = Sites(), Gradients(emit, self._launches, self._guarded)
        self._customs = Customs(emit, self._launches)
        self._raised: dict[str, str] = {}
        self._functions = recorded.functions()
        self._ops, self._autograd = Interceptor(self._call), Interceptor(self._in_autograd)
        self._ops.functions(self._functions, "paddle")
        self._ops.functions({LEGACY + name: op for name, op in recorded.functions(_legacy_C_ops).items()}, "paddle")
        self._ops.methods(paddle.Tensor, {"clone": "assign", **{name: name for name in recorded.OPERATORS}})
        self._ops.methods(_C_ops, {"_run_custom_op": CUSTOM})
        self._py_layers = contextlib.ExitStack()
        self._autograd.methods(paddle.Tensor, {name: name for name in ("register_hook", "clear_gradient")})
        self._autograd.methods(core.eager, {name: name for name in ("run_backward", "run_partial_grad")})
        self._autograd.methods(PyLayerBackward, {"backward": "py_layer"})

    def switch(self, on: bool) -> None:
        self._ops.handler, self._ops.elsewhere = self._call, None
        self._ops.switch(on)
        self._autograd.switch(on)
        self._py_layers.close()
        if on:
            self._py_layers.enter_context(custom.py_layers(self._py_layer))

    def hand_over(self, handler: Handler, elsewhere: Handler) -> None:
        """Stop recording, and give each call to a handler instead: the first takes those of this thread."""
        self._autograd.switch(False)
        self._py_layers.close()
        self._ops.handler, self._ops.elsewhere = handler, elsewhere
        self._ops.switch(True)

    def record_alone(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        """Make and record a call that was handed over, without following its gradient."""
        self._follows = False
        try:
            return self._call(name, function, args, kwargs)
        finally:
            self._follows = not self._whole

    @contextlib.contextmanager
    def recording(self, step: int = 0) -> Iterator[None]:
        self.step = step
        self._launches.discard()
        self.switch(True)
        try:
            yield
        finally:
            self.switch(False)
        self._emit(self.tally())

    def tally(self) -> Tally:
        """What has been launched since the last tally."""
        launches = self._launches
        launches.catch_up()
        self.gradients.forget()
        on_cpu = (each for each in launches.seen if not each.on_device)
        fell_back = [each.kernel for each in on_cpu if each.dtype not in device.kernels().get(each.kernel, ())]
        harmless = [(launch, count, why) for (launch, why), count in launches.harmless.items()]
        tally = Tally(self.step, list(launches.seen.items()), launches.skipped, fell_back=fell_back)
        tally = replace(tally, raised=self._raised, harmless=harmless)
        launches.reset()
        self._raised = {}
        return tally

    def _in_autograd(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if self._ops.inside:
            return function(*args, **kwargs)
        sums, site = self.gradients.sums, self._sites.here(self.step)
        sums.settle()
        if name in ("register_hook", "clear_gradient"):
            returned = function(*args, **kwargs)
            self._guarded(self.gradients.take_hook if name == "register_hook" else sums.take_cleared)(args[0], site)
            return returned
        self._autograd.inside = False  # a recomputed block runs a backward pass inside another
        if name == "py_layer":
            return sums.run_py_layer(lambda: function(*args, **kwargs))
        adds_to_grad = name == "run_backward"
        try:
            with sums.backward(args[0], args[1 if adds_to_grad else 2], adds_to_grad, site):
                return function(*args, **kwargs)
        except Exception as error:
            in_kernel = is_native(error) and not before_kernels(error)
            self._raised.update({each.kernel: _gist(error) for each in self._launches.latest() if in_kernel})
            raise

    def _call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if not paddle.in_dynamic_mode():
            return function(*args, **kwargs)
        if name == CUSTOM:
            return self._custom(args[0], functools.partial(function, args[0]), args[1:])
        if name == "linear" and len(args) == 3 and is_readable(args[2]):
            # It has no kernel, and makes just these two calls. Apart, each has a tighter budget.
            product = self._call("matmul", self._functions["matmul"], (*args[:2], False, False), {})
            return self._call("add", self._functions["add"], (product, args[2]), {})
        if name in _LEGACY_ACTIVATIONS and len(args) == 1:
            return self._call(name[len(LEGACY) :], self._functions[name[len(LEGACY) :]], args, {})
        self.gradients.sums.settle()
        self._launches.catch_up()
        try:
            call, why = Call(name, args, kwargs), ""
        except Exception as error:
            call, why = None, _reason(error)
        try:
            returned = function(*args, **kwargs)
        except Exception as error:
            if call and is_native(error):
                self._guarded(self._observe_error)(call, error)
            raise
        launches = self._launches.new()
        try:
            if name.startswith(LEGACY) and not launches:
                first = next(filter(is_readable, flattened([args, returned])))
                launches = [self._launches.unlogged(launch_on(core._get_phi_kernel_name(name[len(LEGACY) :]), first))]
            if call and launches:
                self._observe(call, returned, launches)
        except Exception as error:
            why = _reason(error)
        for suffix in ("", "_grad") if why else ():
            self._launches.skip(launches, why, suffix)
        return returned

    def _py_layer(self, name: str, function: Callable, args: tuple) -> Any:
        """Its ops are recorded as any others. It is judged whole only if it has a reference."""
        is_judged = name in REFERENCES and paddle.in_dynamic_mode() and not self._ops.inside
        return self._custom(name, function, args) if is_judged else function(*args)

    def _custom(self, name: str, function: Callable, args: tuple) -> Any:
        if self._whole:  # It could not be made again elsewhere.
            return function(*args)
        self.gradients.sums.settle()
        self._launches.catch_up()
        calls: list[CustomCall] = []
        self._guarded(lambda: calls.append(CustomCall(name, function, args)))()
        returned = function(*args)
        for call in calls:
            self._guarded(self._customs.observe)(call, returned, self._sites.here(self.step), self._follows)
        return returned

    def _observe(self, call: Call, returned: Any, launches: list[Launch]) -> None:
        (results, judged), site = call.results(returned, self._whole), self._sites.here(self.step)
        changed, launches = call.changed(results), self._apply_casts(call, launches, site)
        followed = [
            i for i, result in enumerate(results) if self._follows and is_readable(result) and is_computed(result)
        ]
        positions = sorted({*judged, *followed})
        outputs = [read(results[i]) for i in positions]
        call.take_choice(outputs)
        whole = UncutCall(call.name, call.arguments, call.inputs, outputs, launches, site, call.manners)
        dtypes = {i: dtype_name(results[i]) for i in judged}
        if seen := whole.observed([positions.index(i) for i in judged], dtypes, self._whole):
            is_partial = not self._whole and recorded.has_unjudged_results(call.name, results, judged)
            self._emit(replace(seen, changed=changed, repeats_launch=is_partial))
            self._launches.skip(launches if is_partial else [], _IN_PART)
        else:
            self._launches.skip(launches, TOO_LARGE)
        if call.name == "check_finite_and_unscale_" and outputs[-1].any():
            self._launches.skip_step()
        if followed and any(each is not None for each in call.sources):
            first = len(whole.inputs)
            self.gradients.follow(call, whole, {i: (results[i], first + positions.index(i)) for i in followed})

    def _observe_error(self, call: Call, error: Exception) -> None:
        launches, site = self._launches.new(), self._sites.here(self.step)
        if launches and all(each.size <= LARGEST for each in call.inputs):
            launches = self._apply_casts(call, launches, site)
            whole = UncutCall(call.name, call.arguments, call.inputs, [], launches, site, call.manners)
            self._emit(replace(whole.cut({}, {0: ""}), raised=_gist(error)))

    def _apply_casts(self, call: Call, launches: list[Launch], site: Site) -> list[Launch]:
        """Give the call its inputs as the kernel got them, and return its other launches.

        A cast inside a call is out of sight, so it is made again, and judged.
        """
        before = [dtype_name(each) for each in call.tensors]
        is_spent = call.name.endswith("_") and writes_to_input(call.name)  # its input holds its result by now
        after = before if call.name == "cast" or is_spent else dtypes_launched(before, launches)
        for i in (i for i in range(len(before)) if after[i] != before[i]):
            made = read(self._functions["cast"](call.tensors[i].detach(), getattr(paddle, after[i])))
            self._launches.discard()
            launch = next(each for each in launches if (each.kernel, each.dtype) == ("cast", before[i]))
            self._emit(observed_cast(call.inputs[i], made, after[i], [launch], site))
            call.inputs[i] = made
        return [each for each in launches if each.kernel != "cast" or after == before]

    def _guarded(self, function: Callable) -> Callable:
        def guarded(*args: Any) -> None:
            inside, self._ops.inside = self._ops.inside, True
            try:
                function(*args)
            except Exception as error:
                self._launches.skip(self._launches.latest(), _reason(error))
            finally:
                self._ops.inside = inside

        return guarded


def _gist(error: Exception) -> str:
    return gist(type(error).__name__, str(error))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it could not be recorded ({_gist(error)})"
