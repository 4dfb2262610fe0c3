"""Changing the faults of a running sim, which spares a measurement a new process for each."""

from __future__ import annotations

import ctypes
import os

from parity.errors import UsageError


def plant(library: str, faults: str) -> None:
    set_faults = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], library)).parity_sim_set_faults
    set_faults.restype = ctypes.c_char_p
    refusal = set_faults(faults.encode())
    if refusal:
        raise UsageError(refusal.decode())
