"""`sim` as a backend of its own, and as a stand-in for absent hardware."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

from parity.backends.base import CAN_FORK, ONE_THREAD, Backend
from parity.backends.installation import locate
from parity.backends.sim import build
from parity.errors import Unavailable
from parity.settings import Settings
from parity.vocabulary import BUILT_IN, PRECISIONS, card_of, type_of

_FLOATS = ("float32", "float16", "bfloat16")


def sim(settings: Settings | None = None, faults: str | None = None, **switches: str) -> Backend:
    """The software device. It is compiled on first use.

    Args:
        settings: Only its interpreter is used.
        faults: The faults to plant, written as for `PARITY_SIM_FAULTS`.
        **switches: Each sets a `PARITY_SIM_…` variable, as `without="relu"` does.

    Raises:
        Unavailable: There is no C++ compiler, or this Paddle cannot load a plug-in.
    """
    python = settings.python if settings else None
    paddle = locate(python)
    if not paddle.takes_plugins:
        raise Unavailable("sim is a plug-in, and Paddle's GPU and XPU wheels load none; use a CPU wheel for it")
    folder = build.build(paddle.root, paddle.version, lambda line: print(line, file=sys.__stderr__, flush=True))
    switches = {"type": build.DEFAULT_TYPE, **switches}
    env = {f"PARITY_SIM_{name.upper()}": value for name, value in switches.items()}
    return Backend(
        "sim",
        switches["type"],
        python,
        env={**ONE_THREAD, "CUSTOM_DEVICE_ROOT": str(folder), **env},
        late_env={} if faults is None else {"PARITY_SIM_FAULTS": faults},
        precisions=tuple(name for name in PRECISIONS if name != "float64" and not name.startswith("complex")),
        simulated=True,
        forkable=CAN_FORK,
        shares_card=not (switches.get("devices") or os.environ.get("PARITY_SIM_DEVICES")),
    )


def stand_in(hardware: Backend, settings: Settings | None = None, faults: str | None = None) -> Backend:
    """`hardware` with its own settings, precisions and limits, computing on `sim`."""
    device_type, card = type_of(hardware.device), card_of(hardware.device)
    switches = {"dtypes": ",".join(dtype for dtype in _FLOATS if dtype in hardware.precisions)}
    if device_type not in BUILT_IN:
        switches["type"] = device_type
    if card:
        named = settings.named_cards(hardware.name) if settings else []
        switches["devices"] = str(max([int(card[1:]), *named]) + 1)
    software = sim(settings, faults, **switches)
    return replace(
        hardware,
        device=software.device + card,
        env={**hardware.env, **software.env},
        late_env=software.late_env,
        precisions=tuple(name for name in hardware.precisions if name in software.precisions),
        simulated=True,
        arithmetic=(),  # this and `on_host` describe the real kernels
        on_host=(),
        forkable=software.forkable,
        shares_card=software.shares_card,
        plain_scripts=True,
    )
