"""One process of a watched script, from its import of Paddle or its fork to its end."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.process
import multiprocessing.queues
import os
import sys
from typing import Any, Callable, NoReturn

import paddle

from parity.protocol.recording import UNCAUGHT
from parity.protocol.requests import gist
from parity.worker.distributed.recording import Collectives
from parity.worker.ops.tensors import flattened
from parity.worker.recording.intercept import wrap
from parity.worker.script.graphs import Graphs
from parity.worker.script.output import Output
from parity.worker.script.schedule import Schedule
from parity.worker.script.stderr_redirect import StderrRedirect
from parity.worker.script.steps import Steps
from parity.worker.script.watcher import Mode, Watcher


class Process:
    """Its log is deleted only after an orderly end, so that the host can tell a death whatever a shell returns."""

    def __init__(self, orders: dict, output: Output, redirect: StderrRedirect) -> None:
        self._orders, self._output, self._pid = orders, output, os.getpid()
        self._watcher = watcher = Watcher(output, redirect)
        self._steps = Steps(watcher, Schedule(orders["window"] and range(*orders["window"])), orders["stop"])
        self._collectives = Collectives(watcher.write, lambda: watcher.recorder.site(), watcher.own_work)
        self._collectives.around_library = watcher.around_library
        watcher.intercept()
        Graphs(watcher, self._steps)
        watcher.before_call = self._steps.before_call
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._end)
        wrap(os, "_exit", self._exit)
        wrap(multiprocessing.queues.SimpleQueue, "put", self._reply)
        wrap(multiprocessing.process.BaseProcess, "terminate", self._terminate)
        self._steps.begin()

    def _forked(self) -> None:
        """Most children never compute, and leave no file."""
        self._watcher.leave_parent()
        self._steps.losses.drop()
        self._watcher.before_call = self._steps.before_graph = self._first_call

    def _first_call(self, args: tuple) -> None:
        """A data loader's work on the CPU is not the model's."""
        tensors = (argument for argument in flattened(args) if isinstance(argument, paddle.Tensor))
        if paddle.io.get_worker_info() and all(tensor.place.is_cpu_place() for tensor in tensors):
            return
        self._watcher.before_call, self._steps.before_graph = self._steps.before_call, lambda args: None
        self._output, self._pid = Output(self._orders["folder"], self._orders["reader"]), os.getpid()
        with contextlib.suppress(OSError):
            self._watcher.begin_process(self._output, StderrRedirect(self._output.log))
            self._steps.begin()

    def _reply(self, put: Callable, *args: Any) -> None:
        """A pool ends its workers with a signal, so each accounts for its work before it answers."""
        if self._watcher.mode is Mode.RECORDING and multiprocessing.parent_process():
            self._watcher.switch(Mode.RECORDING, self._watcher.recorder.step, joins=False)
        put(*args)

    def _terminate(self, terminate: Callable, child: Any) -> None:
        """A child that the script ends on purpose has not died."""
        if child.is_alive():
            with contextlib.suppress(OSError):
                os.unlink(Output(self._orders["folder"], None, child.pid).log)
        terminate(child)

    def _end(self) -> None:
        if os.getpid() != self._pid or not os.path.exists(self._output.log):
            return
        self._collectives.finish()
        self._steps.finish()
        with contextlib.suppress(OSError):
            if error := getattr(sys, "last_value", None):
                with open(self._output.log, "a") as file:
                    print(UNCAUGHT + gist(type(error).__name__, str(error)), file=file)
            else:
                os.unlink(self._output.log)

    def _exit(self, exit_at_once: Callable[[int], NoReturn], status: int) -> NoReturn:
        try:
            if not status:
                self._end()
        finally:
            exit_at_once(status)
