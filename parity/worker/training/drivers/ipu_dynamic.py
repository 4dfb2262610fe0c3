"""The IPU's dynamic life cycle: `IpuStrategy` patches `to_static`, and calling the model then trains it."""

from __future__ import annotations

import os
import traceback
from typing import Any

import paddle
from paddle.base.compiler import IpuDynamicPatcher

from parity.errors import ParityError, Unsupported
from parity.protocol.training import StepRecord, name_of
from parity.worker import placement, programs
from parity.worker.ipu import program as ipu
from parity.worker.training import checkpoint, tensors
from parity.worker.training.drivers import ipu_common
from parity.worker.training.drivers.base import Driver
from parity.worker.training.drivers.static.program import recording
from parity.worker.training.job import Job
from parity.worker.training.objective import Objective

_WEIGHTS, _OPTIMIZER = "model.pdparams", "optimizer0.pdopt"
_MOST_INPUTS = 8


class IpuDynamic(Driver):
    """Weights are uploaded only by the compilation, so that waits until any checkpoint is loaded."""

    restores_optimizer = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        with paddle.utils.unique_name.guard():
            self.model = job.build_model()
            for key, tensor in tensors.model_tensors(self.model).items():
                tensors.assign(tensor, job.weights[name_of(key)])
            self.optimizers = job.build_optimizers(self.model)
        ipu_common.check_limits(job, self.optimizers)
        if len(job.batches[0]) > _MOST_INPUTS:
            raise Unsupported(f"in dynamic mode, an IPU's batch may have at most {_MOST_INPUTS} arrays")
        self.model.train()
        self._graph = _Graph(job.objective(self.model))
        self._strategy: Any = None
        self._launches: list = []

    def step(self, batches: list) -> StepRecord:
        self._compile()
        rate = self.optimizers[0].get_lr()
        if rate != self._strategy.get_option("lr"):  # schedulers that override `step` slip past Paddle's patch
            self._strategy.set_options({"lr": float(rate)})
        inputs = _inputs(batches)
        with ipu.on_ipu():
            values = iter(paddle.utils.flatten(self._graph(*inputs)))
        placement.report(self._launches)
        losses, drawn = tensors.each_leaf(lambda _: next(values).numpy(), self._graph.traced["fetched"])
        return ipu_common.shown(self.job, losses, self._graph.traced["recorder"], drawn)

    def evaluate(self, batch: Any) -> tuple[float, Any]:
        raise Unsupported(
            "an evaluation would replace the IPU's one session and lose its optimizer; static mode does it"
        )

    def state(self) -> dict:
        self._compile()
        ipu.weights_to_host()
        held = {**tensors.model_tensors(self.model), **tensors.optimizer_tensors(self.model, self.optimizers)}
        return ipu_common.visible({key: tensor.numpy() for key, tensor in held.items()})

    def save(self, folder: str) -> None:
        ipu.weights_to_host()
        checkpoint.save(folder, self.model, self.optimizers, None)

    def load(self, folder: str) -> None:
        """The weights and the schedule. Loading Adam's moments would be in vain: compilation zeroes them."""
        weights = checkpoint.read(os.path.join(folder, _WEIGHTS))
        checkpoint.require_match(_WEIGHTS, weights, self.model.state_dict())
        self.model.set_state_dict({key: _as_traced(value) for key, value in weights.items()})
        schedule = checkpoint.read(os.path.join(folder, _OPTIMIZER)).get("LR_Scheduler")
        if schedule:
            self.optimizers[0]._learning_rate.set_state_dict(schedule)
        self.notes.append(
            "IpuStrategy's dynamic path zeroes the optimizer's state when it compiles, so only the weights were "
            "resumed here; static mode tests the optimizer's resume."
        )

    def close(self) -> None:
        """What `IpuStrategy.release_patch` calls, which is needed even if the strategy was never finished."""
        IpuDynamicPatcher.release_patch()

    def _compile(self) -> None:
        if self._strategy:
            return
        first, inputs = self.job.batches[0], _inputs(self.job.batches_of(0))
        rows = {len(array) if array.ndim else None for array in first}
        if self.job.accumulate > 1 and (len(rows) > 1 or None in rows):
            raise Unsupported("to accumulate gradients in dynamic mode, an IPU needs all inputs to have one batch size")
        specs = [paddle.static.InputSpec.from_tensor(operand, f"input_{index}") for index, operand in enumerate(inputs)]
        for spec in specs if self.job.accumulate > 1 else ():
            spec.shape = (-1, *spec.shape[1:])  # the compiler fills in the micro-batch
        static = paddle.jit.to_static(self._graph, input_spec=specs, full_graph=True)
        with ipu.on_ipu(), ipu.compiling(), paddle.utils.unique_name.guard():
            micro_batch = len(first[0]) if self.job.accumulate > 1 else 1
            self._strategy = ipu_common.strategy_for(self.job, training=True, micro_batch=micro_batch)
            self._strategy.set_optimizer(self.optimizers[0])
            try:
                concrete, _ = static.forward.get_concrete_program(*inputs, is_train=True)
            except ParityError:
                raise
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                if any(frame.name == "compile" for frame in frames):  # `IpuCompiledProgram`'s, so not tracing
                    raise
                raise programs.untraceable(error) from error
        self._launches = ipu.launches(concrete.main_program)


class _Graph(paddle.nn.Layer):
    """The model with its loss. The patched `to_static` takes only named tensors, and returns only a flat tuple."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = objective.model, objective
        if isinstance(objective.loss, paddle.nn.Layer):
            self.loss = objective.loss
        self.traced: dict = {}

    def forward(self, a, b=None, c=None, d=None, e=None, f=None, g=None, h=None):  # type: ignore[no-untyped-def]
        with recording() as recorded:
            losses, _ = self.objective([given for given in (a, b, c, d, e, f, g, h) if given is not None])
        fetched = [ipu_common.marked(losses), recorded[1]]
        self.traced.update(fetched=fetched, recorder=recorded[0])
        outputs = tuple(tensors.flatten(fetched, "").values())
        return outputs if len(outputs) > 1 else outputs[0]


def _inputs(batches: list) -> list:
    return [_as_traced(paddle.to_tensor(array)) for array in ipu_common.joined(batches)]


def _as_traced(tensor: Any) -> Any:
    """A model is traced in float32, since many APIs refuse float16 in a program; compiling then casts all of it."""
    return tensor.astype("float32") if tensor.dtype == paddle.float16 else tensor
