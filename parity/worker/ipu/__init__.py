"""Graphcore's IPU: Paddle compiles a whole program for it, and one call runs forward, backward and update."""

from __future__ import annotations

import paddle

from parity.worker import legacy_ir


def set_up(device: str) -> None:
    """`device` is "ipu", or the plug-in device that is to play one."""
    legacy_ir.restore_builders()
    if not device.startswith("ipu"):
        from parity.worker.ipu.simulated.core import install

        install(paddle.set_device(device))
    paddle.set_device("cpu")  # models are built on the host; only compiled programs go to the IPU
