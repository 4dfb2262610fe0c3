"""Counting a script's steps, and telling the watcher which to record.

A step ends with an optimizer's update, with a backward pass if the script has no optimizer, or with a static program's
run. The next begins with the next forward pass, so that the updates of several optimizers belong to one step.

A script that does not train begins a step whenever it calls a model that it has called in this one. In a script that
does, such calls without gradients are the *rounds* of an evaluation. They are thinned out as steps are.
"""

from __future__ import annotations

import os
import sys
import threading
from typing import Any, Callable, Sequence

import paddle
from paddle.base import core
from paddle.jit.dy2static.program_translator import StaticFunction

from parity.worker.ops.tensors import flattened
from parity.worker.recording.intercept import Interceptor, wrap
from parity.worker.script.losses import LossLog
from parity.worker.script.schedule import Schedule
from parity.worker.script.watcher import Mode, Watcher, is_capturing

_MOST_OBSERVATIONS = 50_000  # of one step, for a script that has no steps
_MOST_SKIPPED = 32  # steps; a loss scale that is halved each time is small enough by then
# An optimizer that wraps another, as those for sharding do, calls only the last of these.
_UPDATES = ("step", "minimize", "_apply_optimize")


class Steps:
    def __init__(self, watcher: Watcher, schedule: Schedule, stop: bool) -> None:
        self._watcher, self._schedule, self._stop = watcher, schedule, stop
        self.losses = LossLog(watcher.write)
        self.before_graph: Callable[[tuple], None] = lambda args: None  # a model may be one, and call no op
        self._step = self._rounds = self._skipped = 0
        self._trains = self._has_optimizer = self._in_round = self._is_watched = False
        self._ended_by: set[int] = set()  # the threads that have ended this step
        self._called: set[int] = set()  # the models, since this step or round began
        self._passes = threading.local()
        self._wrapped: set[type] = set()
        self._models = Interceptor(self._call_model, any_thread=True)
        for scaler in (paddle.amp.grad_scaler.AmpScaler, paddle.amp.GradScaler):
            self._wrap_updates(scaler)
        paddle.optimizer.Optimizer.__new__ = staticmethod(self._new_optimizer)
        wrap(core.eager, "run_backward", self._backward)

    def intercept_models(self) -> list[tuple[Any, str, Any]]:
        """Returns the owner, name and original of each method that it replaces."""
        self._models.methods(paddle.nn.Layer, {"__call__": "layer"})
        self._models.methods(StaticFunction, {"__call__": "function"})
        self._models.methods(core.PaddleInferPredictor, {"run": "predictor"})
        self._models.switch(True)
        return self._models.originals()

    def begin(self) -> None:
        self._step, self._ended_by, self._called, self._in_round = 0, set(), set(), False
        self._begin_step()

    def finish(self) -> None:
        with self._watcher.safely():
            self.losses.flush(at_once=True)
            self._watcher.finish()

    def around_program(self, run: Callable[[], Any], is_step: bool, trains: bool) -> Any:
        """A static program's loss is the first scalar that it fetches."""
        self.before_graph(())
        self._advance()
        fetched = run()
        if trains:
            scalars = (value for value in fetched if getattr(value, "size", 0) == 1 and value.dtype.kind == "f")
            self.losses.take(self._step, [*scalars][:1])
        if is_step:
            self._end_step()
        return fetched

    def _new_optimizer(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        """Some optimizers never call their base's `__init__`."""
        for base in kind.__mro__:
            self._wrap_updates(base)
        self._begin_training()
        self._has_optimizer = True
        return object.__new__(kind)

    def _wrap_updates(self, kind: type) -> None:
        for name in vars(kind).keys() & _UPDATES if kind not in self._wrapped else ():
            wrap(kind, name, self._update)
        self._wrapped.add(kind)

    def _begin_training(self) -> None:
        """What looked like steps before this was a preparation, so the count starts again."""
        was_training, self._trains = self._trains, True
        if not was_training and self._step and paddle.in_dynamic_mode():
            self.begin()

    def _call_model(self, sort: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        self.before_graph(args)
        if sort == "predictor" or paddle.in_dynamic_mode():
            model, has_gradients = args[0], sort != "predictor" and paddle.is_grad_enabled()
            is_inference = not has_gradients or not (self._trains or getattr(model, "training", True))
            if is_inference and id(model) in self._called and not self._ended_by:
                self._repeat()
            elif self._ended_by or not is_inference:
                self._advance()
            self._called.add(id(model))
        return function(*args, **kwargs)

    def _repeat(self) -> None:
        self._called = set()
        if not self._trains:
            self._end_step()
            self._advance()
        elif not self._schedule.window:
            self._rounds, self._in_round = self._rounds + 1, True
            self._switch(self._schedule.has(self._rounds))

    def _backward(self, run: Callable, roots: Sequence, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._passes, "is_running", False):  # a recomputed block runs a pass inside another
            return run(roots, *args, **kwargs)
        self._trains = self._passes.is_running = True
        try:
            result = run(roots, *args, **kwargs)
        finally:
            self._passes.is_running = False
        with self._watcher.safely():
            self.losses.take(self._step, () if is_capturing() else roots)
        if not self._has_optimizer:
            self._end_step()
        return result

    def _update(self, update: Callable, owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = update(owner, *args, **kwargs)
        if paddle.in_dynamic_mode():
            self._watcher.loss_scaled |= isinstance(owner, paddle.amp.grad_scaler.AmpScaler) and owner.is_enable()
            self._watcher.forget()
            self._end_step()
        return result

    def _end_step(self) -> None:
        self._ended_by.add(threading.get_ident())

    def before_call(self, args: tuple) -> None:
        """A forward pass need not begin with a layer."""
        if self._watcher.observations > _MOST_OBSERVATIONS:
            self._end_step()
            self._advance()
        elif (self._ended_by or self._in_round) and paddle.is_grad_enabled() and _wants_gradient(args):
            self._advance()

    def _advance(self) -> None:
        """Begin the next step if this one has ended, and else go back to it from an evaluation."""
        if not (self._ended_by or self._in_round) or getattr(self._passes, "is_running", False) or is_capturing():
            return
        joins = threading.get_ident() in self._ended_by or self._in_round
        has_ended, self._ended_by, self._called, self._in_round = bool(self._ended_by), set(), set(), False
        if has_ended:
            self._step += 1
            self._begin_step(joins)
        else:
            self._switch(self._is_watched)

    def _begin_step(self, joins: bool = True) -> None:
        # Steps that a loss scaler skips show neither an update nor finite gradients, so watching goes on past them.
        overflows, is_due = self._watcher.overflows, self._schedule.has(self._step)
        awaits_update = self._is_watched and bool(overflows) and all(overflows) and self._skipped < _MOST_SKIPPED
        self._is_watched, self._skipped = is_due or awaits_update, self._skipped + (awaits_update and not is_due)
        if self._stop and not self._is_watched and self._step > self._schedule.start:
            _end_script()
        self._switch(self._is_watched, joins)
        with self._watcher.turn(), self._watcher.safely():
            self.losses.flush()
        if not self._is_watched and joins:
            self._watcher.forget()

    def _switch(self, is_watched: bool, joins: bool = True) -> None:
        between = Mode.LOOKING_OUT if self._step >= self._schedule.start else Mode.OFF
        with self._watcher.safely():
            self._watcher.switch(Mode.RECORDING if is_watched else between, self._step, joins)


def _wants_gradient(args: tuple) -> bool:
    return any(isinstance(argument, paddle.Tensor) and not argument.stop_gradient for argument in flattened(args))


def _end_script() -> None:
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(0)
    sys.stdout.flush()
    os._exit(0)
