"""The script of the two recordings."""

import numpy as np
import paddle

paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.Tanh(), paddle.nn.Dropout(0.25))
optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
features = paddle.to_tensor(np.random.default_rng(0).normal(size=(5, 3)).astype("float32"))
for _ in range(2):
    model(features).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
