"""The ways in which a script runs graphs: `to_static`, loaded and static programs, and predictors.

Each graph that is to be judged runs twice. The script gets the results of its own run. The other shows every value
inside, and counts only if its results agree with those.
"""

from __future__ import annotations

import functools
import importlib
import os
import threading
from typing import Any, Callable, Sequence

import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core, executor
from paddle.jit.dy2static.program_translator import ProgramCache, StaticFunction

import parity
from parity.worker.graphs.pieces import as_tensor
from parity.worker.graphs.walk import all_ops
from parity.worker.programs import eager_mode
from parity.worker.recording.call import is_computed
from parity.worker.recording.graphs import on_device
from parity.worker.recording.intercept import wrap
from parity.worker.script.lookout import shape_class, sort_of
from parity.worker.script.predictors import Predictors
from parity.worker.script.second_run import SecondRun
from parity.worker.script.steps import Steps
from parity.worker.script.watcher import Mode, Watcher
from parity.worker.training.patching import patched

_PROGRAM, _LOADED = "a static program", "a loaded program"
_LEGACY = "the ops inside a graph cannot be seen in Paddle 2's IR"
_UNKNOWN = "this version of Paddle runs it in a way that is not watched"


class _Running(threading.local):
    name = _LOADED  # of the innermost `to_static` function
    layer: Any = None  # Paddle's `PartialProgramLayer`, which holds the graph, until that is run


class Graphs:
    def __init__(self, watcher: Watcher, steps: Steps) -> None:
        self._watcher, self._steps, self._running = watcher, steps, _Running()
        self._has_met_sot = False
        wrap(StaticFunction, "__call__", self._static_function)
        wrap(executor.Executor, "run", self._executor)
        wrap(_legacy_C_ops, "run_program", self._gap(lambda: self._running.name, _LEGACY))
        wrap(executor.Executor, "train_from_dataset", self._gap(lambda: _PROGRAM, _LEGACY))
        cuda_graph = importlib.import_module("paddle.device.cuda.graphs").CUDAGraph
        wrap(cuda_graph, "replay", self._gap(lambda: "a CUDA graph", "the kernels that it replays cannot be seen"))
        if not hasattr(_C_ops, "_run_custom_op"):
            wrap(core.eager, "_run_custom_op", self._gap(lambda: "a custom op", "Paddle 2 hides its tensors"))
        layer = importlib.import_module("paddle.jit.dy2static.pir_partial_program").PartialProgramLayer
        for method in {"__call__", "sot_call"} & vars(layer).keys():
            wrap(layer, method, self._partial_program)
        for owner, name in ((_C_ops, "run_program"), (_legacy_C_ops, "pir_run_program")):  # the second is Paddle 3.0's
            if hasattr(owner, name):
                wrap(owner, name, self._run_program)
        wrap(executor._StandaloneExecutor, "run", self._plan)
        Predictors(watcher)
        # Paddle traces the functions that it finds, so meanwhile it must find its own.
        originals = [*watcher.recorder.originals(), *steps.intercept_models()]
        self._public = [entry for entry in originals if not entry[0].__name__.endswith("_ops")]
        wrap(ProgramCache, "_build_once", functools.partial(_with_originals, originals))

    def _gap(self, name: Callable[[], str], why: str) -> Callable:
        def unseen(run: Callable, *args: Any, **kwargs: Any) -> Any:
            self._unseen(name(), why)
            return run(*args, **kwargs)

        return unseen

    def _unseen(self, name: str, why: str) -> None:
        if self._watcher.mode is not Mode.OFF:
            with self._watcher.turn():
                self._watcher.unseen(name, why)

    def _static_function(self, call: Callable, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._has_met_sot and type(function).__name__.startswith("Symbolic"):
            self._has_met_sot = True
            with patched(self._public):
                translate = importlib.import_module("paddle.jit.sot.translate")
            core.eval_frame_skip_file_prefix((os.path.dirname(parity.__file__) + os.sep,))
            wrap(translate, "eval_frame_callback", functools.partial(_with_originals, self._public))
        name = getattr(function.dygraph_function, "__qualname__", _LOADED)
        outer, self._running.name = self._running.name, self._running.name if "SIR" in name else name
        try:
            return call(function, *args, **kwargs)
        finally:
            self._running.name = outer

    def _partial_program(self, call: Callable, layer: Any, *args: Any) -> Any:
        self._running.layer = layer
        returned = call(layer, *args)
        if self._running.layer is layer:
            self._unseen(self._running.name, _UNKNOWN)
        return returned

    def _run_program(self, run: Callable, inputs: Any, parameters: Any, *rest: Any) -> Any:
        layer, tensors = self._running.layer, [*(inputs or ()), *(parameters or ())]
        self._running.layer = None
        if not self._watcher.wants((layer.program_id, layer.training, *map(sort_of, inputs or ()))):
            return run(inputs, parameters, *rest)
        second, made = SecondRun(self._watcher, self._running.name), {}
        with second.guarded():
            program, place = layer.program, paddle.framework._current_expected_place()
            names = program.program_name_attr
            named = dict(zip([*names["fx"], *names["fp"]], tensors))
            made = {name: on_device(tensor, place) for name, tensor in named.items()}
            second.begin([program.forward_program, program.backward_program], place)
            made.update(second.run(program.forward_program, made.__getitem__))
        returned = run(inputs, parameters, *rest)
        with second.guarded():
            outputs = rest[0] if returned is None else returned  # before Paddle 3.2 the caller makes them
            real = {**named, **dict(zip(names["fo"], outputs or ()))}
            second.compare([(made.get(name), tensor) for name, tensor in real.items()])
            if any(map(is_computed, outputs or ())):
                for_backward = {
                    name: made[name] for name in program.backward_program.global_block().kwargs() if name in made
                }
                receivers = dict(zip([*names["bx_g"], *names["bp_g"]], range(len(tensors))))
                second.follow(program.backward_program, for_backward, zip(names["bo_g"], outputs), tensors, receivers)
        return returned

    def _executor(self, run: Callable, *args: Any, **kwargs: Any) -> Any:
        program = [*args[1:2], kwargs.get("program")][0] or paddle.static.default_main_program()
        if not paddle.framework.use_pir_api() or not isinstance(program, paddle.pir.Program):
            run = functools.partial(self._gap(lambda: _PROGRAM, _LEGACY), run)
            return self._steps.around_program(lambda: run(*args, **kwargs), is_step=True, trains=False)
        names = _op_names(program, program.num_ops())
        is_startup, trains = "builtin.set_parameter" in names, any(name.endswith("_grad") for name in names)
        return self._steps.around_program(lambda: run(*args, **kwargs), not is_startup, trains)

    def _plan(self, run: Callable, runner: Any, feed_names: Sequence[str], *args: Any) -> Any:
        if not paddle.framework.use_pir_api():
            return run(runner, feed_names, *args)
        find = functools.partial(_in_scope, runner._scope)
        shapes = (runner._scope.find_var(name).get_tensor().shape() for name in feed_names)
        if not self._watcher.wants((id(runner), *map(shape_class, shapes))):
            return run(runner, feed_names, *args)
        second, made = SecondRun(self._watcher, _PROGRAM), {}
        with eager_mode(), second.guarded():
            if len(runner._plan.job_list()) > 1:
                raise NotImplementedError("it is split into several jobs")
            program, place = runner._plan.ir_program(runner._plan.job_types()[0]), _specific(runner._place)
            second.begin([program], place)
            made = second.run(program, find)
        fetched = run(runner, feed_names, *args)
        with eager_mode(), second.guarded():
            fetches = (op.attrs() for op in program.global_block().ops if op.name() == "pd_op.fetch")
            real = {attrs["name"]: fetched[attrs["col"]] for attrs in fetches}
            real = {
                name: as_tensor(value) if isinstance(value, core.DenseTensor) else value for name, value in real.items()
            }
            second.compare([(tensor, real[name] if name in real else find(name)) for name, tensor in made.items()])
        return fetched


def _with_originals(originals: Sequence, function: Callable, *args: Any, **kwargs: Any) -> Any:
    with patched(originals):
        return function(*args, **kwargs)


@functools.lru_cache(maxsize=8)
def _op_names(program: Any, count: int) -> frozenset[str]:
    """`count` tells a program that has grown."""
    return frozenset(op.name() for op in all_ops(program.global_block()))


def _in_scope(scope: Any, name: str) -> Any:
    variable = scope.find_var(name)
    return None if variable is None else as_tensor(variable.get_tensor())


def _specific(place: Any) -> Any:
    """An executor keeps its place in a form that tensors do not take."""
    return paddle.framework._get_paddle_place(str(place)[len("Place(") : -1])
