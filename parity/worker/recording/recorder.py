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
from parity.protocol.devices import Launch
from parity.protocol.recording import CUSTOM, Site, Tally, writes_to_input
from parity.protocol.requests import gist
from parity.worker import custom, device
from parity.worker.missing import before_kernels, is_native
from parity.worker.ops import recorded
from parity.worker.ops.tensors import dtype_name, flattened
from parity.worker.recording.call import LEGACY, Call, is_computed, is_readable, read
from parity.worker.recording.custom import CustomCall, Customs
from parity.worker.recording.gradients import Followed, Gradients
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
        self.step, self._follows, self._is_recording = 0, not whole, lambda: True
        self._emit, self.launches, self._whole = emit, launches or Launches(), whole
        self._sites, self.gradients = Sites(), Gradients(emit, self.launches, self.guarded)
        self._customs = Customs(emit, self.launches)
        self._raised: dict[str, str] = {}
        self._functions = recorded.functions()
        self._ops, self._autograd = Interceptor(self.call), Interceptor(self.in_autograd)
        self._ops.functions(self._functions, "paddle")
        self._ops.functions({LEGACY + name: op for name, op in recorded.functions(_legacy_C_ops).items()}, "paddle")
        self._ops.methods(paddle.Tensor, {"clone": "assign", **{name: name for name in recorded.OPERATORS}})
        self._ops.methods(_C_ops, {"_run_custom_op": CUSTOM})
        self._py_layers = contextlib.ExitStack()
        self._autograd.methods(paddle.Tensor, {name: name for name in ("register_hook", "clear_gradient")})
        self._autograd.methods(core.eager, {name: name for name in ("run_backward", "run_partial_grad")})
        self._autograd.methods(PyLayerBackward, {"backward": "py_layer"})

    def switch(self, on: bool) -> None:
        self._ops.switch(on)
        self._autograd.switch(on)
        self._py_layers.close()
        if on:
            self._py_layers.enter_context(custom.py_layers(self._py_layer))

    def route(self, ops: Handler, autograd: Handler, is_recording: Callable[[], bool]) -> None:
        """Give the calls of every thread to these, which hand on to `call` and `in_autograd` what is to be recorded."""
        self._ops.handler, self._autograd.handler, self._is_recording = ops, autograd, is_recording
        self._ops.any_thread = self._autograd.any_thread = True

    def originals(self) -> list[tuple[Any, str, Any]]:
        """The owner, name and original of each op that it replaces."""
        return self._ops.originals()

    def site(self) -> Site:
        return self._sites.here(self.step)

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
        self.gradients.forget()

    def tally(self) -> Tally:
        """What has been launched since the last tally."""
        launches = self.launches
        launches.catch_up()
        on_cpu = (launch for launch in launches.seen if not launch.on_device)
        fell_back = [launch.kernel for launch in on_cpu if launch.dtype not in device.kernels().get(launch.kernel, ())]
        harmless = [(launch, count, why) for (launch, why), count in launches.harmless.items()]
        tally = Tally(self.step, list(launches.seen.items()), launches.skipped, fell_back=fell_back)
        tally = replace(tally, raised=self._raised, harmless=harmless, custom=sorted(launches.custom))
        launches.reset()
        self._raised = {}
        return tally

    def in_autograd(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if self._ops.state.inside:
            return function(*args, **kwargs)
        sums, site = self.gradients.sums, self.site()
        sums.settle()
        if name in ("register_hook", "clear_gradient"):
            returned = function(*args, **kwargs)
            self.guarded(self.gradients.take_hook if name == "register_hook" else sums.take_cleared)(args[0], site)
            return returned
        self._autograd.state.inside = False  # a recomputed block runs a backward pass inside another
        if name == "py_layer":
            return sums.run_py_layer(lambda: function(*args, **kwargs))
        adds_to_grad = name == "run_backward"
        try:
            with sums.backward(args[0], args[1 if adds_to_grad else 2], adds_to_grad, site):
                return function(*args, **kwargs)
        except Exception as error:
            in_kernel = is_native(error) and not before_kernels(error)
            self._raised.update({launch.kernel: _gist(error) for launch in self.launches.latest() if in_kernel})
            raise

    def call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if not paddle.in_dynamic_mode():
            return function(*args, **kwargs)
        if name == CUSTOM:
            return self._custom(args[0], functools.partial(function, args[0]), args[1:])
        if name == "linear" and len(args) == 3 and is_readable(args[2]):
            # It has no kernel, and makes just these two calls. Apart, each has a tighter budget.
            product = self.call("matmul", self._functions["matmul"], (*args[:2], False, False), {})
            return self.call("add", self._functions["add"], (product, args[2]), {})
        if name in _LEGACY_ACTIVATIONS and len(args) == 1:
            return self.call(name[len(LEGACY) :], self._functions[name[len(LEGACY) :]], args, {})
        self.gradients.sums.settle()
        self.launches.catch_up()
        try:
            call, why = Call(name, args, kwargs), ""
        except Exception as error:
            call, why = None, reason_of(error)
        try:
            returned = function(*args, **kwargs)
        except Exception as error:
            if call and is_native(error):
                self.guarded(self._observe_error)(call, error)
            raise
        launches = self.launches.new()
        try:
            if name.startswith(LEGACY) and not launches:
                first = next(filter(is_readable, flattened([args, returned])))
                launches = [self.launches.unlogged(launch_on(core._get_phi_kernel_name(name[len(LEGACY) :]), first))]
            if call and launches:
                whole, followed = self.observe(call, returned, launches, self.site(), self._follows and is_computed)
                if followed and any(source is not None for source in call.sources):
                    self.gradients.follow(call, whole, followed)
        except Exception as error:
            why = reason_of(error)
        for suffix in ("", "_grad") if why else ():
            self.launches.skip(launches, why, suffix)
        return returned

    def _py_layer(self, name: str, function: Callable, args: tuple) -> Any:
        """Its ops are recorded as any others. It is judged whole only if it has a reference."""
        is_judged = name in REFERENCES and paddle.in_dynamic_mode() and not self._ops.state.inside
        return self._custom(name, function, args) if is_judged and self._is_recording() else function(*args)

    def _custom(self, name: str, function: Callable, args: tuple) -> Any:
        if self._whole:  # It could not be made again elsewhere.
            return function(*args)
        self.gradients.sums.settle()
        self.launches.catch_up()
        calls: list[CustomCall] = []
        self.guarded(lambda: calls.append(CustomCall(name, function, args)))()
        returned = function(*args)
        for call in calls:
            self.guarded(self._customs.observe)(call, returned, self.site(), self._follows)
        return returned

    def observe(
        self, call: Call, returned: Any, launches: list[Launch], site: Site, takes_gradient: Any
    ) -> tuple[UncutCall, Followed]:
        """Hand on an observation of a call's results. `takes_gradient`, if any, tells those that are to be followed."""
        results, judged = call.results(returned, self._whole)
        changed, launches = call.changed(results), self._apply_casts(call, launches, site)
        followed = [i for i, result in enumerate(results) if takes_gradient and is_readable(result)]
        followed = [i for i in followed if takes_gradient(results[i])]
        positions = sorted({*judged, *followed})
        outputs = [read(results[i]) for i in positions]
        call.take_choice(outputs)
        whole = UncutCall(call.name, call.arguments, call.inputs, outputs, launches, site, call.manners)
        dtypes = {i: dtype_name(results[i]) for i in judged}
        if seen := whole.observed([positions.index(i) for i in judged], dtypes, self._whole):
            is_partial = not self._whole and recorded.has_unjudged_results(call.name, results, judged)
            self._emit(replace(seen, changed=changed, repeats_launch=is_partial))
            self.launches.skip(launches if is_partial else [], _IN_PART)
        else:
            self.launches.skip(launches, TOO_LARGE)
        if call.name == "check_finite_and_unscale_" and outputs[-1].any():
            self.launches.skip_step()
        return whole, {i: (results[i], len(whole.inputs) + positions.index(i)) for i in followed}

    def _observe_error(self, call: Call, error: Exception) -> None:
        launches, site = self.launches.new(), self.site()
        if launches and all(operand.size <= LARGEST for operand in call.inputs):
            launches = self._apply_casts(call, launches, site)
            whole = UncutCall(call.name, call.arguments, call.inputs, [], launches, site, call.manners)
            self._emit(replace(whole.cut({}, {0: ""}), raised=_gist(error)))

    def _apply_casts(self, call: Call, launches: list[Launch], site: Site) -> list[Launch]:
        """Give the call its inputs as the kernel got them, and return its other launches.

        A cast inside a call is out of sight, so it is made again, and judged.
        """
        before = [dtype_name(tensor) for tensor in call.tensors]
        is_spent = call.name.endswith("_") and writes_to_input(call.name)  # its input holds its result by now
        after = before if call.name == "cast" or is_spent else dtypes_launched(before, launches)
        for i in (i for i in range(len(before)) if after[i] != before[i]):
            made = read(self._functions["cast"](call.tensors[i].detach(), getattr(paddle, after[i])))
            self.launches.discard()
            launch = next(launch for launch in launches if (launch.kernel, launch.dtype) == ("cast", before[i]))
            self._emit(observed_cast(call.inputs[i], made, after[i], [launch], site))
            call.inputs[i] = made
        return [launch for launch in launches if launch.kernel != "cast" or after == before]

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """The calls of the block are not handed over."""
        state = self._ops.state
        inside, state.inside = state.inside, True
        try:
            yield
        finally:
            state.inside = inside

    def guarded(self, function: Callable) -> Callable:
        def guarded(*args: Any) -> None:
            try:
                with self.own_work():
                    function(*args)
            except Exception as error:
                self.launches.skip(self.launches.latest(), reason_of(error))

        return guarded


def _gist(error: Exception) -> str:
    return gist(type(error).__name__, str(error))


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it could not be recorded ({_gist(error)})"
