"""Program and Executor: one program trains, and a second, which shares its variables, evaluates."""

from __future__ import annotations

import contextlib
import os
from itertools import chain
from typing import Any, Sequence

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype

from parity.errors import BadCheckpoint, Unsupported
from parity.protocol.training import LOSS_SCALE, WEIGHTS, State, StepRecord, kind_of, name_of
from parity.worker import device, legacy_ir, programs
from parity.worker.training import checkpoint, schedules, tensors
from parity.worker.training.drivers.base import Driver
from parity.worker.training.drivers.static import fusion, program
from parity.worker.training.drivers.static.precision import Precision, precision_of
from parity.worker.training.job import Job

_PROGRAM, _EXTRAS = "model", "extras.pdstate"


class Programs(Driver):
    """What every static driver has: a scope of its own that holds the state, and `static.save` and `static.load`."""

    precision: Precision
    train: program.Forward

    def __init__(self, job: Job, place: Any, legacy: bool = False) -> None:
        super().__init__(job)
        self.place, self.executor = place, paddle.static.Executor(place)
        self.scope = paddle.static.Scope()
        with contextlib.ExitStack() as modes:
            modes.enter_context(programs.static_mode())
            if legacy:
                modes.enter_context(legacy_ir.guard())
            modes.enter_context(paddle.static.scope_guard(self.scope))
            modes.callback(paddle.set_default_dtype, "float32")
            paddle.set_default_dtype("float64" if job.precision == "float64" else "float32")
            self.startup = paddle.static.Program()
            self.build()
            held = tensors.model_tensors(self.train.model)
            # In a program, a recurrent layer has a buffer of scratch that it lacks in eager mode.
            held = {key: variable for key, variable in held.items() if name_of(key) in job.weights}
            held.update(tensors.optimizer_tensors(self.train.model, self.optimizers))
            with programs.tracing():  # a few optimizers keep their state in values that have no name
                self.names = {**{key: variable.name for key, variable in held.items()}, **self.precision.scaler()}
            for key, name in self.names.items():
                if kind_of(key) in (*WEIGHTS, State.MASTER):
                    self.write(name, job.weights[name_of(key)])
            self._modes = modes.pop_all()

    def build(self) -> None:
        """Set `precision`, `train` and `optimizers`, and run the startup program."""
        raise NotImplementedError

    def build_optimizers(self) -> list:
        optimizers = self.job.build_optimizers(self.train.model)
        if tensors.needs_closure(optimizers[0]):
            raise Unsupported(f"{type(optimizers[0]).__name__} works only in eager mode")
        return optimizers

    def value(self, name: str) -> np.ndarray:
        return np.array(self.scope.find_var(name).get_tensor())

    def write(self, name: str, array: Any) -> None:
        """Overwrite a variable, which keeps its dtype and shape."""
        old = self.value(name)
        self.scope.find_var(name).get_tensor().set(_like(np.reshape(array, old.shape), old.dtype.name), self.place)

    def state(self) -> dict:
        values = {key: self.value(name) for key, name in self.names.items()}
        return {key: value.reshape(()) if kind_of(key) is State.SCALER else value for key, value in values.items()}

    def save(self, folder: str) -> None:
        """`static.save` knows nothing of schedulers, nor in the legacy IR of the loss scale."""
        paddle.static.save(self.train.program, os.path.join(folder, _PROGRAM))
        extras = {key: self.value(name).tolist() for key, name in self.precision.scaler().items()}
        extras.update({key: schedule.state_dict() for key, schedule in self._schedules().items()})
        paddle.save(extras, os.path.join(folder, _EXTRAS))
        checkpoint.save_random(folder)

    def load(self, folder: str) -> None:
        extras = checkpoint.read(os.path.join(folder, _EXTRAS))
        try:
            paddle.static.load(self.train.program, os.path.join(folder, _PROGRAM))
        except Exception as error:
            raise BadCheckpoint(f"the checkpoint is damaged or does not match the program: {error}") from error
        for key, name in self.precision.scaler().items():
            self.write(name, extras.get(key, self.value(name)))
        for key, schedule in self._schedules().items():
            schedule.set_state_dict(extras[key])
        checkpoint.load_random(folder)

    def close(self) -> None:
        self._modes.close()

    def _schedules(self) -> dict:
        rates = {f"schedule/{index}": optimizer._learning_rate for index, optimizer in enumerate(self.optimizers)}
        return {key: rate for key, rate in rates.items() if isinstance(rate, paddle.optimizer.lr.LRScheduler)}


class Static(Programs):
    """Trains a static program, into which accumulated batches are unrolled."""

    def __init__(self, job: Job) -> None:
        self._switches = job.options.get("build_strategy")
        super().__init__(job, paddle.set_device(device.current().device), legacy=bool(self._switches))

    def build(self) -> None:
        job, self.precision = self.job, precision_of(self.job)
        self._test = None
        with programs.building(self.startup), programs.tracing():
            self.train = program.forward(job, self.precision, job.batches, training=True, copies=job.accumulate)
            if job.options.get("clone_for_test"):
                self._test = program.cloned_for_test(self.train)
            self.optimizers = self.build_optimizers()
            self._gradients = self._minimize()
        if job.held_out and not self._test:
            with programs.building(paddle.static.Program()):
                self._test = program.forward(job, self.precision, job.held_out, training=False)
        self.executor.run(self.startup)
        self.precision.initialize(self.place, self._test and self._test.program)
        self._runnable = self.train.program
        if self._switches:
            self._runnable = fusion.compile_with(self.train.program, self._switches, self.place, self.notes)

    def step(self, batches: list) -> StepRecord:
        for optimizer, rate in zip(self.optimizers[:-1], schedules.rates(self.optimizers).values()):
            self.write(optimizer._global_learning_rate(self.train.program).name, rate)  # a program has one scheduler
        scaler = self.precision.scaler()
        scale = float(self.value(scaler[LOSS_SCALE])[0]) if scaler else None
        fetched = [self.train.losses, self._gradients, [drawn for _, drawn in self.train.recorders]]
        values = iter(
            self._run(self._runnable, self.train, [*chain(*batches)], [*tensors.flatten(fetched, "").values()])
        )
        losses, gradients, drawn = tensors.each_leaf(lambda _: next(values), fetched)
        if scale:
            gradients = {name: (value / np.float32(scale)).astype(value.dtype) for name, value in gradients.items()}
        draws = [draw for (recorder, _), shown in zip(self.train.recorders, drawn) for draw in recorder.draws(shown)]
        return StepRecord(
            {name: float(tensors.widen(loss).reshape(())) for name, loss in losses.items()}, gradients, draws
        )

    def evaluate(self, batch: Any) -> tuple[float, Any]:
        assert self._test
        return self._test.nest(self._run(self._test.program, self._test, batch, self._test.fetches()))

    def _minimize(self) -> dict:
        """Returns copies of the gradients, taken before unscaling and clipping overwrite them."""
        loss, parameters = self.train.losses["loss"], tensors.trainable(self.train.model)
        decorated = self.precision.decorate(list(self.optimizers), loss)
        owned = [{parameter.name for parameter in tensors.parameters_of(optimizer)} for optimizer in self.optimizers]
        trained = [parameter for parameter in parameters.values() if any(parameter.name in names for names in owned)]
        pairs = decorated[0].backward(loss, self.startup, trained)
        shown = [] if self.job.options.get("hide_gradients") else pairs
        with program.copies_of({parameter.name: gradient for parameter, gradient in shown}) as copies:
            for optimizer, names in zip(decorated, owned):
                optimizer.apply_gradients([pair for pair in pairs if pair[0].name in names])
        return {name: copies[parameter.name] for name, parameter in parameters.items() if parameter.name in copies}

    def _run(self, runnable: Any, forward: program.Forward, arrays: Sequence, fetches: list) -> list:
        feed = {feed.name: _like(array, convert_dtype(feed.dtype)) for feed, array in zip(forward.feeds, arrays)}
        return self.executor.run(runnable, feed=feed, fetch_list=fetches)


def _like(array: np.ndarray, dtype: str) -> np.ndarray:
    """Values that `dtype` can hold exactly, as that dtype. Paddle calls bfloat16 uint16."""
    if array.dtype == dtype:
        return array
    wide = tensors.widen(array, "float64")
    return (
        (wide.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16) if dtype == "uint16" else wide.astype(dtype)
    )
