"""Counting a script's training steps, and recording those that were asked for.

A step ends with an optimizer's update, or with a backward pass if the script has no optimizer. The next begins when a
layer or a graph is next called, so that the updates of several optimizers belong to one step.
"""

from __future__ import annotations

import atexit
import functools
import gc
import os
import struct
from collections import Counter
from dataclasses import replace
from typing import Any, Callable, Iterator

import paddle
from paddle.base import core
from paddle.jit.dy2static.program_translator import StaticFunction

from parity import wire
from parity.protocol import RECORDING_FORMAT, Watched
from parity.worker import placement
from parity.worker.recording.launches import Launches
from parity.worker.recording.recorder import Recorder
from parity.worker.script.diversion import Diversion

_MOST_OBSERVATIONS = 50_000  # of one step, for a script that never trains


class Steps:
    def __init__(self, file: str, diversion: Diversion, watched: range, stop: bool) -> None:
        self._file, self._diversion, self._watched, self._stop = file, diversion, watched, stop
        self._output: Any = None
        self._step, self._observations, self._graph_depth = 0, 0, 0
        self._recording = self._ended = self._finished = self._loss_scaled = False
        self._graphs: Counter = Counter()
        self._wrapped: set = set()
        self._has_optimizer: bool | None = None
        self._layer_call = paddle.nn.Layer.__call__
        self._wrap(core.eager, "run_backward", self._backward)
        self._wrap(StaticFunction, "__call__", self._graph)
        self._wrap(paddle.static.Executor, "run", self._graph)
        self._recorder = Recorder(self._observed, Launches(diversion.read))

    def begin(self) -> None:
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._in_child)
        self._diversion.read()
        self._record(0 in self._watched)

    def _wrap(self, owner: Any, name: str, handler: Callable) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._finished else handler(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    def _backward(self, run: Callable, *args: Any, **kwargs: Any) -> Any:
        self._advance()
        # The script may define an optimizer of its own at any time.
        for kind in {*_subclasses(paddle.optimizer.Optimizer), *_subclasses(paddle.amp.grad_scaler.AmpScaler)}:
            for name in {"step", "minimize"} & vars(kind).keys() if kind not in self._wrapped else ():
                self._wrap(kind, name, self._update)
            self._wrapped.add(kind)
        if self._has_optimizer is None:
            self._has_optimizer = any(type(each) in self._wrapped for each in gc.get_objects())
        result = run(*args, **kwargs)
        if not self._has_optimizer:
            self._end_step()
        return result

    def _update(self, update: Callable, owner: Any, *args: Any, **kwargs: Any) -> Any:
        self._has_optimizer = True
        self._loss_scaled |= isinstance(owner, paddle.amp.grad_scaler.AmpScaler) and owner.is_enable()
        result = update(owner, *args, **kwargs)
        self._recorder.gradients.forget()  # an older graph would now use other weights than were recorded
        self._end_step()
        return result

    def _graph(self, run: Callable, graph: Any, *args: Any, **kwargs: Any) -> Any:
        """Paddle traces the functions that it finds, so it must find its own."""
        if self._graph_depth:
            return run(graph, *args, **kwargs)
        self._advance()
        is_program, self._graph_depth = isinstance(graph, paddle.static.Executor), 1
        if self._recording:
            self._graphs["a static program" if is_program else graph.dygraph_function.__qualname__] += 1
            self._recorder.switch(False)
        try:
            return run(graph, *args, **kwargs)
        finally:
            self._graph_depth = 0
            if self._recording:
                self._recorder.switch(True)
            if is_program:
                self._end_step()

    def _end_step(self) -> None:
        def first_call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            self._advance()
            return self._layer_call(layer, *args, **kwargs)

        if not (self._ended or self._graph_depth):
            self._ended, self._layer_call = True, paddle.nn.Layer.__call__
            paddle.nn.Layer.__call__ = first_call

    def _advance(self) -> None:
        if not self._ended:
            return
        self._ended, paddle.nn.Layer.__call__ = False, self._layer_call
        if self._finished:
            return
        self._close_step()
        self._step += 1
        if self._step >= self._watched.stop:
            self._finish()
            if self._stop:
                raise SystemExit(0)
        elif (self._step in self._watched) != self._recording:
            self._record(True)
        self._recorder.step = self._step

    def _record(self, on: bool) -> None:
        self._recording = on
        self._recorder.switch(on)
        self._diversion.switch(not placement.trace_kernels(on) or on)

    def _close_step(self) -> None:
        if self._recording:
            tally = replace(self._recorder.tally(), graphs=dict(self._graphs), loss_scaled=self._loss_scaled)
            if tally.launches or tally.graphs:  # a launcher imports Paddle too
                self._write(tally)
        self._diversion.read()
        self._observations, self._graphs = 0, Counter()

    def _finish(self) -> None:
        if not self._finished:
            self._close_step()
            self._record(False)
            self._finished = True

    def _in_child(self) -> None:
        """A data loader's worker is not watched."""
        self._finished, self._output = True, None
        self._record(False)

    def _observed(self, observation: Any) -> None:
        self._write(observation)
        self._observations += 1
        if self._observations > _MOST_OBSERVATIONS:
            self._end_step()

    def _write(self, entry: Any) -> None:
        """Each entry follows its length, so that the host can read the file while it grows."""
        if self._output is None:
            self._output = open(self._file, "wb", buffering=0)  # noqa: SIM115 - open for as long as the process lives
            rank = os.environ.get("PADDLE_TRAINER_ID", "")
            self._write(Watched(RECORDING_FORMAT, int(rank) if rank.isdecimal() else None, paddle.__version__))
        data = b"".join(wire.encode(entry))
        self._output.write(struct.pack("<Q", len(data)) + data)


def _subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for each in kind.__subclasses__():
        yield from _subclasses(each)
