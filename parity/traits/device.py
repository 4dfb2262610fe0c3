"""Putting the probes to one of Paddle's devices."""

from __future__ import annotations

from parity.backends.base import Backend
from parity.calls.answers import ask
from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.protocol.ops import Answer
from parity.runner.pool import WorkerPool
from parity.runner.process import WorkerError
from parity.traits.probes import Compute

_SECONDS = 30  # for one call


def on_device(pool: WorkerPool, backend: Backend) -> Compute:
    """A function that runs a probe on the backend.

    It gives None if the kernel is absent, falls back or has failed before, since that says nothing of the device's
    arithmetic.
    """
    broken: set[str] = set()

    def compute(op: Op, sample: Sample) -> Answer | None:
        kernels = [f"{kernel}_grad" if sample.upstream else kernel for kernel in op.kernels]
        registered, mode = pool.facts(backend).kernels, backend.modes[0]
        present = (
            op.view
            or not backend.dispatches_kernels
            or any(sample.dtype in registered.get(kernel, ()) for kernel in kernels)
        )
        if kernels[0] in broken or not present or mode not in op.modes or (sample.aliasing and mode == "static"):
            return None
        try:
            with pool.case(min(_SECONDS, pool.settings.timeout)):
                reply = ask(pool.worker(backend), op, [sample], mode)()
        except WorkerError as error:
            broken.add(kernels[0])
            return Answer(crashed=str(error))
        answer = reply.answers[0]
        if answer.crashed or answer.sticky:
            broken.add(kernels[0])
        return None if reply.placement.fallback or answer.unsupported or answer.absent else answer

    return compute
