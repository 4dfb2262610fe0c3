"""Ascend NPUs: a plug-in device, with its own switches for determinism."""

from __future__ import annotations

from dataclasses import replace

from parity.backends.base import Backend
from parity.backends.plugin import plugin
from parity.settings import Settings


def npu(settings: Settings) -> Backend:
    env = {
        "npu_deterministic": "true",  # spelt exactly so
        "ACL_OP_DETERMINISTIC": "true",
        "ACL_OPT_DETERMINISTIC": "true",
        "HCCL_DETERMINISTIC": "true",
    }
    advice = "install paddle-custom-npu and CANN, and check npu-smi and ASCEND_RT_VISIBLE_DEVICES"
    return replace(plugin("npu", settings), env=env, advice=advice)
