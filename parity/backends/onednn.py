"""oneDNN's CPU kernels. Its flag does nothing in eager mode, so only graphs are run."""

from __future__ import annotations

from dataclasses import replace

from parity.backends.base import Backend
from parity.backends.cpu import PLAIN, cpu
from parity.settings import Settings
from parity.vocabulary import GRAPH_MODES


def onednn(settings: Settings) -> Backend:
    env = {**PLAIN, "FLAGS_use_onednn": "1", "FLAGS_use_mkldnn": "1"}  # the second is Paddle 2.6's name
    # Some of its kernels write out of bounds, which the next case in that process would pay for.
    return replace(
        cpu(settings),
        name="onednn",
        env=env,
        modes=GRAPH_MODES,
        precisions=("float32",),
        reusable=False,
        for_inference=True,
    )
