"""Paddle's plain CPU kernels: the reference, and a backend like any other."""

from __future__ import annotations

from dataclasses import replace

from parity.backends.base import CAN_FORK, ONE_THREAD, Backend
from parity.settings import Settings
from parity.vocabulary import OTHER_DTYPES

# No plug-in, no accelerator and no oneDNN, whatever the user's shell says.
PLAIN = {
    **ONE_THREAD,
    "CUSTOM_DEVICE_ROOT": "",
    "CUDA_VISIBLE_DEVICES": "",
    "FLAGS_use_onednn": "0",
    "FLAGS_use_mkldnn": "0",
}


def cpu(settings: Settings) -> Backend:
    # CPU builds lack half-precision kernels for most things, and turn AMP off.
    precisions = ("float32", "float64", *OTHER_DTYPES)
    return Backend(
        "cpu",
        "cpu",
        settings.python,
        PLAIN,
        shell_flags=False,
        precisions=precisions,
        forkable=CAN_FORK,
        shares_card=True,
    )


REFERENCE = replace(cpu(Settings()), name="reference")  # always the host's own Paddle, in a process of its own
