"""What stands between the gradients and the optimizer: AMP's loss scaling, and clipping by norm."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import call, given, op, plain, stored, tensor
from parity.cases.ops.optimizers import HALVES, IN_PLACE, SINGLE_AND_DOUBLE, WORKER

RULE = {"grow_after": 4, "shrink_after": 2, "growth": 2.0, "shrinkage": 0.25}
COUNTS = [
    {"_found": overflowed, "_good": good, "_bad": bad}
    for overflowed in (False, True)
    for good, bad in ((3, 0), (0, 1), (1, 0))
]


def overflowed(gradients: list[Any], scale: Any) -> list[Any]:
    return [np.array([not all(np.isfinite(gradient).all() for gradient in gradients)]), *gradients]


def unscaled(outputs: list[Any], gradients: list[Any], scale: Any) -> dict[str, Any]:
    """After an overflow the step is skipped, so a device may leave anything in the gradients."""
    pairs = [] if outputs[0].any() else zip(outputs[1:], gradients, strict=True)
    return {f"gradient {i}": (got, stored(gradient / scale)) for i, (got, gradient) in enumerate(pairs)}


def rescaled(
    wide: str | None, gradients: list[Any], overflowed: Any, scale: Any, good: Any, bad: Any, **rule: Any
) -> Any:
    if not rule.get("stop"):
        good, bad = (0 * good, bad + 1) if overflowed else (good + 1, 0 * bad)
        if bad == rule["shrink_after"]:
            scale, bad = np.maximum(scale * rule["shrinkage"], 1), 0 * bad
        if good == rule["grow_after"]:
            scale, good = scale * rule["growth"], 0 * good
    return [
        scale.astype(wide) if wide else scale,
        good,
        bad,
        *(np.zeros_like(gradient) if overflowed else gradient for gradient in gradients),
    ]


def declare(suffix: str, dtypes: tuple[str, ...], wide: str | None) -> None:
    """The scale of half-precision gradients is float32."""

    def scaled(rows: int = 6, columns: int = 11, *, _scale: float = 4.0) -> Any:
        return [tensor(rows, columns), tensor(3), tensor(columns)], given([_scale], wide)

    def counted(n: int = 37, *, _found: bool = False, _good: int = 0, _bad: int = 0, _scale: float = 1024.0) -> call:
        state = given([_found], "bool"), given([_scale], wide), given([_good], "int32"), given([_bad], "int32")
        return call([tensor(n), tensor(2, 3)], *state, **RULE)

    def named(kernel: str, run: str) -> dict[str, Any]:
        return {"name": kernel + suffix, "kernel": kernel, "run": f"{WORKER}:{run}", "dtypes": dtypes, **IN_PLACE}

    checking = named("check_finite_and_unscale", "unscale")
    op("amp.GradScaler", overflowed, scaled, attrs={"_scale": [1.0, 3.0]}, free=[1, 2, 3], holds=unscaled, **checking)
    op(
        "amp.GradScaler",
        lambda *args, **rule: rescaled(wide, *args, **rule),
        {"": counted, "overflow": lambda n=37: counted(n, _found=True)},
        attrs=[*COUNTS, {"_found": True, "_bad": 1, "_scale": 2.0}, {"_good": 3, "stop": True}],
        without=dict.fromkeys(["transposed", "sliced"], "only static programs launch it, and they have no strides"),
        **named("update_loss_scaling", "rescale"),
    )


declare("", SINGLE_AND_DOUBLE, None)
declare(".half", HALVES, "float32")


def clip_by_norm(x: Any, max_norm: float) -> Any:
    norm = np.sqrt(np.sum(x * x))
    return x if plain(norm) == 0 else x * stored(max_norm / np.maximum(norm, max_norm))


op(
    "nn.ClipGradByNorm",
    clip_by_norm,
    lambda *shape: call(tensor(*shape), max_norm=2.0),
    attrs={"max_norm": [100.0]},
    name="clip_by_norm",
    kernel="clip_by_norm",
    run="parity.worker.ops.internal:clip_by_norm",
    grad=False,
)
op(
    "nn.ClipGradByGlobalNorm",
    lambda x: np.sum(x * x).reshape(1),
    name="squared_l2_norm",
    kernel="squared_l2_norm",
    run="parity.worker.ops.internal:squared_l2_norm",
)
