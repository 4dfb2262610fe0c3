"""Proof, before any check, that this worker can see where kernels run.

No kernel of the device is run, since any of them may be broken. The eager calls have shapes that do not fit, so they
end after the dispatcher has chosen a kernel, and the graph runs on the CPU.
"""

from __future__ import annotations

import contextlib
import warnings

import numpy as np
import paddle
from paddle import _C_ops

from parity.errors import Blind
from parity.worker import device, placement, programs
from parity.worker.missing import missing_kernel

_KERNELS = ("dot", "bmm", "mv", "cholesky_solve")
_ADVICE = "Paddle's log is the only proof of placement; look for a full temporary folder, or a build that logs nothing"


def prove_placement_is_visible() -> None:
    """Raises `Blind` unless a launch, a fallback and a graph's instruction are each seen for what they are."""
    if device.current().is_ipu:  # it reads the kernels from its programs, and does not need the log
        return
    # A device that registers all of the candidates has no fallback to show.
    candidates = [(kernel, dtype) for dtype in ("float32", "float64") for kernel in _KERNELS]
    by_presence = {dtype in device.kernels().get(kernel, ()): (kernel, dtype) for kernel, dtype in reversed(candidates)}
    for registered, (kernel, dtype) in by_presence.items():
        _require_eager(kernel, dtype, registered)
    _require_graph()


def _require_eager(kernel: str, dtype: str, registered: bool) -> None:
    try:
        x, y = (paddle.to_tensor(np.ones(shape, dtype)) for shape in ([2], [3, 1, 1, 1]))
    except Exception:  # the checks will say what is wrong with this device
        return
    with placement.observe() as seen:
        try:
            getattr(_C_ops, kernel)(x, y, *[False] if kernel == "cholesky_solve" else ())
        except Exception as error:
            if missing_kernel(error):  # fallback is switched off
                return
    launches = [launch for launch in seen.launches if launch.kernel == kernel]
    if not launches:
        raise Blind(f"a call of {kernel} left no trace in the log. {_ADVICE}")
    if launches[0].on_device and not registered:
        raise Blind(f"{kernel} fell back to the CPU, and the log does not show it. {_ADVICE}")


def _require_graph() -> None:
    with contextlib.ExitStack() as modes, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        modes.enter_context(programs.static_mode())
        modes.enter_context(programs.building(paddle.static.Program()))
        modes.enter_context(paddle.static.scope_guard(paddle.static.Scope()))
        doubled = paddle.scale(paddle.static.data("x", [1], "float32"), 2.0)
        with placement.observe() as seen:
            paddle.static.Executor(paddle.CPUPlace()).run(feed={"x": np.ones(1, "float32")}, fetch_list=[doubled])
    if not seen.launches:
        raise Blind(f"a graph left no trace in the log. {_ADVICE}")
