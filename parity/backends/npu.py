"""Ascend NPUs: a plug-in device, with its own switches for determinism."""

from __future__ import annotations

import os
from dataclasses import replace

from parity.backends.base import Backend
from parity.backends.plugin import plugin
from parity.settings import Settings

_DETERMINISTIC = {
    "npu_deterministic": "true",  # spelt exactly so
    "ACL_OP_DETERMINISTIC": "true",
    "ACL_OPT_DETERMINISTIC": "true",
    "HCCL_DETERMINISTIC": "true",
}
# From the plug-in's source. The last computes on the host only for soft labels, or an unusual `ignore_index`.
_ON_HOST = ("diagonal", "uniform", "gaussian", "cross_entropy_with_softmax_grad")


def npu(settings: Settings) -> Backend:
    # With this on, each new shape is compiled, and again in each process.
    env = {"FLAGS_npu_jit_compile": os.environ.get("FLAGS_npu_jit_compile", "0")}
    env |= {} if settings.nondeterministic else _DETERMINISTIC
    advice = "install paddle-custom-npu and CANN, and check npu-smi and ASCEND_RT_VISIBLE_DEVICES"
    return replace(plugin("npu", settings), env=env, on_host=_ON_HOST, advice=advice)
