"""Kunlunxin XPUs."""

from __future__ import annotations

from parity.backends.base import Backend
from parity.settings import Settings


def xpu(settings: Settings) -> Backend:
    # Left alone, float32 matmul and convolution use TF32 or int16. No determinism switch is documented.
    env = {} if settings.tf32 else {"XPU_PADDLE_FC_FLOAT": "1", "XPU_PADDLE_CONV_FLOAT": "1"}
    advice = "install paddlepaddle-xpu, and check xpu-smi and XPU_VISIBLE_DEVICES"
    return Backend("xpu", "xpu", settings.python, env, tf32=settings.tf32, advice=advice)
