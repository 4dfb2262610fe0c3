"""Graphcore's IPU: Paddle compiles a whole program for it, and one call runs forward, backward and update.

The rest of the worker reaches `set_up`, `op_call` and `TRAINING_DRIVERS` through `Device.compiler`.
"""

from __future__ import annotations

from typing import Any

import paddle

from parity.worker import legacy_ir

TYPE = "ipu"
TRAINING_DRIVERS = {"to_static": ("ipu_dynamic", "IpuDynamic"), "static": ("ipu_static", "IpuStatic")}


def set_up(device: str) -> None:
    """`device` is the IPU, or the plug-in device that is to play one."""
    legacy_ir.restore_builders()
    if not device.startswith(TYPE):
        from parity.worker.ipu.simulated.core import install

        install(paddle.set_device(device))
    paddle.set_device("cpu")  # models are built on the host; only compiled programs go to the IPU


def op_call(function: Any, sample: Any) -> Any:
    from parity.worker.ipu.call import IpuCall  # it imports `device`, which imports this module

    return IpuCall(function, sample)


def enable_in_predictor(config: Any, precision: str) -> None:
    config.enable_ipu()
    config.set_ipu_config(precision == "float16")
