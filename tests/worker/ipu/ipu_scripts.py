"""Scripts as an IPU's users write them. They run in a worker, on Paddle's real `IpuStrategy`."""

import contextlib

import numpy as np
import paddle
from paddle.base import core
from paddle.jit.dy2static.program_translator import ProgramCache

from parity.worker import placement
from parity.worker.ipu import program
from parity.worker.training import drivers
from parity.worker.training.job import Job

X = np.linspace(-1, 1, 8, dtype="float32").reshape(4, 2)


class Line(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(2, 1, paddle.nn.initializer.Constant(0.5), bias_attr=False)

    def forward(self, x):
        return paddle.incubate.identity_loss(paddle.square(self.linear(x)), "mean")


def line_with_adam():
    with paddle.utils.unique_name.guard():
        model = Line()
        return model, paddle.optimizer.Adam(0.125, parameters=model.parameters())


def dynamic():
    (earlier, trained), (model, optimizer) = line_with_adam(), line_with_adam()
    earlier(paddle.to_tensor(X)).backward()
    trained.step()
    optimizer.set_state_dict(trained.state_dict())
    seen = {"moment on the CPU": accumulator(trained, "moment1"), "start": model.linear.weight.numpy()}
    paddle.jit.to_static(model, full_graph=True)
    paddle.set_device("ipu")
    strategy = paddle.static.IpuStrategy()
    strategy.set_optimizer(optimizer)
    seen["first loss"] = model(paddle.to_tensor(X)).numpy()
    seen["moment after compiling"], seen["stale"] = accumulator(optimizer, "moment1"), model.linear.weight.numpy()
    model.set_state_dict({"linear.weight": np.full((2, 1), 100, "float32")})
    seen["second loss"] = model(paddle.to_tensor(X)).numpy()
    core.IpuBackend.get_instance().weights_to_host()
    strategy.release_patch()
    return {**seen, "fresh": model.linear.weight.numpy(), "beta1_pow": accumulator(optimizer, "beta1_pow_acc")}


def accumulator(optimizer, name):
    (tensor,) = optimizer._accumulators[name].values()
    return tensor.numpy()


def static(fetch_gradient=False, batches=1, options=None, **momentum):
    paddle.enable_static()
    model = Line()
    loss = model(paddle.static.data("x", [-1, 2]))
    paddle.optimizer.Momentum(0.125, **momentum).minimize(loss)
    executor = paddle.static.Executor(paddle.set_device("ipu"))
    executor.run(paddle.static.default_startup_program())
    strategy = paddle.static.IpuStrategy()
    strategy.set_graph_config(micro_batch_size=4)
    strategy.set_options({"batches_per_step": batches, **(options or {})})
    fetch = [model.linear.weight.name + "@GRAD" if fetch_gradient else loss.name]
    compiled = paddle.static.IpuCompiledProgram(ipu_strategy=strategy).compile(["x"], fetch)
    return executor.run(compiled, feed={"x": np.tile(X, (batches, 1))}, fetch_list=fetch)[0]


def patches_around(job):
    """Whether Paddle is patched while a driver lives and once it is closed, and what it raised."""

    def patchable():
        return ProgramCache.__getitem__, paddle.optimizer.lr.LRScheduler.step

    originals, raised = patchable(), None
    with contextlib.closing(drivers.build(Job.from_message(job))) as driver:
        try:
            driver.state()
        except Exception as error:
            raised = f"{type(error).__name__}: {error}"
        during = patchable() != originals
    return {"during": during, "after": patchable() != originals, "raised": raised}


def native_options(job):
    with contextlib.closing(drivers.build(Job.from_message(job))) as driver:
        driver.step(Job.from_message(job).batches_of(0))
        return {"options": core.IpuBackend.get_instance().options, "state": driver.state()}


def forward(api, arrays):
    with placement.observe() as seen:
        values = program.run_forward(getattr(paddle, api), arrays)
    return values, seen.summary()
