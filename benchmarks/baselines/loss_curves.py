"""Train small models from several seeds on the default device, and save their losses. It knows nothing of the suite."""

import sys

import numpy as np
import paddle
from paddle import nn

STEPS = 600


def dense(activation):
    return nn.Sequential(nn.Linear(64, 96), activation(), nn.Linear(96, 96), activation(), nn.Linear(96, 8))


def convolutional():
    layers = nn.Unflatten(1, [4, 4, 4]), nn.Conv2D(4, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(128, 8))


# From a run whose rounding errors die out, to one that multiplies them at each step.
RUNS = {
    "smooth": (lambda: dense(nn.Tanh), lambda own: paddle.optimizer.Momentum(0.02, parameters=own), False),
    "kinks": (lambda: dense(nn.ReLU), lambda own: paddle.optimizer.Adam(0.02, parameters=own), False),
    "convolution": (convolutional, lambda own: paddle.optimizer.Momentum(0.1, parameters=own), False),
    "amp": (lambda: dense(nn.GELU), lambda own: paddle.optimizer.Adam(0.001, parameters=own), True),
}


def losses(build, make_optimizer, amp, seed):
    paddle.seed(seed)
    model, random = build(), np.random.default_rng(seed)
    optimizer, teacher = make_optimizer(model.parameters()), random.standard_normal((64, 8))
    for _ in range(STEPS):
        inputs = random.standard_normal((16, 64), "float32")
        labels = (inputs @ teacher + 6 * random.standard_normal((16, 8))).argmax(1)
        with paddle.amp.auto_cast(amp):
            loss = nn.functional.cross_entropy(model(paddle.to_tensor(inputs)), paddle.to_tensor(labels))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield loss.item()


output, seeds = sys.argv[1], map(int, sys.argv[2:])
np.savez(output, **{f"{name} {seed}": list(losses(*run, seed)) for seed in seeds for name, run in RUNS.items()})
