"""The whole run on the reference alone: exactly, or with the noise of a lower precision."""

from __future__ import annotations

import numpy as np
import paddle

from parity.protocol.training import WEIGHTS, FreeRun, Probe, State, kind_of
from parity.worker.training import schedules, tensors
from parity.worker.training.reference.metrics import measure
from parity.worker.training.reference.noise import Noise
from parity.worker.training.reference.replica import Replica


def run(replica: Replica, skipped: dict, reset_optimizers_at: int | None, probe: Probe | None, bits: dict) -> FreeRun:
    """The losses, and the exact run's metrics.

    It skips the updates that the device did (`skipped` gives the optimizers at each step), and restarts its
    optimizers where the device must. With a `probe`, it keeps only so many `bits` of each stored tensor.
    """
    job, state = replica.job, dict(replica.initial)
    noise = Noise(probe) if probe else None
    paddle.seed(job.seed + (1 + probe.number if probe else 0))  # each run has its own dropout masks
    losses, metrics = [], []
    for step in range(job.steps):
        if step == reset_optimizers_at:
            state = {**replica.initial, **{key: state[key] for key in state if kind_of(key) in WEIGHTS}}
        if tensors.needs_closure(replica.optimizers[0]):
            results, updated = replica.search(state, step, noise)
        else:
            results = replica.backward(state, step, noise)
            names = [
                name for at, owned in enumerate(replica.owned) if at not in skipped.get(step, ()) for name in owned
            ]
            gradients = {name: value for name, value in State.GRADIENT.named(results).items() if name in names}
            updated = replica.update(state, gradients, noise=noise)
        state.update({key: value for key, value in results.items() if key in state}, **updated)
        if probe:  # a half-precision weight really loses the updates that are too small for it
            state.update({key: _stored(state[key], kept) for key, kept in bits.items() if key in state})
        losses.append(float(results["loss"]))
        schedules.advance(job, replica.optimizers, step, losses[-1])
        if job.evaluates(step) and not probe:
            metrics.append(measure(replica, replica.evaluate(state)))
    return FreeRun(np.array(losses), metrics)


def _stored(value: np.ndarray, bits: int) -> np.ndarray:
    fraction, exponent = np.frexp(value)
    return np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)
