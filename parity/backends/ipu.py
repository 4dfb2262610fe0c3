"""Graphcore IPUs, which run whole programs that `IpuStrategy` compiles."""

from __future__ import annotations

from parity.backends.base import Backend
from parity.settings import Settings
from parity.vocabulary import ipu_model_is_on

# IPU compilation works only on the legacy IR, and its one operator has no translation into PIR.
_LEGACY_IR = {"FLAGS_enable_pir_api": "0", "FLAGS_enable_pir_with_pt_in_dy2st": "0"}


def ipu(settings: Settings) -> Backend:
    return Backend(
        "ipu",
        "ipu",
        settings.python,
        env={**_LEGACY_IR, "IPU_COMPILE_ONLY": "0"},  # with that set, a run returns without running
        modes=("static", "to_static"),  # the first is the one that layers are checked in at the quick level
        precisions=("float32", "float16", "int32", "bool"),
        simulated=ipu_model_is_on(),
        gradients=False,
        driver="ipu",
        op_modes=("static",),
        saves_generator=False,
        plain_scripts=False,
        reusable=False,  # the native backend is a singleton with one session
        advice="build Paddle 2.6 or later with -DWITH_IPU=ON, and name its interpreter with --parity-python",
    )
