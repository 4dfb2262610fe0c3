"""Train a model on the default device, and write when each step began. It knows nothing of the suite."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

name, steps, size, output = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
paddle.set_device("intel_hpu")
if name.isdecimal():  # that many blocks
    blocks = [
        layer for _ in range(int(name)) for layer in (nn.Conv2D(64, 64, 3, padding=1), nn.BatchNorm2D(64), nn.ReLU())
    ]
    model = nn.Sequential(nn.Conv2D(3, 64, 3), *blocks, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(64, 10))
else:
    model = getattr(paddle.vision.models, name)(num_classes=10)
optimizer, random = paddle.optimizer.Momentum(0.01, parameters=model.parameters()), np.random.default_rng(0)
times = [time.time()]
for _ in range(steps):
    images, labels = random.standard_normal((8, 3, size, size), "float32"), random.integers(10, size=8)
    nn.functional.cross_entropy(model(paddle.to_tensor(images)), paddle.to_tensor(labels)).backward()
    optimizer.step()
    optimizer.clear_grad()
    times.append(time.time())
output.write_text(json.dumps(times))
