"""A script as a user might have it. It knows nothing of the suite."""

import sys

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F


class Images(paddle.io.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return np.random.default_rng(index).normal(size=(3, 24, 24)).astype("float32"), index % 5


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU(), nn.MaxPool2D(2))
        self.depthwise = nn.Conv2D(16, 16, 3, groups=16, padding=1)
        self.places, self.norm = nn.Embedding(36, 32), nn.LayerNorm(32)
        self.q, self.k, self.v, self.head = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 5)

    def forward(self, images):
        x = self.stem(images)
        x = F.avg_pool2d(paddle.concat([F.hardswish(self.depthwise(x)), paddle.tanh(x)], 1), 2)
        x = self.norm(x.flatten(2).transpose([0, 2, 1]) + self.places(paddle.arange(36)))
        # `x` has four consumers, so the order in which its gradient is added up shows in the last bits.
        weights = F.softmax(self.q(x) @ self.k(x).transpose([0, 2, 1]) / 4)
        a, b = paddle.split(x + F.dropout(weights @ self.v(x), 0.25), 2, 1)
        return self.head((F.gelu(a) * b[:, ::-1]).mean(1))


paddle.seed(0)
model, amp = Net(), "amp" in sys.argv
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))
too_high, usual = (paddle.amp.GradScaler(amp, scale, use_dynamic_loss_scaling=False) for scale in (2.0**24, 2.0**10))
for step, (images, labels) in enumerate(paddle.io.DataLoader(Images(), batch_size=4, num_workers=1)):
    with paddle.amp.auto_cast(amp):
        loss = F.cross_entropy(model(images), labels)
    scaler = usual if step else too_high
    scaler.scale(loss).backward()
    scaler.minimize(optimizer, loss)
    optimizer.clear_grad()
    print(f"loss {step} {float(loss).hex()}", flush=True)
