"""Building a job's forward pass as a static program."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Iterator, Sequence

import paddle

from parity.worker import programs
from parity.worker.training import tensors
from parity.worker.training.drivers.static.precision import Precision
from parity.worker.training.job import Job
from parity.worker.training.randomness import Recorder


@dataclass
class Forward:
    program: Any
    model: Any
    feeds: list  # the placeholders of every batch, flat
    losses: dict
    output: Any
    recorders: list  # for each batch: a `Recorder`, and the variables that show its draws

    def fetches(self) -> list:
        """What evaluation returns: the loss, then the output's tensors."""
        return [self.losses["loss"], *filter(_is_variable, tensors.flatten(self.output, "").values())]

    def nest(self, values: Sequence) -> tuple[float, Any]:
        rest = iter(values[1:])
        output = tensors.each_leaf(lambda leaf: next(rest) if _is_variable(leaf) else None, self.output)
        return float(tensors.widen(values[0]).reshape(())), output


def forward(job: Job, precision: Precision, batches: Sequence, *, training: bool, copies: int = 1) -> Forward:
    """The model applied to `copies` batches shaped like `batches`, with their losses averaged."""
    with programs.tracing():
        model = precision.build_model(job)
        model.train() if training else model.eval()
        objective = job.objective(model)
        feeds = [_placeholders(batches, copy, precision) for copy in range(copies)]
        results, recorders = [], []
        for batch in feeds:
            with precision.auto_cast(), recording() as recorder:
                results.append(objective(batch))
            recorders.append(recorder)
    losses, output = results[0]
    if copies > 1:
        losses = {name: paddle.add_n([named[name] for named, _ in results]) * (1 / copies) for name in losses}
    return Forward(paddle.static.default_main_program(), model, [*chain(*feeds)], losses, output, recorders)


@contextlib.contextmanager
def recording() -> Iterator[tuple[Recorder, list]]:
    """The legacy IR does not go through the calls that a `Recorder` intercepts, so its dropouts are looked up."""
    recorder, block = Recorder(), paddle.static.default_main_program().global_block()
    first = len(block.ops)
    with recorder.recording() as drawn:
        yield recorder, drawn
    for op in [] if paddle.framework.in_pir_mode() else block.ops[first:]:
        if op.type == "dropout" and not op.attr("is_test"):
            recorder.calls.append({"op": "dropout", "p": op.attr("dropout_prob")})
            drawn.append([block.var(op.input("X")[0]), block.var(op.output("Out")[0])])


def cloned_for_test(train: Forward) -> Forward:
    """The inference program that Paddle derives from a training program, before its backward pass is added."""
    if not paddle.framework.in_pir_mode():
        return replace(train, program=train.program.clone(for_test=True))
    twins = paddle.base.libpaddle.pir.IrMapping()
    program = train.program.clone(twins)
    program.set_is_test_attr()
    losses, output = tensors.each_leaf(twins.look_up, (train.losses, train.output))
    return replace(train, program=program, losses=losses, output=output)


@contextlib.contextmanager
def copies_of(variables: dict) -> Iterator[dict]:
    """Copies of `variables` as they are before the ops that the block adds, which may overwrite them."""
    if paddle.framework.in_pir_mode():
        yield {key: paddle.assign(variable) for key, variable in variables.items()}
        return
    # Legacy AMP refuses a gradient that anything reads, and moves the op that writes it. So these go in afterwards.
    block = paddle.static.default_main_program().global_block()
    copies = {key: block.create_var(dtype=variable.dtype, shape=variable.shape) for key, variable in variables.items()}
    yield copies
    for key, variable in variables.items():
        reader = next(op for op in block.ops if variable.name in op.input_arg_names and op._is_optimize_op())
        ends = {"inputs": {"X": variable}, "outputs": {"Out": copies[key]}}
        block._insert_op(reader.idx, type="assign", attrs={"op_role": reader.attr("op_role")}, **ends)


def _is_variable(leaf: Any) -> bool:
    return hasattr(leaf, "stop_gradient")


def _placeholders(batches: Sequence, copy: int, precision: Precision) -> list:
    made = []
    for index, arrays in enumerate(zip(*batches)):
        shape = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*(array.shape for array in arrays))]
        made.append(paddle.static.data(f"batch{copy}_{index}", shape, precision.feed_dtype(arrays[0])))
    return made
