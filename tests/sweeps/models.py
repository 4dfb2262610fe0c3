"""A user's model and tests, for the sweep of the commands. As a script, it trains and then evaluates."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

IMAGES = np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype("float32")
LABELS = np.arange(4)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2))
        self.places, self.norm = nn.Embedding(16, 8), nn.LayerNorm(8)
        self.query, self.head = nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, images):
        x = self.norm(self.stem(images).flatten(2).transpose([0, 2, 1]) + self.places(paddle.arange(16)))
        x = x + F.softmax(self.query(x) @ x.transpose([0, 2, 1]) / 4) @ x
        values, gates = paddle.split(x, 2, 1)
        return self.head((F.gelu(values) * F.sigmoid(gates)).mean(1))


def adamw(parameters):
    return paddle.optimizer.AdamW(0.01, parameters=parameters, grad_clip=nn.ClipGradByGlobalNorm(0.1))


@pytest.mark.parity(modes="eager", precisions="fp32")
def test_op(parity):
    parity.op(lambda x: F.sigmoid(x * 2) * paddle.tanh(x), lambda x: np.tanh(x) / (1 + np.exp(-2 * x)))


@pytest.mark.parity(modes="eager", precisions="fp32")
def test_train(parity):
    parity.train(Net, [(IMAGES, LABELS)], loss=F.cross_entropy, optimizer=adamw, steps=2)


if __name__ == "__main__":
    paddle.seed(0)
    model, scaler = Net(), paddle.amp.GradScaler(init_loss_scaling=128)
    optimizer = adamw(model.parameters())
    for _ in range(5):
        for _ in range(2):
            with paddle.amp.auto_cast():
                loss = F.cross_entropy(F.dropout(model(paddle.to_tensor(IMAGES)), 0.1), paddle.to_tensor(LABELS))
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    model.eval()
    with paddle.no_grad():
        print((model(paddle.to_tensor(IMAGES)).argmax(1) == paddle.to_tensor(LABELS)).astype("float32").mean().item())
