"""Kunlunxin XPUs."""

from __future__ import annotations

from parity.backends.base import Backend
from parity.settings import Settings
from parity.vocabulary import HALVES, compute_dtype

# Left alone, float32 products use TF32, or int16 before XRE5. Paddle 2.6 knows only the last of these.
_IN_FLOAT32 = {"XPU_PADDLE_FC_FLOAT": "1", "XPU_PADDLE_CONV_FLOAT": "1", "XPU_PADDLE_FC_LOCAL_INT16": "1"}


def xpu(settings: Settings) -> Backend:
    # The switches reroute half-precision products too, so a run of those alone leaves them as users have them.
    only_halves = bool(settings.precisions) and all(
        compute_dtype(precision) in HALVES for precision in settings.precisions
    )
    env = {} if settings.tf32 or only_halves else _IN_FLOAT32
    advice = "install paddlepaddle-xpu, and check xpu-smi and XPU_VISIBLE_DEVICES"
    return Backend("xpu", "xpu", settings.python, env, tf32=settings.tf32, advice=advice)
