"""The whole run on the reference alone: exactly, or with the noise of a lower precision."""

from __future__ import annotations

import numpy as np
import paddle

from parity.worker.training import schedules, tensors
from parity.worker.training.reference.metrics import measure
from parity.worker.training.reference.noise import Noise
from parity.worker.training.reference.replica import Replica


def run(replica: Replica, skipped: dict, afresh_at: int | None, noisy: dict | None = None) -> dict:
    """The losses, and the exact run's metrics.

    It skips the updates that the device did (`skipped` gives the optimizers at each step), and restarts its
    optimizers where the device must. `noisy` holds a `rounding`, a `probe`, and the `bits` of each stored tensor.
    """
    job, state = replica.job, dict(replica.initial)
    noise = Noise(noisy["rounding"], noisy["probe"], job.seed) if noisy else None
    paddle.seed(job.seed + (1 + noisy["probe"] if noisy else 0))  # each run has its own dropout masks
    losses, metrics = [], []
    for step in range(job.steps):
        if step == afresh_at:
            state = {**replica.initial, **{key: state[key] for key in state if key.startswith(("param/", "buffer/"))}}
        if tensors.needs_closure(replica.optimizers[0]):
            found, updated = replica.search(state, step, noise)
        else:
            found = replica.backward(state, step, noise)
            names = [
                name for at, owned in enumerate(replica.owned) if at not in skipped.get(step, ()) for name in owned
            ]
            gradients = {name: found[f"grad/{name}"] for name in names if f"grad/{name}" in found}
            updated = replica.update(state, gradients, noise=noise)
        state.update({key: value for key, value in found.items() if key in state}, **updated)
        if noisy:  # a half-precision weight really loses the updates that are too small for it
            state.update({key: _stored(state[key], bits) for key, bits in noisy["bits"].items() if key in state})
        losses.append(float(found["loss"]))
        schedules.advance(job, replica.optimizers, step, losses[-1])
        if job.evaluates(step) and not noisy:
            metrics.append(measure(replica, replica.evaluate(state)))
    return {"losses": np.array(losses), "metrics": metrics}


def _stored(value: np.ndarray, bits: int) -> np.ndarray:
    fraction, exponent = np.frexp(value)
    return np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)
