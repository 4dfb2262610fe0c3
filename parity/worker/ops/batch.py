"""Run all the samples of one check, and say of each what came out."""

from __future__ import annotations

import functools
import re
import warnings
from typing import Any, Callable

import paddle

from parity.errors import Unsupported
from parity.worker import device, placement
from parity.worker.missing import missing_kernel
from parity.worker.ops.calls import Call, EagerCall, IpuCall, StaticCall, ToStaticCall
from parity.worker.training.code import load

_CALLS = {"eager": EagerCall, "to_static": ToStaticCall, "static": StaticCall}


def run(function: Any, mode: str, samples: list, repeats: int = 0, seeds: Any = None, custom: Any = None) -> dict:
    """`function` is an API's path under `paddle`, or code as the host packs it.

    Inputs are made before the observed span and results read after it, so the placement is that of the op alone:
    of its backward, if the samples have an upstream gradient. The first sample is then run `repeats` times more,
    and each answer that differs is returned. With `seeds`, each sample is run under each, None being no new seed.
    `custom` is the kernel and dtype to report for a user's own op, which is placed by where its results lie.
    """
    kind = IpuCall if device.current().driver == "ipu" else _CALLS[mode]
    plain, in_place = resolve(function), _in_place(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calls = [kind(in_place if each["aliasing"] in ("in-place", "self") else plain, each) for each in samples]
        seen = _run_all(calls, seeds[0] if seeds else None)
        if custom and not seen.launches:  # an extension's kernel passes through no dispatcher
            seen.launches += [
                placement.Launch(custom[0], custom[1], x.on_device) for x in calls if "values" in x.answer
            ]
        answers = [call.answer for call in calls]
        if "values" in answers[0]:
            answers[0]["again"] = calls[0].repeated(repeats if sum(x.size for x in calls[0].arrays) < 1 << 20 else 0)
        for call in calls if seeds else ():
            if "values" in call.answer:
                call.answer["reseeded"] = [_draw(kind(call.function, call.sample), seed) for seed in seeds[1:]]
    return {"answers": answers, "placement": seen.summary()}


def _run_all(calls: list[Call], seed: Any) -> placement.Seen:
    backward = calls[0].sample["upstream"] is not None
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
        if call.answer:
            continue
        if seed is not None:
            paddle.seed(seed)
        try:
            getattr(call, step)()
        except Exception as error:
            # A helper that an input's layout needs is not under test.
            lacking = _lacks(error) or (step == "prepare" and call.strided)
            call.answer = {"lacking" if lacking else "raised": _gist(error)}


def _lacks(error: Exception) -> bool:
    """A kernel, or in an older version an argument."""
    return isinstance(error, Unsupported) or bool(missing_kernel(error)) or "unexpected keyword argument" in str(error)


def _draw(call: Call, seed: Any) -> list:
    _attempt([call], "prepare")
    _attempt([call], "forward", seed)
    _attempt([call], "collect")
    return call.answer.get("values", [])


def _gist(error: Exception) -> str:
    """Paddle's messages wrap their point in call stacks."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    point = next((line for line in lines if re.match(r"\(\w+\) |\w+Error: ", line)), lines[0])
    return f"{type(error).__name__}: {point[:400]}"


def resolve(function: Any) -> Callable:
    found = _api(function) if isinstance(function, str) else load(function)
    if found is None:
        raise Unsupported(f"Paddle {paddle.__version__} has no paddle.{function}")
    return found


def _in_place(function: Any) -> Callable | None:
    if not isinstance(function, str):
        return None
    method = None if function.startswith("nn.") else _api("Tensor." + function.rpartition(".")[2] + "_")
    return _api(function + "_") or method


@functools.lru_cache(maxsize=None)
def _api(path: str) -> Callable | None:
    found = functools.reduce(lambda holder, name: getattr(holder, name, None), path.split("."), paddle)
    if found is None or not path.startswith("Tensor."):
        return found

    def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:  # a graph's values are of another class
        member = getattr(tensor, path.partition(".")[2])
        return member(*args, **kwargs) if callable(member) else member

    return method
