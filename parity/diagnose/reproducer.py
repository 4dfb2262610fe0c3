"""A script that needs only Paddle and NumPy, and exits 1 while the fault is there."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity.backends.base import ONE_THREAD, Backend
from parity.calls.record import Record
from parity.cases.op import Op
from parity.cases.samples import INVALID, Array, Sample
from parity.checks.ops.trial import Trial
from parity.diagnose.evidence import REPEATS, witnesses
from parity.diagnose.shrink import PERIOD, is_periodic
from parity.diagnose.source import standalone
from parity.judge.causes import Witness
from parity.judge.formats import FLOAT8, FORMATS
from parity.protocol.ops import POISON, spec_shapes
from parity.protocol.recording import CUSTOM
from parity.result import Reason

_LONGEST_LITERAL = 200  # elements; more are packed
_LONGEST_SCRIPT = 200_000
# Defined in a script only if it calls them.
_HELPERS = {
    "flat": "def flat(x): return sum(map(flat, x), []) if isinstance(x, (list, tuple)) else [x] * (x is not None)",
    "bf16": "def bf16(x): return np.asarray(x.view('uint32') >> 16, 'uint16')  # as Paddle holds it in NumPy",
    "float8": "def float8(x, dtype): return x.contiguous().view(dtype)",
    "transposed": "def transposed(x): return paddle.to_tensor(x.T.copy()).transpose(list(range(x.ndim))[::-1])",
    "sliced": "def sliced(x): return paddle.to_tensor(np.stack([np.flip(x), x], -1).reshape(*x.shape[:-1], -1))"
    "[..., 1::2]",
    "fed": "feed = {}\ndef fed(x, shape=None):\n    name = f'x{len(feed)}'\n    feed[name] = x\n"
    "    return paddle.static.data(name, shape or x.shape, x.dtype)",
}

_SAME_DRAWS = [
    "first, second = np.array(before[0]), np.array(results[0])",
    "print('one call drew', first.ravel()[:5], 'and the next', second.ravel()[:5])",
    "np.array_equal(first, second)",
]
_ACCEPTED = [
    "results = [np.array(result) for result in results]",
    "print('for an invalid argument it returned', results)",
    "not any(np.any(result != result) for result in results)",
]
_MEMORY = [
    "overrun, leaked = probe(run)",
    "print(overrun or f'each call leaks {leaked} bytes')",
    "bool(overrun or leaked)",
]


class Code(str):
    """Text that stands in a script as it is. Everything else goes through `repr`."""

    __repr__ = str.__str__


def script(trial: Trial, record: Record, title: str, varies: bool, is_unwritten: bool = False) -> str | None:
    """A standalone script that reproduces the record's fault.

    There is none for a device that scripts cannot use, or for a property that only a judge can test.
    """
    backend = trial.target.backend
    verdict = _verdict(record)
    if verdict is None or trial.op.api == CUSTOM or not backend.plain_scripts:
        return None
    helpers, call = _call(trial.op, record.sample)
    body = list(_run(record.sample, trial.target.mode, call))
    if verdict is _ACCEPTED:
        body = [
            "try:",
            *(f"    {line}" for line in [*body, *_ACCEPTED[:1]]),
            "except Exception: sys.exit(0)  # it is refused",
        ]
        verdict = _ACCEPTED[1:]
    if verdict is _MEMORY:
        helpers += standalone("parity.worker.memory", "probe")
        body = list(_probed(record.sample, body))
    if verdict is _SAME_DRAWS:
        body += ["before = results", *body]
    if is_unwritten:  # Memory that happens to hold zeros would hide the fault.
        helpers += standalone("parity.worker.memory", "poisoned")
        body = [f"with poisoned({POISON:#x}, size=1 << 20):", *(f"    {line}" for line in body)]
    *checking, test = verdict
    if record.answer.crashed:
        body = [
            f"for _ in range({REPEATS}):  # damage to memory may be slow to show",
            *(f"    {line}" for line in body),
        ]
    elif varies:
        body = [f"for _ in range({REPEATS}):  # not every call is wrong", *(f"    {line}" for line in body + checking)]
        body.append(f"    if {test}: sys.exit(1)")
    else:
        body += [*checking, f"sys.exit(int({test}))"] if test else []
    text = "\n".join(body)
    helpers = [helper for helper in helpers if helper not in ("import numpy as np", "import paddle")]
    helpers += [definition for name, definition in _HELPERS.items() if f"{name}(" in text]
    head = [f"# {' '.join(title.split())}", *_preamble(backend, record, "base64." in text), *helpers]
    whole = "\n".join([*dict.fromkeys(head), text]) + "\n"
    return whole if len(whole) < _LONGEST_SCRIPT else None


def environment(backend: Backend, crashes: bool) -> Iterator[str]:
    """The lines that come before Paddle is imported."""
    yield "import os, sys"
    plain = backend.name == "cpu"
    settings = {name: value for name, value in backend.env.items() if name not in ONE_THREAD and value and not plain}
    if settings:
        yield f"os.environ.update({settings!r})"
    if crashes:
        yield "if os.fork(): sys.exit(int(os.wait()[1] != 0))  # the child crashes, and this turns that into status 1"


def _preamble(backend: Backend, record: Record, packed: bool) -> Iterator[str]:
    yield from ["import base64, zlib"] * packed
    yield from environment(backend, bool(record.answer.crashed))
    yield "import numpy as np, paddle"
    if record.answer.values is None:
        yield "paddle.disable_signal_handler()  # it would turn a damaged heap into a hang"
    yield "nan, inf = np.nan, np.inf"
    yield f"paddle.set_device({backend.device!r})"
    if record.call.op.flags:
        yield f"paddle.set_flags({dict(record.call.op.flags)!r})"


def _call(op: Op, sample: Sample) -> tuple[list[str], str]:
    names = {array: Code("x0" if sample.aliasing == "self" else f"x{i}") for i, array in enumerate(sample.arrays)}
    args, kwargs = sample.arguments(names.__getitem__)
    helpers = standalone("parity.worker.ops.tensors", "two_periods") if sample.stretch else []
    function = f"paddle.{op.api}"
    if isinstance(op.run, str):
        module, _, function = op.run.partition(":")
        helpers += standalone(module, function)
    elif op.run is not None:
        helpers, function = [*helpers, *_users_function(op.run["for_a_script"])], "function"
    elif op.api.startswith("Tensor.") or (sample.aliasing in ("in-place", "self") and not op.api.startswith("nn.")):
        function, args = f"{args[0]}.{op.api.rpartition('.')[2]}", args[1:]
    function += "_" if sample.aliasing in ("in-place", "self") else ""
    listed = [*map(_literal, args), *(f"{name}={_literal(value)}" for name, value in kwargs.items())]
    is_property = op.api in ("Tensor.T", "Tensor.mT")
    return helpers, function if is_property else f"{function}({', '.join(listed)})"


def _users_function(code: Mapping[str, Any]) -> Iterator[str]:
    """Lines that leave it in `function`."""
    yield "import importlib, pickle, runpy"
    yield f"sys.path += {code.get('path', [])!r}"
    for library in code.get("extensions", ()):
        yield f"paddle.utils.cpp_extension.load_op_meta_info_and_register_op({library!r})"
    if "pickle" in code:
        yield f"function = pickle.loads({code['pickle']!r})"
    else:
        first, *rest = code["name"].split(".")
        module = (
            f"runpy.run_path({code['file']!r})"
            if "file" in code
            else f"vars(importlib.import_module({code['module']!r}))"
        )
        yield f"function = {module}[{first!r}]" + "".join(f".{name}" for name in rest)
    yield "function = getattr(function, 'apply', function)  # as a PyLayer is called"


def _run(sample: Sample, mode: str, call: str) -> Iterator[str]:
    """Lines that leave the outputs, or the gradients, in `results`."""
    names = [f"x{i}" for i in range(len(sample.arrays))]
    if mode == "static":
        yield "paddle.enable_static()"
    shapes = spec_shapes(sample.arrays, sample.unknown_axes)
    for i, (name, array) in enumerate(zip(names, sample.arrays, strict=True)):
        values = _values(array.data)
        if sample.stretch and i in sample.stretch.arrays:
            times = [sample.stretch.periods, *[1] * (array.data.ndim - 1)]
            values = f"np.tile({_values(array.data[: len(array.data) // 2])}, {times})"
        values += f", {shapes[i]}" if mode == "static" and None in shapes[i] else ""
        yield f"{name} = {_tensor(values, array, mode)}" + (f"; {name}.stop_gradient = False" if array.grad else "")
    steps = [f"results = flat({call})"]
    if sample.aliasing == "view":
        steps.append("x0[:] = 0")
    elif sample.aliasing in ("in-place", "self"):
        steps.append("results = [x0]")
    if mode == "to_static":
        yield f"def graph({', '.join(names)}):"
        yield from (f"    {step}" for step in (*steps, "return results"))
        specs = (f"paddle.static.InputSpec({shape}, {name}.dtype)" for shape, name in zip(shapes, names, strict=True))
        declared = f" [{', '.join(specs)}]," if sample.unknown_axes else ""
        yield f"graph = paddle.jit.to_static(graph,{declared} full_graph=True)"
        if sample.earlier:
            yield f"graph({', '.join(f'paddle.to_tensor({_values(array.data)})' for array in sample.earlier)})"
        yield f"results = graph({', '.join(names)})"
    else:
        yield from steps
    if sample.upstream is not None:
        yield from _backward(sample, sample.upstream, mode)
    if sample.stretch:
        yield f"results = [two_periods(np.array(result), {sample.stretch.periods}) for result in results]"
    if mode == "static":
        yield "executor = paddle.static.Executor()"
        if sample.earlier and sample.upstream is None:
            earlier = ", ".join(f"x{i}={_values(array.data)}" for i, array in enumerate(sample.earlier))
            yield f"executor.run(feed=dict({earlier}), fetch_list=results)"
        yield "results = executor.run(feed=feed, fetch_list=results)"


def _probed(sample: Sample, body: list[str]) -> Iterator[str]:
    """The call as a function that `probe` takes."""
    step, inputs = (-1, []) if sample.upstream else (0, [f"x{i}" for i in range(len(sample.arrays))])
    yield "def run(before_step):"
    yield from (f"    {line}" for line in (*body[:step], "before_step()", *body[step:]))
    yield f"    return flat([{', '.join(['results', *inputs])}])"


def _backward(sample: Sample, upstream: Array, mode: str) -> Iterator[str]:
    used = "not y.stop_gradient and 'int' not in str(y.dtype).lower()"
    used += f" and i not in {sample.unused}" if sample.unused else ""
    yield f"ys = {{i: y for i, y in enumerate(results) if {used}}}"
    seed = _tensor(f"np.resize({_values(upstream.data)}[i:], y.shape)", upstream, mode)
    yield f"upstream = [{seed}.astype(y.dtype) for i, y in ys.items()]"
    leaves = ", ".join(f"x{i}" for i, array in enumerate(sample.arrays) if array.grad)
    function, keyword = ("paddle.static.gradients", "") if mode == "static" else ("paddle.grad", ", allow_unused=True")
    if not sample.second_order:
        yield f"results = {function}(list(ys.values()), [{leaves}], upstream{keyword})"
        return
    yield "upstream[0].stop_gradient = False"
    yield f"gradients = {function}(list(ys.values()), [{leaves}], upstream{', create_graph=True' * (mode != 'static')})"
    weights = f"np.resize({_values(upstream.data[::-1])}[i:], g.shape)"
    yield f"weights = [{'fed' if mode == 'static' else 'paddle.to_tensor'}({weights}) for i, g in enumerate(gradients)]"
    yield f"results = {function}(gradients, [{leaves}, upstream[0]], weights{keyword})"


def _tensor(values: str, array: Array, mode: str) -> str:
    if array.data.dtype.name in FLOAT8:
        as_bytes = replace(array, data=array.data.view(np.uint8))
        return f"float8({_tensor(values, as_bytes, mode)}, {array.data.dtype.name!r})"
    strided = array.layout != "contiguous" and array.data.ndim and array.data.size
    return f"{'fed' if mode == 'static' else array.layout if strided else 'paddle.to_tensor'}({values})"


def _values(data: np.ndarray) -> str:
    if data.dtype.name == "bfloat16":
        return f"bf16({_values(data.astype(np.float32))})"
    data = data.view(np.uint8) if data.dtype.name in FLOAT8 else data
    dtype, shape = repr(data.dtype.name), list(data.shape)
    if data.size > 1 and np.resize(data.flat[:1], data.shape).tobytes() == data.tobytes():
        return f"np.full({shape}, {_literal(data.flat[0])}, {dtype})"
    if data.size > PERIOD and is_periodic(data):
        return f"np.resize({_values(data.flat[:PERIOD])}, {shape})"
    if data.size > _LONGEST_LITERAL:
        packed = base64.b85encode(zlib.compress(data.tobytes()))
        return f"np.frombuffer(zlib.decompress(base64.b85decode({packed!r})), {dtype}).reshape({shape}).copy()"
    return f"np.array({_literal(list(data.flat))}, {dtype})" + ("" if data.ndim == 1 else f".reshape({shape})")


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, complex | np.complexfloating):
        return f"complex({value.real}, {value.imag})"
    if isinstance(value, np.ndarray):
        return _values(value)
    return str(value) if isinstance(value, np.generic) else repr(value)  # NumPy prints the fewest digits that will do


def _verdict(record: Record) -> list[str] | None:
    """Lines that print got and want; the last is the test for a fault, or empty where getting there is enough."""
    sample, expected, answer, mismatches = record.sample, record.expected, record.answer, record.mismatches
    if answer.values is None:
        return [""]
    if sample.style == INVALID:
        return _ACCEPTED
    if answer.overrun or answer.leaked:
        return _MEMORY
    if answer.early:
        return None
    if any(mismatch.reason is Reason.SAME_DRAWS for mismatch in mismatches):
        return _SAME_DRAWS
    seen = max(witnesses(record), key=lambda witness: witness.shares.max(), default=None)
    if seen and (seen.wrong.any() or not mismatches):
        return _element(seen, expected.index(seen.want))
    for index in answer.changed if any(mismatch.reason is Reason.CHANGED_INPUT for mismatch in mismatches) else ():
        lines = [
            f"got, want = x{index}.numpy(), {_values(sample.arrays[index].data)}",
            "print('the input is', got, 'and was', want)",
        ]
        return [*lines, "got.tobytes() != want.tobytes()"]
    for index, (want, got) in enumerate(zip(expected, answer.values, strict=False)):
        if (got.shape, got.dtype.name) != (want.value.shape, want.dtype):
            right = want.value.shape, want.dtype.replace("bfloat16", "uint16")
            lines = [f"out = np.array(results[{index}])", f"got, want = (out.shape, out.dtype.name), {right}"]
            return [*lines, "print('got', got, 'want', want)", "got != want"]
    return _lean(seen, expected.index(seen.want), mismatches[0].budget) if seen and seen.got.size < 1 << 14 else None


def _read(witness: Witness, index: int) -> str:
    if witness.want.dtype in FLOAT8:
        return f"out = results[{index}].cpu().astype('float32').numpy().ravel()"
    widened = "; out = (out.astype('uint32') << 16).view('float32')" if witness.want.dtype == "bfloat16" else ""
    return f"out = np.array(results[{index}]).ravel(){widened}"


def _element(witness: Witness, index: int) -> list[str]:
    place = int(witness.shares.argmax())
    want, budget = witness.want.value.flat[place].item(), float(witness.budget.flat[place])
    if witness.format and abs(want) > FORMATS[witness.want.dtype].max:
        want = math.copysign(math.inf, want)
    if want != want:
        test = "np.isfinite(got)" if witness.want.overflowed else "not np.isnan(got)"
    elif witness.want.dtype in FORMATS and want == 0 == witness.wide.flat[place]:
        test = "got != 0 or np.signbit(got) != np.signbit(want)"
    else:
        test = f"not abs(got - want) <= {budget * 1.01:.3g}" if budget and abs(want) < math.inf else "got != want"
    where = [int(coordinate) for coordinate in np.unravel_index(place, witness.got.shape)]
    label = f"{witness.want.name}{where}:"
    values = f"got, want = out[{place}].item(), {_literal(want)}"
    return [_read(witness, index), values, f"print({label!r}, 'got', got, 'want', want)", test]


def _lean(witness: Witness, index: int, allowed: float) -> list[str]:
    """No one element is over budget, but their errors lean one way."""
    truth = _values(np.where(witness.informative, witness.want.value, np.nan).astype(np.float32).ravel())
    with np.errstate(all="ignore"):
        lean = abs(np.mean((witness.wide / witness.want.value)[witness.informative]) - 1)
    values = f"got, want = np.nanmean(out / {truth}), 1"
    printing = "print('mean ratio to the truth: got', got, 'want', want)"
    return [_read(witness, index), values, printing, f"abs(got - want) > {min(allowed, 0.75 * lean):.3g}"]
