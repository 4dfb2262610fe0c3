"""One rank of a model whose weights, optimizer state or stages are split among ranks by `paddle.distributed.fleet`.

On one rank it is the whole model, which loads what several have saved.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import paddle
from paddle import distributed
from paddle.distributed import fleet

from parity.errors import Unsupported
from parity.protocol.training import Shard, StepRecord, name_of
from parity.worker.code import load
from parity.worker.training import tensors
from parity.worker.training.drivers.eager import Eager
from parity.worker.training.job import Job

_DEGREES = {"tensor": "mp_degree", "sharded": "sharding_degree", "pipeline": "pp_degree"}
_MICRO_BATCHES = 2
_SCHEDULE = "schedule.pdopt"


class ModelParallel(Eager):
    def __init__(self, job: Job) -> None:
        self._form, self._ranks = job.options["parallel"], job.options["ranks"]
        if self._ranks > 1:
            strategy = fleet.DistributedStrategy()
            strategy.hybrid_configs = {"dp_degree": 1, _DEGREES[self._form]: self._ranks}
            micro_batch = len(job.batches[0][0]) // _MICRO_BATCHES
            strategy.pipeline_configs = {"accumulate_steps": _MICRO_BATCHES, "micro_batch_size": micro_batch}
            fleet.init(is_collective=True, strategy=strategy)
        super().__init__(job)
        (optimizer,) = self.optimizers
        self._updater = fleet.distributed_optimizer(optimizer) if self._ranks > 1 else optimizer
        self._updated: dict[str, Any] = {}
        update = optimizer._apply_optimize
        optimizer._apply_optimize = lambda *args, **kwargs: self._before_update(update, *args, **kwargs)

    def _build_model(self) -> Any:
        """A stage of a pipeline drops the others' layers, and keeps its own under their names."""
        model = self._parallel = self.job.build_model()
        for key, tensor in tensors.model_tensors(model).items():
            whole, axis = self.job.weights[name_of(key)], _split_axis(tensor)
            tensors.assign(
                tensor, whole if axis is None else np.split(whole, self._ranks, axis)[distributed.get_rank()]
            )
        if self._ranks > 1 and self._form == "pipeline":
            self._parallel = fleet.meta_parallel.PipelineLayer(
                list(model), self._ranks, loss_fn=load(self.job.loss or {})
            )
            own = set(map(id, self._parallel.sublayers()))
            model = paddle.nn.Sequential(*(pair for pair in model.named_children() if id(pair[1]) in own))
        if self._ranks > 1:
            self._parallel = fleet.distributed_model(self._parallel)
        return model

    def step(self, batches: list) -> StepRecord:
        if self._ranks > 1 and self._form == "pipeline":
            loss = self._parallel.train_batch(batches[0], self._updater)
            return StepRecord({"loss": loss.item()}, self._updated, [])
        step = self._backward(batches)
        self._updater.step()
        self.model.clear_gradients()
        return StepRecord(step.losses, self._updated, step.draws)

    def _forward(self, inputs: tuple) -> tuple[Any, list]:
        return self.objective.apply(self._parallel, inputs), []

    def _before_update(self, update: Any, loss: Any, startup_program: Any, params_grads: list, **kwargs: Any) -> Any:
        """Only here have the gradients been reduced, and not yet been clipped."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        self._updated = {
            names[id(parameter)]: _own_part(tensors.to_numpy(gradient), parameter)
            for parameter, gradient in params_grads
        }
        return update(loss, startup_program, params_grads, **kwargs)

    def state(self) -> dict:
        parameters = dict(self.model.named_parameters())
        return {key: _own_part(value, parameters.get(name_of(key))) for key, value in super().state().items()}

    def save(self, folder: str) -> None:
        distributed.save_state_dict(self._sharded_state(), folder)
        if distributed.get_rank() == 0:
            paddle.save(self.optimizers[0]._learning_rate.state_dict(), os.path.join(folder, _SCHEDULE))

    def load(self, folder: str) -> None:
        self._create_accumulators()
        distributed.load_state_dict(self._sharded_state(), folder)
        self.optimizers[0]._learning_rate.set_state_dict(paddle.load(os.path.join(folder, _SCHEDULE)))

    def _sharded_state(self) -> dict:
        if not hasattr(self.optimizers[0], "sharded_state_dict"):
            raise Unsupported(f"Paddle {paddle.__version__} cannot load a checkpoint at another degree of parallelism")
        weights = self.model.sharded_state_dict()
        return {**weights, **self.optimizers[0].sharded_state_dict(weights)}


def _split_axis(tensor: Any) -> int | None:
    return tensor.split_axis if getattr(tensor, "is_distributed", False) else None


def _own_part(values: np.ndarray, parameter: Any) -> Any:
    """What has a split parameter's shape is split as it is."""
    axis = _split_axis(parameter)
    return Shard(axis, values) if axis is not None and list(values.shape) == list(parameter.shape) else values
