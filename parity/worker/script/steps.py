"""Counting a script's training steps, and recording those that were asked for.

A step ends with an optimizer's update, or with a backward pass if the script has no optimizer. The next begins when a
layer or a graph is next called, so that the updates of several optimizers belong to one step.
"""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Iterator

import numpy as np
import paddle
from paddle.base import core

from parity.protocol import IN_GRAPH, Launch, Observation
from parity.worker import placement
from parity.worker.recording.launches import Launches
from parity.worker.recording.recorder import Recorder
from parity.worker.script.diversion import Diversion
from parity.worker.script.lookout import Lookout
from parity.worker.script.opaque import Opaque, opaque_functions, runs_eagerly
from parity.worker.script.output import Output

_MOST_OBSERVATIONS = 50_000  # of one step, for a script that never trains
_LATE_GRADIENT = "it first ran after the watched steps; watch a step that has it, with --start"
_MOST_SKIPPED = 32  # steps; a loss scale that is halved each time is small enough by then


class Steps:
    def __init__(self, output: Output, diversion: Diversion, watched: range, stop: bool) -> None:
        self._output, self._diversion, self._watched, self._stop = output, diversion, watched, stop
        self._step, self._observations, self._thread = 0, 0, threading.get_ident()
        self._recording = self._looking_out = self._ended = self._in_opaque = self._loss_scaled = False
        self._traces_backward = False  # a pass after the watched steps has reached a new kind of call
        self._overflows: list[bool] = []  # for each time that a loss scaler looked at the gradients
        self._graphs: Counter = Counter()
        self._launched: set[Launch] = set()
        self._wrapped: set = set()
        self._has_optimizer: bool | None = None
        self._layer_call = paddle.nn.Layer.__call__
        self._probe = functools.partial(core.eager.ops.abs, paddle.to_tensor(np.ones(1), place=paddle.CPUPlace()))
        self._wrap(core.eager, "run_backward", self._backward)
        self._wrap(core.eager, "run_partial_grad", self._differentiate)
        for function in opaque_functions():
            self._wrap(function.owner, function.attribute, functools.partial(self._opaque, function), any_thread=True)
        self._launches = Launches(diversion.read)
        self._recorder = Recorder(self._observed, self._launches)
        self._lookout = Lookout(self._record_alone, self._trace_backward, output)

    def begin(self) -> None:
        os.register_at_fork(after_in_child=self._in_child)
        self._diversion.read()
        self._record(0 in self._watched)

    def finish(self) -> None:
        self._close_step()
        if self._overflows and all(self._overflows):
            self._output.unseen("the update", "every watched step overflowed, and the loss scaler skipped it")
        self._looking_out = False
        self._record(False)

    def _wrap(self, owner: Any, name: str, handler: Callable, any_thread: bool = False) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_ours = any_thread or self._is_own_thread
            return handler(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

        setattr(owner, name, wrapper)

    @property
    def _is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def _backward(self, run: Callable, *args: Any, **kwargs: Any) -> Any:
        self._advance()
        # The script may define an optimizer of its own at any time.
        for kind in {*_subclasses(paddle.optimizer.Optimizer), *_subclasses(paddle.amp.grad_scaler.AmpScaler)}:
            for name in {"step", "minimize"} & vars(kind).keys() if kind not in self._wrapped else ():
                self._wrap(kind, name, self._update)
            self._wrapped.add(kind)
        if self._has_optimizer is None:
            self._has_optimizer = any(type(each) in self._wrapped for each in gc.get_objects())
        result = self._differentiate(run, *args, **kwargs)
        if not self._has_optimizer:
            self._end_step()
        return result

    def _differentiate(self, run: Callable, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        finally:
            self._name_late_gradients()

    def _trace_backward(self) -> None:
        if self._looking_out and not self._traces_backward:
            self._diversion.read()
            self._trace(True)
            self._traces_backward = True

    def _name_late_gradients(self) -> None:
        """Its forward call was not followed, so a gradient kernel that no watched step had can only be named."""
        if not self._traces_backward:
            return
        self._traces_backward = False
        for launch in set(placement.launches_in(self._diversion.read())) - self._launched:
            if launch.on_device and not launch.kernel.startswith("empty"):
                self._output.unseen(launch.kernel, _LATE_GRADIENT)
        self._trace(False)

    def _update(self, update: Callable, owner: Any, *args: Any, **kwargs: Any) -> Any:
        self._has_optimizer = True
        self._loss_scaled |= isinstance(owner, paddle.amp.grad_scaler.AmpScaler) and owner.is_enable()
        result = update(owner, *args, **kwargs)
        self._recorder.gradients.forget()  # an older graph would now use other weights than were recorded
        self._end_step()
        return result

    def _opaque(self, function: Opaque, run: Callable, first: Any, *args: Any, **kwargs: Any) -> Any:
        """Name it as a gap. Paddle traces the functions that it finds, so meanwhile it must find its own."""
        if self._in_opaque or runs_eagerly(first):
            return run(first, *args, **kwargs)
        name, is_own = function.name(first), self._is_own_thread
        if name and is_own:
            self._advance()
        if name and self._step >= self._watched.start:
            self._output.unseen(name, function.why)
            self._graphs.update([name] if function.why == IN_GRAPH else [])
        if not is_own:
            return run(first, *args, **kwargs)
        self._in_opaque = True
        self._intercept()
        try:
            return run(first, *args, **kwargs)
        finally:
            self._in_opaque = False
            self._intercept()
            if function.owner is paddle.static.Executor:
                self._end_step()

    def _end_step(self) -> None:
        def first_call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_own_thread:
                self._advance()
            return self._layer_call(layer, *args, **kwargs)

        if not (self._ended or self._in_opaque):
            self._ended, self._layer_call = True, paddle.nn.Layer.__call__
            paddle.nn.Layer.__call__ = first_call

    def _advance(self) -> None:
        if not self._ended:
            return
        self._ended, paddle.nn.Layer.__call__ = False, self._layer_call
        self._close_step()
        self._recorder.step = self._step = self._step + 1
        # Steps that a loss scaler skips show neither an update nor finite gradients, so watching goes on past them.
        awaits_update = self._recording and bool(self._overflows) and all(self._overflows)
        wanted = self._step in self._watched or (awaits_update and self._step < self._watched.stop + _MOST_SKIPPED)
        if wanted != self._recording:
            if self._stop and not wanted:
                raise SystemExit(0)
            self._looking_out = not wanted
            self._record(wanted)

    def _record(self, on: bool) -> None:
        self._recording = on
        self._intercept()
        self._trace(on)

    def _intercept(self) -> None:
        if self._looking_out and not self._in_opaque:
            self._recorder.hand_over(self._lookout.call, self._lookout.call_elsewhere)
        else:
            self._recorder.switch(self._recording and not self._in_opaque)

    def _trace(self, on: bool) -> None:
        self._diversion.switch(not placement.trace_kernels(on) or on)

    def _record_alone(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        in_backward = self._traces_backward  # as a recomputed block's call is
        self._name_late_gradients()
        self._diversion.read()
        self._trace(True)
        try:
            return self._recorder.record_alone(name, function, args, kwargs)
        finally:
            self._write_tally(one_call=True)
            self._trace(in_backward)
            self._traces_backward = in_backward

    def _close_step(self) -> None:
        if self._recording:
            self._write_tally(graphs=dict(self._graphs), loss_scaled=self._loss_scaled)
        self._diversion.read()
        self._observations, self._graphs = 0, Counter()

    def _write_tally(self, **facts: Any) -> None:
        tally = replace(self._recorder.tally(), **facts)
        tally = replace(tally, blind=self._is_blind())
        self._launched.update(launch for launch, _ in tally.launches)
        if tally.launches or tally.graphs or tally.blind:
            self._output.write(tally)

    def _is_blind(self) -> bool:
        """Whether a launch leaves no trace in the log, as after a predictor's `disable_glog_info`."""
        if not paddle.in_dynamic_mode():
            return False
        self._probe()
        return not any(launch.kernel == "abs" for launch in placement.launches_in(self._diversion.read()))

    def _in_child(self) -> None:
        """A forked process is not recorded, but whatever it does on the device is a gap."""
        self._thread, self._recording, self._looking_out = 0, False, False
        self._trace(False)
        self._recorder.hand_over(self._lookout.call_elsewhere, self._lookout.call_elsewhere)

    def _observed(self, observation: Observation) -> None:
        self._output.write(observation)
        if observation.name == "check_finite_and_unscale_" and observation.values and self._recording:
            self._overflows.append(bool(observation.values[-1].any()))
        self._observations += 1
        if self._observations > _MOST_OBSERVATIONS:
            self._end_step()


def _subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for each in kind.__subclasses__():
        yield from _subclasses(each)
