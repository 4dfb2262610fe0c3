"""Making Paddle compute on the device under test."""

from __future__ import annotations

import paddle
from paddle.base import core

from parity.protocol.devices import DeviceSetUp
from parity.worker import device, legacy_ir


def activate(asked: DeviceSetUp) -> None:
    device.adopt(asked)
    chosen = device.current()
    if chosen.type == "gpu":
        for switch in ("set_cublas_switch", "set_cudnn_switch"):  # Paddle 2.6 has no flags for these
            getattr(core, switch, lambda _: None)(asked.tf32)
    if not chosen.is_ipu:
        paddle.set_device(chosen.device)
        return
    legacy_ir.restore_builders()
    if chosen.type != "ipu":  # a plug-in device plays the IPU
        from parity.worker.ipu.simulated.core import install

        install(paddle.set_device(chosen.device))
    paddle.set_device("cpu")  # models are built on the host; only compiled programs go to the IPU
