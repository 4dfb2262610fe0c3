"""Running a graph's ops on the device in Paddle's executor, with every result kept.

The ops are copies of the graph's own, so its fused kernels run, and its gradients' kernels.
"""

from __future__ import annotations

import ctypes
import itertools
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import paddle
from paddle.base import core

from parity.worker.graphs.walk import GROUPING, Values, enter, operands_of
from parity.worker.programs import static_mode

_pir = paddle.base.libpaddle.pir
_MOST_OPS = 200  # of one piece, all of whose results are on the device at once
_numbers = itertools.count()


def run_in_pieces(ops: Sequence, values: Values, place: Any, observe: Callable[[Any, list, list], None]) -> None:
    """`observe` takes each op in turn, with its operands as it found them and its results. No operand is written to."""
    for piece in _cut(ops):
        made = _Piece(piece, values, place).run()
        for op in piece:
            operands = operands_of(op, values)
            if op.name() in GROUPING:
                enter(op, GROUPING[op.name()](op.attrs(), *operands), values)
                continue
            results = [made.get(value.id) for value in op.results()]
            observe(op, operands, results)
            enter(op, results, values)
            for result, operand in in_place(op).items():
                _overwrite(op.operand_source(operand), results[result], values)
        _drop_spent(piece, values)


def in_place(op: Any) -> dict[int, int]:
    """For each result that lies in an operand's memory, that operand's position."""
    pairs = _pir.get_op_inplace_info(op) if op.name().endswith("_") else {}
    return {result: operand for result, operand in pairs.items() if op.operand_source(operand).initialized()}


def as_tensor(dense: Any, name: str = "") -> Any:
    """A tensor in the same memory, if there is any. Its name is its own, and so tells it wherever it is handed."""
    tensor = core.eager.Tensor(value=np.zeros(1), place=paddle.CPUPlace(), name=name or _new_name(), stop_gradient=True)
    tensor.get_tensor()._share_data_nocheck_with(dense)
    return tensor


def _new_name() -> str:
    return f"parity_{next(_numbers)}"


def _members(value: Any) -> list:
    """The values that a list was made of, or the value itself."""
    maker = value.get_defining_op()
    return maker.operands_source() if maker is not None and maker.name() == "builtin.combine" else [value]


def _written(op: Any) -> set[int]:
    operands = [op.operand_source(operand) for operand in in_place(op).values()]
    return {value.id for operand in operands for value in _members(operand)}


def _cut(ops: Sequence) -> Iterator[list]:
    """Results are read when a piece has run. So an op may write only to what the piece was given, and only once."""
    piece: list = []
    own: set[int] = set()
    for op in ops:
        if len(piece) == _MOST_OPS or _written(op) & own:
            yield piece
            piece, own = [], set()
        piece.append(op)
        own |= _written(op) | {value.id for value in op.results()}
    if piece:
        yield piece


def _overwrite(value: Any, result: Any, values: Values) -> None:
    values[value.id] = result
    if (members := _members(value))[0].id != value.id:
        values.update(zip((member.id for member in members), result))


def _drop_spent(piece: Sequence, values: Values) -> None:
    """Most results are used only close by, and a device has no room for them all."""
    ids = {op.id() for op in piece}
    for value in (value for op in piece for value in op.results()):
        if all(user.id() in ids for user in value.all_used_ops()):
            del values[value.id]


def _only_child(scope: Any) -> Any:
    """The executor's own scope. Python takes itself for its owner, and must never get to delete it."""
    (child,) = scope._kids()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(child))
    return child


class _Piece:
    """A program of its own for some ops. What they take from earlier ones, it finds in its scope."""

    def __init__(self, ops: Sequence, values: Values, place: Any) -> None:
        self._program, self._scope, self._place = paddle.static.Program(), core.Scope(), place
        self._twins: dict[int, Any] = {}
        self._names: dict[int, Any] = {}  # in the scope, of each value or of its members
        self._values, self._written = values, {value for op in ops for value in _written(op)}
        with static_mode(), paddle.static.program_guard(self._program):
            for op in ops:
                self._copy(op)

    def run(self) -> Values:
        job, place = core.Job("default"), core.Place()
        job.set_skip_gc_vars(set(paddle.utils.flatten(self._names)))
        place.set_place(self._place)
        try:
            core.StandaloneExecutor(place, core.Plan([job], {"default": self._program}), self._scope).run([], False)
            find = _only_child(self._scope).find_var
            return paddle.utils.map_structure(lambda name: as_tensor(find(name).get_tensor()), self._names)
        finally:
            self._scope._remove_from_pool()  # Paddle would keep it, and its tensors, for good

    def _copy(self, op: Any) -> None:
        """Lists are grouped here. The executor would not know a value that it takes out of one, and might reuse it."""
        operands = {value.id: self._twin(value) for value in op.operands_source() if value.initialized()}
        if op.name() in GROUPING:
            for known in (self._twins, self._names):
                enter(op, GROUPING[op.name()](op.attrs(), *operands_of(op, known)), known)
            return
        mapping = _pir.IrMapping()
        for value in (value for value in op.operands_source() if value.initialized()):
            twin = operands[value.id]
            mapping.add(value, paddle._pir_ops.builtin_combine(twin) if isinstance(twin, list) else twin)
        copy, shared = op.clone(mapping, _pir.CloneOptions(False, True, False)), in_place(op)
        for i, (result, twin) in enumerate(zip(op.results(), copy.results())):
            if result.initialized():
                self._twins[result.id] = twin = paddle._pir_ops.builtin_split(twin) if twin.is_combine() else twin
                self._names[result.id] = (
                    self._names[op.operand_source(shared[i]).id] if i in shared else self._kept(twin)
                )

    def _kept(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._kept, value))
        _pir.append_shadow_output(self._program, value, name := _new_name(), len(self._program.global_block().ops))
        return name

    def _twin(self, value: Any) -> Any:
        if value.id not in self._twins:
            is_written = any(member.id in self._written for member in _members(value))
            self._twins[value.id], self._names[value.id] = self._given(self._values[value.id], is_written)
        return self._twins[value.id]

    def _given(self, tensor: Any, is_written: bool) -> tuple[Any, Any]:
        if isinstance(tensor, list):
            members = [self._given(member, is_written) for member in tensor]
            return [twin for twin, _ in members], [name for _, name in members]
        name, has_memory = _new_name(), tensor._is_initialized()
        own, dense = self._scope.var(name).get_tensor(), tensor.get_tensor()
        if dense is not None:
            own._share_data_nocheck_with(dense._copy(tensor.place) if is_written and has_memory else dense)
        place = core.Place()
        place.set_place(tensor.place if has_memory else self._place)
        return paddle._pir_ops.data(name, tensor.shape, tensor.dtype, place), name
