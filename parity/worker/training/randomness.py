"""Devices draw different random numbers, so a device records its draws and the reference replays them."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import numpy as np
import paddle
from paddle import _C_ops

from parity.worker.training.patching import patched
from parity.worker.training.tensors import to_numpy, widen

_SAMPLERS = [name for name in ("uniform", "gaussian", "bernoulli", "randint", "randperm") if hasattr(_C_ops, name)]
DROPPED, KEPT, UNKNOWN = 0, 1, 2  # a zero input hides what dropout did with it


class Recorder:
    """Collects the tensors that show each draw. It works while a graph is traced too: they become its outputs."""

    def __init__(self) -> None:
        self.calls: list[dict] = []

    @paddle.jit.not_to_static  # converting it would take longer than converting the model
    @contextlib.contextmanager
    def recording(self) -> Iterator[list]:
        tensors: list = []
        self.calls = []
        outermost = _block()

        def record(name: str, kernel: Callable, *args: Any, **kwargs: Any) -> Any:
            out = kernel(*args, **kwargs)
            # What is drawn inside a graph's branch or loop cannot leave it; the reference then draws its own.
            if _block() == outermost and not (name == "dropout" and args[3]):
                self.calls.append({"op": name, "p": float(args[2])} if name == "dropout" else {"op": name})
                tensors.append([args[0], _result(out)] if name == "dropout" else [out])
            return out

        with intercepted(record):
            yield tensors

    def draws(self, tensors: list) -> list:
        return [{**call, "value": _value(*shown)} for call, shown in zip(self.calls, tensors)]


@contextlib.contextmanager
def replaying(draws: list, rng: np.random.Generator | None) -> Iterator[None]:
    """Use up `draws` in order. `rng` decides the unknown parts of a mask; without it they are kept."""
    waiting = list(draws)

    def replay(name: str, kernel: Callable, *args: Any, **kwargs: Any) -> Any:
        out = kernel(*args, **kwargs)
        if name == "dropout" and args[3]:
            return out
        if not waiting or (waiting[0]["op"], list(waiting[0]["value"].shape)) != (name, list(_result(out).shape)):
            return out
        draw = waiting.pop(0)
        if name != "dropout":
            return paddle.to_tensor(widen(draw["value"]), dtype=out.dtype)
        mask = draw["value"]
        kept = (mask == KEPT) | ((mask == UNKNOWN) & (rng is None or rng.random(mask.shape) < 0.5))
        scale = 1 / (1 - draw["p"]) if args[4] == "upscale_in_train" and draw["p"] < 1 else 1.0
        if rng is not None and scale != 1:  # a kernel works the scale out in float32, whatever the tensor's dtype
            scale *= 1 + 2.0**-23 * rng.standard_normal() / (1 - draw["p"])
        dropped = _C_ops.multiply(args[0], paddle.to_tensor(kept * scale, dtype=args[0].dtype))
        return dropped if _result(out) is out else (dropped, *out[1:])

    with intercepted(replay):
        yield


def without_dropout() -> Any:
    """Inside it, a dropout keeps everything, so that two ways of running a model can be compared."""

    def keeping(name: str, kernel: Callable, *args: Any, **kwargs: Any) -> Any:
        return kernel(*args[:2], 0.0, *args[3:], **kwargs) if name == "dropout" else kernel(*args, **kwargs)

    return intercepted(keeping)


def intercepted(handler: Callable) -> Any:
    names = ["dropout", *_SAMPLERS]
    return patched([(_C_ops, name, functools.partial(handler, name, getattr(_C_ops, name))) for name in names])


def _result(out: Any) -> Any:
    """Paddle 2.6's dropout also returns its mask."""
    return out[0] if isinstance(out, (list, tuple)) else out


def _block() -> Any:
    if paddle.in_dynamic_mode() or not paddle.framework.in_pir_mode():
        return None
    return paddle.pir.get_current_insertion_point().block()


def _value(*tensors: Any) -> np.ndarray:
    if len(tensors) == 1:
        return to_numpy(tensors[0])
    given, out = (widen(to_numpy(tensor), "float32") for tensor in tensors)
    return np.where(out != 0, KEPT, np.where(given == 0, UNKNOWN, DROPPED)).astype(np.uint8)
