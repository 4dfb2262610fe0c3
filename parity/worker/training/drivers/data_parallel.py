"""One rank of several, through `paddle.distributed.fleet`. The host starts the ranks and gives each its share."""

from __future__ import annotations

import os
import sys
from typing import Any

import paddle
from paddle.distributed import fleet

from parity.vocabulary import card_of
from parity.worker import device
from parity.worker.training import tensors
from parity.worker.training.drivers.eager import Eager
from parity.worker.training.job import Job

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class DataParallel(Eager):
    """Ranks that share a card cannot use its collectives; they average their gradients on the host, with gloo."""

    def __init__(self, job: Job) -> None:
        rank = job.options["rank"]
        self._through_host = rank["shares_card"] and device.current().type != "cpu"
        _join(rank["index"], rank["ports"], on_host=rank["shares_card"])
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


def _join(index: int, ports: list[int], on_host: bool) -> None:
    """Join the process group, with the settings that `paddle.distributed.launch` would give a rank."""
    here, endpoints = device.current(), [f"127.0.0.1:{port}" for port in ports]
    os.environ.pop("MASTER_ADDR", None)  # a cluster's own settings would send the ranks elsewhere
    os.environ.update(
        PADDLE_TRAINER_ID=str(index),
        PADDLE_TRAINERS_NUM=str(len(ports)),
        PADDLE_CURRENT_ENDPOINT=endpoints[index],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_MASTER=endpoints[0],
        PADDLE_WITH_GLOO="0",
        GLOO_SOCKET_IFNAME=_LOOPBACK,
    )
    if on_host:
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    else:
        os.environ["PADDLE_DISTRI_BACKEND"] = {"gpu": "nccl", "xpu": "bkcl"}.get(here.type, "xccl")
        os.environ["PADDLE_XCCL_BACKEND"] = here.type  # up to Paddle 3.2, a plug-in's collectives go by this
        os.environ.update({f"FLAGS_selected_{here.type}s": card_of(here.device)[1:], "NCCL_SOCKET_IFNAME": _LOOPBACK})
    fleet.init(is_collective=True)
    paddle.set_device(here.device)
