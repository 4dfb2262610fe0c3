"""Recording a script's calls: all of them in a watched step, and the first of each kind in the others.

Threads take turns at being recorded. If anything goes wrong here, watching stops and the script goes on.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Callable, Hashable, Iterator

import numpy as np
import paddle
from paddle.base import core

from parity.protocol.devices import Launch
from parity.protocol.recording import Observation
from parity.protocol.requests import gist
from parity.worker import placement
from parity.worker.recording.launches import Launches
from parity.worker.recording.recorder import Recorder
from parity.worker.script.lookout import Lookout
from parity.worker.script.output import Output
from parity.worker.script.stderr_redirect import StderrRedirect

_LATE_GRADIENT = "it ran only in a backward pass that was not watched; watch a step that has it, with --start"
_IN_COLLECTIVE = "it is a step of a collective, which is judged whole"
_PATIENCE = 60  # seconds; the thread whose turn it is may be waiting for this one
_set_eval_frame = getattr(core, "set_eval_frame", lambda callback: None)


class Mode(Enum):
    OFF = auto()
    LOOKING_OUT = auto()
    RECORDING = auto()


class _Thread(threading.local):
    is_resting = False  # it has made calls that were not recorded, and so stays out of a watched step until its next
    traces_backward = False  # its backward pass, in a step that is not watched, has reached a new kind of call


class Watcher:
    def __init__(self, output: Output, redirect: StderrRedirect) -> None:
        self.mode, self.has_stopped, self.loss_scaled, self.observations = Mode.OFF, False, False, 0
        self.overflows: list[bool] = []  # for each time that a loss scaler looked at the gradients
        self.before_call: Callable[[tuple], None] | None = None  # takes the arguments of each op's call
        self._probe = functools.partial(core.eager.ops.abs, paddle.to_tensor(np.ones(1), place=paddle.CPUPlace()))
        self._launches = Launches(lambda: self._redirect.read())
        self.begin_process(output, redirect)

    def intercept(self) -> None:
        """Call this once the backward pass has been wrapped for the steps, so that the recorder stands outermost."""
        self.recorder = Recorder(self._observed, self._launches)
        self.recorder.route(self._call, self._in_autograd, lambda: self.is_recording)
        self.recorder.switch(True)

    def leave_parent(self) -> None:
        """After a fork, the log and the output are still the parent's."""
        self._lock, self.has_stopped, self.mode = threading.RLock(), True, Mode.OFF
        self._redirect.abandon()

    def begin_process(self, output: Output, redirect: StderrRedirect) -> None:
        """A forked child keeps nothing of what its parent has seen."""
        self._output, self._redirect, self._lock, self._thread = output, redirect, threading.RLock(), _Thread()
        self._lookout, self._follows = Lookout(self._record_alone, self._trace_backward), False
        self._claimed: Counter = Counter()  # by the observations since the last tally
        self._counted: set[Launch] = set()
        self._uncounted: set[Launch] = set()
        self._launches.resting.clear()
        self._launches.reset()
        self.mode, self.overflows, self.has_stopped = Mode.OFF, [], False
        redirect.read()
        redirect.trace(False)

    @property
    def is_recording(self) -> bool:
        return self.mode is Mode.RECORDING and not self._thread.is_resting

    def switch(self, mode: Mode, step: int, joins: bool = True) -> None:
        """End a step, or a part of one. If this thread `joins`, it has no backward pass to come from earlier calls."""
        with self.turn():
            if self.mode is Mode.RECORDING or self._claimed:
                self._write_tally(whole=self.mode is Mode.RECORDING)
            self._redirect.read()
            self._launches.resting &= {thread.native_id for thread in threading.enumerate()}
            self._rest(self._thread.is_resting and not joins)
            self.recorder.step = self._lookout.step = step
            self.observations = 0
            if mode is not self.mode and not self.has_stopped:
                self.mode = mode
                self._redirect.trace(mode is Mode.RECORDING)

    def forget(self) -> None:
        """After an update, an older graph of this thread would use other weights than were recorded."""
        with self.turn():
            self.recorder.gradients.forget(threading.get_ident())
            self._follows = False

    def finish(self) -> None:
        self.switch(Mode.OFF, self.recorder.step)
        for launch in self._uncounted - self._counted:
            self.unseen(launch.kernel, _LATE_GRADIENT)
        if self.overflows and all(self.overflows):
            self.unseen("the update", "every watched step overflowed, and the loss scaler skipped it")

    def write(self, entry: Any) -> None:
        with self.turn(), self.safely():
            if not self.has_stopped:
                self._output.write(entry)

    def unseen(self, name: str, why: str) -> None:
        with self.turn(), self.safely():
            if not self.has_stopped:
                self._output.unseen(name, why)

    @contextlib.contextmanager
    def safely(self) -> Iterator[None]:
        """Around work of our own, with no call of the script's in it."""
        try:
            yield
        except Exception as error:
            if not self.has_stopped:
                self.has_stopped, self.mode = True, Mode.OFF
                self._output.stop(getattr(error, "strerror", None) or gist(type(error).__name__, str(error)))
                self._redirect.abandon()

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Around work of our own that calls Paddle."""
        with self.safely(), self.recorder.own_work():
            yield

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Yields whether this thread may record. Meanwhile SOT must not translate our frames."""
        translator, is_ours = _set_eval_frame(None), self._lock.acquire(timeout=_PATIENCE)
        try:
            yield is_ours and not is_capturing()
        finally:
            if is_ours:
                self._lock.release()
            _set_eval_frame(translator)

    def wants(self, kind: Hashable) -> bool:
        """Whether to record a graph's run."""
        is_due = self.mode is not Mode.OFF and not is_capturing() and self._lookout.is_due(kind)
        return is_due or (self.is_recording and not is_capturing())

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Count all that the block launches, even in a step that is not watched. Yields whether it may be recorded."""
        with self.turn() as may_record:
            if not may_record or self.is_recording or self.mode is Mode.OFF:
                yield may_record and self.is_recording
                return
            is_lookout, self._follows = self.mode is Mode.LOOKING_OUT, True
            self._launches.catch_up()
            if is_lookout:
                self._write_tally(whole=False)
                self._redirect.trace(True)
            self._rest(False)
            try:
                yield True
            finally:
                self._launches.catch_up()
                self._rest(not self._thread.traces_backward)
                if is_lookout:
                    self._write_tally(whole=True)
                    self._redirect.trace(self._thread.traces_backward)

    def _call(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        if not paddle.in_dynamic_mode():
            return function(*args, **kwargs)
        if self.before_call:
            self.before_call(args)
        if self.is_recording:
            with self.turn() as may_record:
                if may_record and self.is_recording:
                    return self.recorder.call(name, function, args, kwargs)
        if not self._thread.is_resting:
            self._rest(True)
        if self.mode is Mode.OFF:
            return function(*args, **kwargs)
        return self._lookout.call(name, function, args, kwargs)

    def _record_alone(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        with self.alone() as may_record:
            return self.recorder.call(name, function, args, kwargs) if may_record else function(*args, **kwargs)

    def _in_autograd(self, name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        is_pass = name.startswith("run_")
        try:
            if self.is_recording or (self._follows and name != "clear_gradient"):
                with self.turn() as may_record:
                    if may_record and self.mode is not Mode.OFF:
                        return self.recorder.in_autograd(name, function, args, kwargs)
            return function(*args, **kwargs)
        finally:
            if is_pass and self._thread.traces_backward:
                self._end_traced_backward()

    def _trace_backward(self) -> None:
        if self.mode is Mode.LOOKING_OUT and not self._thread.traces_backward:
            with self.turn():
                self._redirect.read()
                self._redirect.trace(True)
                self._thread.traces_backward = True
                self._rest(False)

    def _end_traced_backward(self) -> None:
        with self.turn():
            self._thread.traces_backward = False
            if self.mode is Mode.LOOKING_OUT:
                self._write_tally(whole=False)
                self._redirect.trace(False)
            self._rest(True)

    def _rest(self, is_resting: bool) -> None:
        self._thread.is_resting, resting = is_resting, self._launches.resting
        (resting.add if is_resting else resting.discard)(threading.get_native_id())

    def _write_tally(self, whole: bool) -> None:
        """Of a backward pass that was not followed `whole`, a kernel is a gap only if it is never counted."""
        with self.safely():
            tally, claimed, self._claimed = self.recorder.tally(), self._claimed, Counter()
            if whole:
                tally = replace(tally, blind=self._is_blind())
            else:
                launched = (launch for launch, _ in tally.launches if not launch.kernel.startswith("empty"))
                self._uncounted.update(launch for launch in launched if launch.on_device)
                tally = replace(tally, launches=list(claimed.items()), harmless=())
            self._counted.update(launch for launch, _ in tally.launches)
            if tally.launches or tally.blind:
                self.write(replace(tally, loss_scaled=self.loss_scaled, one_call=self.mode is not Mode.RECORDING))

    def _is_blind(self) -> bool:
        """Whether a launch leaves no trace in the log."""
        if not paddle.in_dynamic_mode():
            return False
        self._probe()
        return not any(launch.kernel == "abs" for launch in placement.launches_in(self._redirect.read()))

    def _observed(self, observation: Observation) -> None:
        self.write(observation)
        self._claimed.update(() if observation.repeats_launch else observation.launches)
        if observation.name == "check_finite_and_unscale_" and observation.values and self.mode is Mode.RECORDING:
            self.overflows.append(bool(observation.values[-1].any()))
        self.observations += 1

    def around_library(self, has_run: bool) -> None:
        if self.is_recording or self._thread.traces_backward:
            with self.safely():
                self._launches.excuse_new(_IN_COLLECTIVE) if has_run else self._launches.catch_up()

    def raise_log_level(self) -> None:
        """Call this when the script may have turned off Paddle's log."""
        with self.turn(), self.safely():
            self._redirect.trace(self.mode is Mode.RECORDING)


def is_capturing() -> bool:
    """While a CUDA graph is captured, no kernel runs, and reading a tensor would break the capture."""
    return core.is_cuda_graph_capturing()
