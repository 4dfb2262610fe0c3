"""The gradients of a device that hides them, read back from what its optimizer did."""

from __future__ import annotations

import numpy as np

from parity.protocol.training import InferredGradient, master_of
from parity.worker.training import tensors
from parity.worker.training.reference.replica import Replica

# The state that moves in proportion to the gradient, by optimizer.
_WITNESS = {"SGD": "param", "Momentum": "velocity", "Adamax": "moment"}
_WITNESS.update(dict.fromkeys(("Adam", "AdamW", "Lamb", "NAdam", "RAdam"), "moment1"))
_NUDGE = 2.0**-14  # a gradient too small for clipping to touch


def infer(replica: Replica, before: dict, after: dict, truth: dict, rates: dict) -> dict[str, InferredGradient]:
    """Work out each parameter's clipped gradient from how the optimizer's state changed, where that is possible."""
    still, nudged, true = (
        replica.update(before, gradients, rates)
        for gradients in (
            {name: np.zeros_like(value) for name, value in truth.items()},
            {name: np.full_like(value, _NUDGE / np.sqrt(value.size)) for name, value in truth.items()},
            truth,
        )
    )
    inferred = {}
    for optimizer, owned in zip(replica.optimizers, replica.owned):
        for name in owned.keys() & truth.keys():
            key = f"{_WITNESS.get(type(optimizer).__name__)}/{name}"
            shown = master_of(key) if master_of(key) in after else key
            if shown not in after:
                continue
            slope = float(np.mean(nudged[key] - still[key])) * np.sqrt(truth[name].size) / _NUDGE
            if slope:
                moved = tensors.widen(after[shown]).reshape(still[key].shape) - still[key]
                inferred[name] = InferredGradient(shown, abs(slope), moved / slope, (true[key] - still[key]) / slope)
    return inferred
