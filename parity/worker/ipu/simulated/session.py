"""A PopART session, played by another device: it owns its weights, and shows the host only what is fetched."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.base.data_feeder import convert_dtype

from parity.worker import programs
from parity.worker.ipu.simulated import graphs


class _Graph:
    """One program on the device, with memory that the host's scope does not share."""

    def __init__(self, program: Any, place: Any) -> None:
        self.program, self._place = program, place
        self.persistent = graphs.persistent_inputs(program)
        self._scope, self._executor = core.Scope(), paddle.static.Executor(place)

    def write(self, name: str, value: np.ndarray) -> None:
        dtype = convert_dtype(self.program.global_block().var(name).dtype)
        self._scope.var(name).get_tensor().set(np.asarray(value, dtype), self._place)

    def read(self, name: str) -> np.ndarray:
        return np.array(self._scope.find_var(name).get_tensor())

    def run(self, feed: dict[str, np.ndarray], fetch: list[str]) -> list[np.ndarray]:
        with programs.static_mode():
            return self._executor.run(self.program, feed=feed, fetch_list=fetch, scope=self._scope)


class SimulatedSession:
    """A compiled program on the stand-in device. Weights are uploaded at compilation, and never again."""

    def __init__(self, program: Any, feeds: list[str], fetches: list[str], options: Any, host: Any, place: Any) -> None:
        self._feeds, self._fetches, self._options, self._host = feeds, fetches, options, host
        forward = graphs.forward_graph(program)
        written = {name for op in forward.global_block().ops for name in op.output_arg_names}
        for name in set(fetches) - written:
            raise RuntimeError(f"Output tensor {name} is not found, please check the model.")
        self._shapes = [self._fixed_shape(forward.global_block().var(name)) for name in feeds]
        self._fed_dtypes = {name: convert_dtype(forward.global_block().var(name).dtype) for name in feeds}
        self._dtypes = {name: self._on_host(name).dtype for name in graphs.persistent_inputs(forward)}
        for name, dtype in self._dtypes.items():
            if options["is_training"] and dtype not in (np.float16, np.float32):
                raise ValueError(f"Currently, we only support FLOAT16 and FLOAT with Paddle, but {name} is {dtype}.")
        self._model = _Graph(graphs.lower(forward), place)
        for name in self._dtypes:
            self._model.write(name, self._on_host(name))
        self._optimizer = _Optimizer(program, host, place) if options["is_training"] else None
        self._gradients = self._differentiate(graphs.loss_name(program)) if options["is_training"] else []
        core.default_custom_device_generator(place).manual_seed(options["random_seed"])
        self._random = np.random.default_rng(options["random_seed"])

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Consume `batches_per_step` batches of `accumulation_factor` micro-batches, and stack every fetch."""
        accumulating = self._options["enable_gradient_accumulation"]
        batches, factor = self._options["batches_per_step"], self._options["accumulation_factor"] if accumulating else 1
        streams = [self._stream(*feed, batches, factor) for feed in zip(self._feeds, inputs, self._shapes)]
        fetched = []
        for batch in range(batches):
            gradients = []
            for micro in range(factor):
                feed = {name: stream[batch, micro] for name, stream in zip(self._feeds, streams)}
                values = self._model.run(feed, self._fetches + self._gradients)
                fetched.append(values[: len(self._fetches)])
                gradients.append(values[len(self._fetches) :])
            if self._optimizer:
                self._update([np.mean(replicas, axis=0, dtype=np.float32) for replicas in zip(*gradients)])
        leading = ([factor] if accumulating else []) + ([batches] if batches > 1 else [])  # in Paddle's order
        return [
            _narrow(np.stack(replicas).reshape(leading + list(replicas[0].shape) or [1])) for replicas in zip(*fetched)
        ]

    def weights_to_host(self) -> None:
        if self._optimizer:  # for an inference graph Paddle only logs a warning
            weights = {name: self._model.read(name) for name in self._dtypes}
            for name, value in {**weights, **self._optimizer.state()}.items():
                tensor = self._host.find_var(name).get_tensor()
                tensor.set(value.astype(self._on_host(name).dtype), core.CPUPlace())  # in place: layers share it

    def _on_host(self, name: str) -> np.ndarray:
        return _from_scope(self._host, name)

    def _fixed_shape(self, variable: Any) -> list[int]:
        shape = list(variable.shape)
        return [self._options["micro_batch_size"], *shape[1:]] if shape and shape[0] < 0 else shape

    def _stream(self, name: str, data: np.ndarray, shape: list[int], batches: int, factor: int) -> np.ndarray:
        expected = self._fed_dtypes[name]
        if data.size != batches * factor * math.prod(shape) or data.dtype != expected:
            requested = f"{batches} x {factor} x {shape} of {expected}"
            raise ValueError(f"Unexpected input '{name}': {list(data.shape)} of {data.dtype}, not {requested}")
        lowered = convert_dtype(self._model.program.global_block().var(name).dtype)  # a norm's weight is widened
        return _narrow(data).astype(lowered).reshape(batches, factor, *shape)

    def _differentiate(self, loss: str) -> list[str]:
        assert self._optimizer
        program = self._model.program
        with paddle.static.program_guard(program, paddle.static.Program()):
            pairs = paddle.static.append_backward(program.global_block().var(loss), self._optimizer.parameters)
        gradients = {parameter.name: gradient.name for parameter, gradient in pairs}
        self._optimizer.parameters = list(gradients)
        return list(gradients.values())

    def _update(self, gradients: list[Any]) -> None:
        assert self._optimizer
        weights = {name: self._model.read(name) for name in self._dtypes}
        rate = self._options["lr"] if self._options["is_dynamic"] else None
        weights.update(self._optimizer.step(weights, gradients, rate))
        for name, value in weights.items():
            self._model.write(name, self._round(value, self._dtypes[name]))

    def _round(self, value: np.ndarray, dtype: Any) -> np.ndarray:
        nearest = value.astype(dtype)
        if dtype != np.float16 or not self._options["enable_stochastic_rounding"]:
            return nearest
        other = np.nextafter(nearest, np.where(value > nearest, np.inf, -np.inf).astype(dtype))
        chance = (value - nearest.astype(np.float32)) / (other.astype(np.float32) - nearest)
        return np.where(self._random.random(value.shape) < chance, other, nearest)


class _Optimizer:
    """PopART's optimizer counts steps where Paddle's multiplies powers of beta; the host sees the count."""

    def __init__(self, program: Any, host: Any, place: Any) -> None:
        self._graph, self._host = _Graph(graphs.update_graph(program), place), host
        ops = graphs.optimizer_ops(self._graph.program)
        self.parameters = [op.input("Param")[0] for op in ops]
        self._rates = {name for op in ops if "LearningRate" in op.input_names for name in op.input("LearningRate")}
        self._counts: dict[str, int] = {}
        self._hidden = {*self.parameters, *self._rates}
        for name in set(self._graph.persistent) - self._hidden:
            self._graph.write(name, _from_scope(host, name))
        for op in (op for op in ops if "Beta1Pow" in op.input_names):
            count = self._counts[op.input("Beta1Pow")[0]] = int(_from_scope(host, op.input("Beta1Pow")[0])[0])
            for slot, beta in (("Beta1Pow", "beta1"), ("Beta2Pow", "beta2")):
                for name in op.input(slot) if slot in op.input_names else ():
                    self._graph.write(name, np.array([op.attr(beta) ** (count + 1)]))
                    self._hidden.add(name)

    def step(self, weights: dict[str, np.ndarray], gradients: list[np.ndarray], rate: float | None) -> dict[str, Any]:
        for name in self.parameters:
            self._graph.write(name, weights[name])
        for name in self._rates:
            self._graph.write(name, _from_scope(self._host, name).reshape(1) if rate is None else np.array([rate]))
        self._graph.run({name + "@GRAD": gradient for name, gradient in zip(self.parameters, gradients)}, [])
        self._counts = {name: count + 1 for name, count in self._counts.items()}
        return {name: self._graph.read(name) for name in self.parameters}

    def state(self) -> dict[str, np.ndarray]:
        accumulators = {name: self._graph.read(name) for name in set(self._graph.persistent) - self._hidden}
        return {**accumulators, **{name: np.array([count]) for name, count in self._counts.items()}}


def _from_scope(scope: Any, name: str) -> np.ndarray:
    variable = scope.find_var(name)
    if variable is None:
        raise RuntimeError(f"Tensor {name} is not found in the scope")
    return np.array(variable.get_tensor())


def _narrow(array: np.ndarray) -> np.ndarray:
    return array.astype(np.int32) if array.dtype == np.int64 else array
