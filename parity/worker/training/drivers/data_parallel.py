"""One rank of several, through `paddle.distributed.fleet`. The host starts the ranks and gives each its share."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed import fleet

from parity.worker import device
from parity.worker.training import tensors
from parity.worker.training.drivers.eager import Eager
from parity.worker.training.job import Job


class DataParallel(Eager):
    """Ranks that share a card cannot use its collectives; they average their gradients on the host, with gloo."""

    def __init__(self, job: Job) -> None:
        self._through_host = job.options["on_host"]
        fleet.init(is_collective=True)
        paddle.set_device(device.current().device)
        super().__init__(job)
        if self._through_host:
            self._parallel = self.model
            self.notes.append("the ranks shared one card and met on the host, so its collectives were not tested")
        else:
            self._parallel = fleet.distributed_model(self.model)

    def _forward(self, inputs: tuple) -> tuple[Any, list]:
        with self._recorder.recording() as drawn:
            return self.objective.apply(self._parallel, inputs), drawn

    def _backward(self, batches: list) -> Any:
        step = super()._backward(batches)
        for parameter in self.model.parameters() if self._through_host else ():
            if parameter.grad is not None:
                gradient = tensors.to_numpy(parameter.grad)
                total = paddle.to_tensor(tensors.widen(gradient, "float32"), place=paddle.CPUPlace())
                paddle.distributed.all_reduce(total)
                mean = total.numpy() / paddle.distributed.get_world_size()
                tensors.assign(parameter.grad, mean.astype(gradient.dtype))
        return step
