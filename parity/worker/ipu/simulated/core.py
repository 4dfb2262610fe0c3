"""The native objects that `paddle.static.IpuStrategy` and `IpuCompiledProgram` call: options, backend and passes."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import numpy as np
import paddle
from paddle.base import core
from paddle.base.framework import IrGraph
from paddle.static.nn.common import PyFuncRegistry

from parity.worker.ipu.simulated import graphs
from parity.worker.ipu.simulated.handlers import check_handlers, handled
from parity.worker.ipu.simulated.session import SimulatedSession

_DEFAULTS: dict[str, Any] = {
    "is_training": True,
    "is_dynamic": False,
    "need_avg_shard": False,
    "enable_fp16": False,
    "enable_manual_shard": False,
    "enable_pipelining": False,
    "enable_gradient_accumulation": False,
    "enable_stochastic_rounding": False,
    "num_ipus": 1,
    "batches_per_step": 1,
    "micro_batch_size": 1,
    "accumulation_factor": 1,
    "random_seed": 0,
    "accumulation_and_replication_reduction_type": 0,
    "mean_accumulation_and_replication_reduction_strategy": 0,
    "lr": 0.0,
    "partials_type_matmuls": "",
    "convolution_options": {},
    "location_optimizer": {},
}


class _Strategy:
    """Options are looked up by name and Python type, so `lr=1` is an unknown option."""

    def __init__(self) -> None:
        self.options = dict(_DEFAULTS)

    def set_options(self, options: dict[str, Any]) -> None:
        for name, value in options.items():
            if name not in _DEFAULTS or _kind(value) is not _kind(_DEFAULTS[name]):
                raise ValueError(f"Cannot find option: {name}, type: {type(value).__name__} when setting IpuStrategy")
            self.options[name] = value

    def get_option(self, name: str) -> dict[str, Any]:
        return {"value": self.options[name]}


class _Backend:
    """A process has one of these, and it holds one session: a compilation drops the session before it."""

    def __init__(self, place: Any) -> None:
        self.place, self.handlers = place, handled(place.get_device_type())
        self.scope: Any = None
        self.options: dict[str, Any] = {}
        self.session: SimulatedSession | None = None
        self._failure: Exception | None = None
        self.runtime = PyFuncRegistry(lambda *inputs: self._run([np.array(tensor) for tensor in inputs]))

    def get_instance(self) -> _Backend:
        return self

    def set_scope(self, scope: Any) -> None:
        self.scope = scope

    def set_ipu_strategy(self, strategy: _Strategy) -> None:
        self.options = strategy.options

    def weights_to_host(self) -> None:
        if self.session:
            self.session.weights_to_host()

    def reset(self) -> None:
        self.session = None

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        if self.session is None:
            raise RuntimeError("The IPU has no session: nothing is compiled")
        try:
            return self.session.run(*inputs)
        except Exception as error:
            if not self.options["is_dynamic"]:
                raise
            self._failure = error  # a Python exception that crosses `run_program` aborts the process
            return []  # `py_func` objects to this with one of Paddle's own

    def run_program(self, native: Callable, *arguments: Any) -> Any:
        self._failure = None
        try:
            return native(*arguments)
        except Exception as error:
            raise self._failure or error from None


def _kind(value: Any) -> type:
    return next((kind for kind in (bool, int, float, str, dict) if isinstance(value, kind)), type(None))


class _Pass:
    def __init__(self, backend: _Backend, name: str) -> None:
        self._backend, self._name = backend, name
        self._lists: dict[str, list[str]] = {}

    def set(self, name: str, value: list[str]) -> None:
        self._lists[name] = list(value)

    def apply(self, graph: Any) -> None:
        work = _PASSES[self._name]
        if work:
            work(self._backend, graph, **self._lists)


def _program_of(graph: Any) -> Any:
    return paddle.static.Program.parse_from_string(graph.origin_program_desc().serialize_to_string())


def _align_optimizer_state(backend: _Backend, graph: Any) -> None:
    """Turn the host's powers of beta1 into step counts, in place."""
    for op in graphs.optimizer_ops(graphs.update_graph(_program_of(graph))):
        if "Beta1Pow" in op.input_names:
            tensor = backend.scope.find_var(op.input("Beta1Pow")[0]).get_tensor()
            power = float(np.array(tensor)[0])
            if 0 < power < 1:
                tensor.set(np.array([round(math.log(power, op.attr("beta1"))) - 1], np.float32), core.CPUPlace())


def _canonicalize(backend: _Backend, graph: Any) -> None:
    check_handlers(graphs.forward_graph(_program_of(graph)), backend.handlers)


def _build_session(backend: _Backend, graph: Any, feed_list: list[str], fetch_list: list[str]) -> None:
    options = backend.options
    backend.session = None
    if options["enable_pipelining"]:
        accumulating = options["is_training"] and options["enable_gradient_accumulation"]
        depth = options["accumulation_factor" if accumulating else "batches_per_step"]
        stages = 2 * options["num_ipus"] - 1 if options["is_training"] else options["num_ipus"]
        if depth < stages:
            raise RuntimeError(f"For pipelining, depth ({depth}) must be at least the number of stages ({stages})")
    backend.session = SimulatedSession(_program_of(graph), feed_list, fetch_list, options, backend.scope, backend.place)


def _replace_with_runtime(backend: _Backend, graph: Any, feed_list: list[str], fetch_list: list[str]) -> None:
    """Leave one op, which runs the session. `py_func` plays `ipu_runtime`, so Paddle's own executors call it."""
    editable = IrGraph(graph)
    variables = {node.name(): node for node in editable.all_var_nodes()}
    feeds, fetches = ([variables[name] for name in names] for names in (feed_list, fetch_list))
    kept = {node.id() for node in feeds + fetches}
    editable.safe_remove_nodes({node for node in editable.all_nodes() if node.id() not in kept})
    attributes = {"forward_callable_id": backend.runtime.id, "backward_callable_id": -1, "op_role": 0}
    runtime = editable.create_op_node("py_func", attributes, {"X": feeds}, {"Out": fetches})
    for node in feeds:
        editable.link_to(node, runtime)
    for node in fetches:
        editable.link_to(runtime, node)


# The passes that map to None only prepare the graph for PopART; the session does their work when it is built.
_PASSES: dict[str, Any] = {
    "optimizer_extract_pass": None,
    "optimizer_state_align_pass": _align_optimizer_state,
    "forward_graph_extract_pass": None,
    "infer_shape_pass": None,
    "avg_shard_pass": None,
    "delete_scale_op_pass": None,
    "popart_canonicalization_pass": _canonicalize,
    "ipu_inplace_pass": None,
    "ipu_graph_builder_pass": _build_session,
    "ipu_runtime_replacer_pass": _replace_with_runtime,
}


def install(place: Any) -> None:
    """Make this process's Paddle an IPU build, for good. Its sessions compute on `place`, a plug-in device's."""
    backend, native_pass = _Backend(place), core.get_pass
    core.is_compiled_with_ipu = lambda: True
    core.get_ipu_device_count = lambda: 2
    core.IPUPlace = type("IPUPlace", (core.CPUPlace,), {})  # an IPU build keeps its tensors in host memory too
    core.IpuStrategy, core.IpuBackend = _Strategy, backend
    paddle._legacy_C_ops.run_program = functools.partial(backend.run_program, paddle._legacy_C_ops.run_program)
    core.get_pass = lambda name: _Pass(backend, name) if name in _PASSES else native_pass(name)
