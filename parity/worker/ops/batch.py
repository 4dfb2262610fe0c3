"""Run all the samples of one check, and say of each what came out."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from dataclasses import replace
from typing import Any, Callable, Iterator

import paddle

from parity.errors import Unsupported
from parity.protocol.devices import Launch
from parity.protocol.log import left_on_cpu, raising_kernel
from parity.protocol.ops import POISON, Answer, Answers, OpCall
from parity.protocol.requests import gist
from parity.worker import custom, device, log, memory, placement, programs
from parity.worker.code import as_function, load
from parity.worker.missing import (
    absent_function,
    broken_installation,
    is_native,
    missing_inside,
    missing_kernel,
    refusal,
    unfit_on_cpu,
)
from parity.worker.ops.calls import Call, EagerCall, HugeCall, SecondOrderCall
from parity.worker.ops.graph_calls import StaticCall, ToStaticCall
from parity.worker.ops.guarded_call import GuardedCall
from parity.worker.ops.ipu_call import IpuCall

_MOST_POISON = 1 << 26  # bytes
_CALLS = {"eager": EagerCall, "to_static": ToStaticCall, "static": StaticCall}


def run(
    function: Any,
    mode: str,
    samples: list[OpCall],
    repeats: int = 0,
    seeds: Any = None,
    kernel: Any = None,
    poison: int = POISON,
    flags: dict | None = None,
) -> Answers:
    """`function` is an API's path under `paddle`, or code as the host packs it.

    Inputs are made before the observed span and results read after it, so the placement is that of the op alone:
    of its backward, if the samples have an upstream gradient. The first that answers is then run `repeats` times more,
    and each answer that differs is returned. With `seeds`, each sample is run under each, None being no new seed.
    `kernel` is given for a user's own function: its name, suffix and dtype, by which its launches are reported.
    The memory that the results are made in holds the byte `poison`.
    """
    plain, in_place = resolve(function), _in_place(function)
    with warnings.catch_warnings(), _with_flags(flags or {}):
        warnings.simplefilter("ignore")
        calls = [
            _call(in_place if sample.aliasing in ("in-place", "self") else plain, sample, mode) for sample in samples
        ]
        _keep_off_the_cpu(function, calls)
        with contextlib.ExitStack() as stack:
            called = stack.enter_context(custom.calls()) if kernel else {}
            seen = _run_all(calls, seeds[0] if seeds else None, poison)
        answered = [call for call in calls if call.answer.values is not None]
        if kernel and answered:
            seen.launches = _with_custom(seen.launches, called, answered, *kernel)
        for call in answered[:1]:
            _repeat(call, repeats if sum(array.size for array in call.arrays) < 1 << 20 else 0)
        for call in answered if seeds else ():
            call.answer.reseeded = [_draw(_call(call.function, call.sample, mode), seed) for seed in seeds[1:]]
    return Answers([call.answer for call in calls], seen.summary(), parameters=_parameters(plain), custom=[*called])


def _with_custom(launches: list, called: dict, answered: list, name: str, suffix: str, dtype: str) -> list:
    """No dispatcher launches a custom op, so it is placed by where its results lie. In a graph, the log tells."""
    launches = [launch for launch in launches if not launch.kernel.startswith("empty")]
    if not (called or launches):
        if suffix:
            return [Launch(name + suffix, dtype, call.on_device) for call in answered]
        called[name] = all(call.on_device for call in answered)  # It computes outside Paddle, as a binding does.
    logged, on_cpu = {launch.kernel for launch in launches}, device.current().type == "cpu"
    unlogged = {op + suffix: on_cpu or off_cpu for op, off_cpu in called.items() if op + suffix not in logged}
    return [*(Launch(kernel, dtype, on_device) for kernel, on_device in unlogged.items()), *launches]


@contextlib.contextmanager
def _with_flags(flags: dict) -> Iterator[None]:
    before = {name: paddle.get_flags(name)[name] for name in flags}
    paddle.set_flags(flags)
    try:
        yield
    finally:
        paddle.set_flags(before)


def _parameters(function: Callable) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # it is written in C++
        return []
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def _keep_off_the_cpu(function: Any, calls: list[Call]) -> None:
    name = function.get("name", "") if isinstance(function, dict) else function
    for call in calls if isinstance(name, str) else ():
        if call.arrays and (why := unfit_on_cpu(name, call.arrays[0].dtype.name.replace("uint16", "bfloat16"))):
            call.end(Answer(unsupported=why, unsupported_on_device=True))


def _call(function: Callable | None, sample: OpCall, mode: str) -> Call:
    if device.current().is_ipu:
        return IpuCall(function, sample)
    if mode != "eager":
        programs.intern_positive_zero()
    is_eager_twice = sample.second_order and mode == "eager"
    if sample.guarded and mode == "eager" and not sample.second_order:
        return GuardedCall(function, sample)
    kind = SecondOrderCall if is_eager_twice else HugeCall if sample.stretch else _CALLS[mode]
    return kind(function, sample)


def _repeat(call: Call, times: int) -> None:
    try:
        call.answer.other_values += call.repeated(times)
    except Exception as error:
        paddle.set_grad_enabled(True)
        call.answer = Answer(raised=_gist(error), in_forward=call.in_forward)


def _run_all(calls: list[Call], seed: Any, poison: int) -> placement.Seen:
    """A kernel that writes outside its results would spoil the other samples, so each of them then runs alone."""
    for call in calls:
        call.probe(seed)
    paddle.set_grad_enabled(True)
    seen = placement.Seen()
    for group in [[call] for call in calls] if any(call.overrun for call in calls) else [calls]:
        size = sum(array.nbytes + 1024 for call in group for array in call.arrays)
        with memory.poisoned(poison, min(4 * size + (1 << 18), _MOST_POISON)):
            seen.launches += _run_together(group, seed).launches
    return seen


def _run_together(calls: list[Call], seed: Any) -> placement.Seen:
    backward = calls[0].sample.upstream is not None
    _attempt(calls, "prepare")
    if backward:
        _attempt(calls, "forward", seed)
        _attempt(calls, "prepare_backward")
    with placement.observe() as seen:
        _attempt(calls, "backward" if backward else "forward", None if backward else seed)
    _attempt(calls, "collect")
    return seen


def _attempt(calls: list[Call], step: str, seed: Any = None) -> None:
    for call in calls:
        if call.ended:
            continue
        if seed is not None:
            paddle.seed(seed)
        start = log.mark() if call.is_graph and device.current().type != "cpu" else None
        try:
            getattr(call, step)()
        except Exception as error:
            paddle.set_grad_enabled(True)  # An exception in a backward pass may leave it off.
            if start is not None and (why := left_on_cpu(log.since(start))):
                call.end(Answer(unsupported=why, unsupported_on_device=True))
            else:
                answer = answer_to(error, from_helper=step == "prepare" and call.strided)
                call.end(replace(answer, in_forward=call.sample.upstream is not None and step == "forward"))


def answer_to(error: Exception, from_helper: bool = False) -> Answer:
    """A helper kernel that an input's layout needs is not under test, so without it the sample cannot run."""
    if from_helper or missing_kernel(error):
        return Answer(unsupported=_gist(error), unsupported_on_device=True)
    if broken := broken_installation(error):
        return Answer(unsupported=broken)
    older_signature = isinstance(error, TypeError) and "unexpected keyword argument" in str(error)
    if isinstance(error, Unsupported) or refusal(error) or absent_function(error) or older_signature:
        return Answer(unsupported=_gist(error))
    kernel = raising_kernel(str(error), log.tail()) if is_native(error) else None
    return Answer(raised=_gist(error), kernel=kernel, missing=missing_inside(error))


def _draw(call: Call, seed: Any) -> list:
    _attempt([call], "prepare")
    _attempt([call], "forward", seed)
    _attempt([call], "collect")
    return call.answer.values or []


def _gist(error: Exception) -> str:
    return gist(type(error).__name__, str(error))


def resolve(function: Any) -> Callable:
    resolved = _api(function) if isinstance(function, str) else as_function(load(function))
    if resolved is None:
        raise Unsupported(f"Paddle {paddle.__version__} has no paddle.{function}")
    return resolved


def _in_place(function: Any) -> Callable | None:
    if not isinstance(function, str):
        return None
    method = None if function.startswith("nn.") else _api("Tensor." + function.rpartition(".")[2] + "_")
    return _api(function + "_") or method


@functools.lru_cache(maxsize=None)
def _api(path: str) -> Callable | None:
    resolved = functools.reduce(lambda holder, name: getattr(holder, name, None), path.split("."), paddle)
    if resolved is None or not path.startswith("Tensor."):
        return resolved

    def method(x: Any, *args: Any, **kwargs: Any) -> Any:  # a graph's values are of another class
        member = getattr(x, path.partition(".")[2])
        return member(*args, **kwargs) if callable(member) else member

    return method
