"""A script's predictors. Each is asked for its graph as its passes left it, fused ops included."""

from __future__ import annotations

import os
import tempfile
import weakref
from typing import Any, Callable, NamedTuple

import paddle
from paddle import inference
from paddle.base import core

from parity.errors import Unsupported
from parity.worker.graphs import exported
from parity.worker.programs import eager_mode
from parity.worker.recording.graphs import on_device
from parity.worker.recording.intercept import wrap
from parity.worker.recording.recorder import reason_of
from parity.worker.script.lookout import shape_class
from parity.worker.script.second_run import SecondRun
from parity.worker.script.watcher import Watcher

_NAME = "a predictor"


class _Graph(NamedTuple):
    program: Any
    weights: dict
    place: Any


class Predictors:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._graphs: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # or why there is none
        self._places: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # a config does not tell its plug-in
        wrap(inference, "create_predictor", self._create)
        wrap(inference.Config, "enable_custom_device", self._enable_custom_device)
        wrap(core.PaddleInferPredictor, "clone", self._clone)
        for predictor in (core.PaddleInferPredictor, core.AnalysisPredictor):
            for method in {"run", "zero_copy_run"} & vars(predictor).keys():
                wrap(predictor, method, self._run)

    def _enable_custom_device(self, enable: Callable, config: Any, device_type: str, *args: Any, **kwargs: Any) -> Any:
        self._places[config] = paddle.CustomPlace(device_type, [*args, kwargs.get("device_id", 0)][0])
        return enable(config, device_type, *args, **kwargs)

    def _create(self, create: Callable, config: Any) -> Any:
        try:
            graph: Any = self._graph_of(create, config)
        except Exception as error:  # if the model is at fault, the script gets the same error below
            graph = reason_of(error)
        predictor = create(config)
        self._graphs[predictor] = graph
        self._watcher.raise_log_level()
        return predictor

    def _graph_of(self, create: Callable, config: Any) -> _Graph:
        """A twin saves it, so that the script's own predictor is just what it asked for."""
        with tempfile.TemporaryDirectory() as folder:
            place, saving, prefix = self._place_of(config), inference.Config(config), os.path.join(folder, "_optimized")
            saving.enable_save_optim_model(True)
            saving.set_optim_cache_dir(folder)
            create(saving)
            for file in filter(os.path.exists, [f"{prefix}.json", f"{prefix}.pdmodel"]):
                return _Graph(*exported.load(file, f"{prefix}.pdiparams"), place)
        raise Unsupported("it does not save its graph; check its model with `parity infer`")

    def _place_of(self, config: Any) -> Any:
        """Raises `Unsupported` for a predictor whose graph cannot be run again."""
        if not paddle.framework.use_pir_api() or config.tensorrt_engine_enabled():
            raise Unsupported("its ops cannot be seen in Paddle 2's IR, nor inside TensorRT")
        if config.use_gpu():
            return paddle.CUDAPlace(config.gpu_device_id())
        if config.use_xpu():
            return paddle.XPUPlace(config.xpu_device_id())
        return self._places.get(config, paddle.CPUPlace())

    def _clone(self, clone: Callable, predictor: Any, *args: Any) -> Any:
        twin = clone(predictor, *args)
        if predictor in self._graphs:
            self._graphs[twin] = self._graphs[predictor]
        return twin

    def _run(self, run: Callable, predictor: Any, *args: Any, **kwargs: Any) -> Any:
        given = next(iter([*args, *kwargs.values()]), None)
        graph = self._graphs.get(predictor, "it was not made by `create_predictor`")
        if isinstance(graph, str):
            if self._watcher.wants(id(predictor)):
                self._watcher.unseen(_NAME, graph)
            return run(predictor, *args, **kwargs)
        names = predictor.get_input_names()
        shapes = (
            [tensor.shape for tensor in given]
            if given
            else [predictor.get_input_handle(name).shape() for name in names]
        )
        if not self._watcher.wants((id(predictor), *map(shape_class, shapes))):
            return run(predictor, *args, **kwargs)
        second, made = SecondRun(self._watcher, _NAME), {}
        with eager_mode(), second.guarded():
            inputs = dict(zip(names, given or [predictor.get_input_handle(name).copy_to_cpu() for name in names]))
            arrays = {**graph.weights, **inputs}
            second.begin([graph.program], graph.place, is_the_same=False)
            made = second.run(graph.program, lambda name: on_device(arrays[name], graph.place))
        returned = run(predictor, *args, **kwargs)
        with eager_mode(), second.guarded():
            fetches = sorted(
                (op.attrs()["col"], op.attrs()["name"])
                for op in graph.program.global_block().ops
                if op.name() == "pd_op.fetch"
            )
            handles = map(predictor.get_output_handle, predictor.get_output_names())
            outputs = returned if given else [handle.copy_to_cpu() for handle in handles]
            second.compare(zip((made[name] for _, name in fetches), outputs))
        return returned
