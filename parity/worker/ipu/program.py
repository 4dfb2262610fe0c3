"""Compiling a static program for the IPU, running it, and proving that it ran there."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import paddle
from paddle.base import core
from paddle.base.data_feeder import convert_dtype

from parity.errors import Unsupported
from parity.worker import placement, programs
from parity.worker.ipu.strategy import strategy

_ROLE = core.op_proto_and_checker_maker.OpRole
_REFUSAL = re.compile(
    r"[^\n]*(unimplemented op_handler|not support|Unsupported|only support|Unknown optimizer)[^\n]*", re.IGNORECASE
)


@contextlib.contextmanager
def on_ipu() -> Iterator[Any]:
    """Paddle has no eager kernels for the IPU, so it is the current device only while a program is called."""
    try:
        yield paddle.set_device("ipu")
    finally:
        paddle.set_device("cpu")


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """What the compiler refuses is `Unsupported`; what it stumbles over is a failure."""
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        refusal = _REFUSAL.search(str(error))
        if not refusal:
            raise
        raise Unsupported(f"the IPU's compiler refuses this program: {refusal[0].strip()}") from error


def weights_to_host() -> None:
    core.IpuBackend.get_instance().weights_to_host()


def launches(compiled: Any) -> list[placement.Launch]:
    """The proof of placement. PopART has no fallback: an op that is gone from the host's program runs on the IPU."""
    block = compiled.org_program.global_block()
    on_host = {op.type for op in compiled.global_block().ops}
    launched = []
    for op in block.ops:
        if op.attr("op_role") in (int(_ROLE.Forward), int(_ROLE.Loss)):
            names = [
                name for slot in ("X", "Input", "Logits", "W") if slot in op.input_names for name in op.input(slot)
            ]
            dtype = convert_dtype(block.var([*names, *op.input_arg_names, *op.output_arg_names][0]).dtype)
            launched.append(placement.Launch(core._get_phi_kernel_name(op.type), dtype, op.type not in on_host))
    return launched


def cast_to_half(program: Any) -> None:
    """Every op, and every weight in the scope, even those that Paddle would keep in float32 for a GPU's optimizer."""
    lists = paddle.static.amp.CustomOpLists()
    lists.unsupported_list, lists.black_list = set(), set()  # they are about the GPU's kernels
    paddle.static.amp.cast_model_to_fp16(program, lists, use_fp16_guard=False)
    weights = {parameter.name for parameter in program.all_parameters()}
    paddle.static.amp.cast_parameters_to_fp16(paddle.CPUPlace(), program, to_fp16_var_names=weights)


class Compiled:
    """A program on the IPU. There is one session, so only the latest to be compiled can run."""

    def __init__(self, program: Any, feeds: Sequence[Any], fetches: Sequence[Any], ipu_strategy: Any) -> None:
        used = {name for op in program.global_block().ops for name in op.input_arg_names}
        self._feeds = {index: feed for index, feed in enumerate(feeds) if feed.name in used}
        self._fetches = [fetch.name for fetch in fetches]
        self._distinct = list(dict.fromkeys(self._fetches))
        with compiling():
            compiler = paddle.static.IpuCompiledProgram(program, ipu_strategy=ipu_strategy)
            self._program = compiler.compile([feed.name for feed in self._feeds.values()], self._distinct)
        scheduler = getattr(self._program, "lr_scheduler", None)
        if scheduler and not self._program.global_block().has_var(scheduler._var_name):
            self._program.global_block()._clone_variable(scheduler.lr_var)  # the executor writes the rate through it
        self._launches = launches(self._program)
        with on_ipu() as place:
            self._executor = paddle.static.Executor(place)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed = {var.name: arrays[index].astype(convert_dtype(var.dtype)) for index, var in self._feeds.items()}
        values = dict(zip(self._distinct, self._executor.run(self._program, feed=feed, fetch_list=self._distinct)))
        placement.report(self._launches)
        return [values[name] for name in self._fetches]


def as_declared(value: np.ndarray, variable: Any) -> np.ndarray:
    """Undo two conventions of the IPU: a scalar comes back with shape [1], and int64 as int32."""
    if not variable.shape and value.shape == (1,):
        value = value.reshape(())
    return value.astype(np.int64) if value.dtype == np.int32 and variable.dtype == paddle.int64 else value


def run_forward(function: Callable, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """`function` of `arrays`, as an inference program. It takes static variables, and returns one or a list."""
    if any(array.size == 0 for array in arrays):
        raise Unsupported("the IPU has no empty tensors")
    startup, seed = paddle.static.Program(), paddle.randint(2**31 - 1).item()  # so that `paddle.seed` governs it
    with programs.static_mode(), paddle.static.scope_guard(core.Scope()):
        with programs.building(startup), programs.tracing():
            feeds = [paddle.static.data(f"input_{n}", array.shape, array.dtype.name) for n, array in enumerate(arrays)]
            outputs = paddle.utils.flatten(function(*feeds))
            outputs = [paddle.assign(output) if output.is_data else output for output in outputs]
            main = paddle.static.default_main_program()
        if not outputs:
            raise Unsupported(f"in the legacy IR of Paddle {paddle.__version__}, this returns nothing")
        paddle.static.Executor(paddle.CPUPlace()).run(startup)
        half = any(array.dtype == np.float16 for array in arrays)
        compiled = Compiled(main, feeds, outputs, strategy(training=False, half=half, seed=seed))
        return [as_declared(value, output) for value, output in zip(compiled.run(arrays), outputs)]
