"""Deep models for `parity check`, as in `parity check examples/deep.py:resnet18 --dtype fp32,O1`."""

from functools import partial

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

WIDTH, HEADS, WORDS, LENGTH = 64, 4, 200, 16
Projection = partial(nn.Linear, bias_attr=False)


def classifier(model):
    random = np.random.default_rng(0)
    batches = [(random.standard_normal((4, 3, 64, 64), "float32"), random.integers(10, size=4)) for _ in range(3)]
    return model(num_classes=10), batches, F.cross_entropy


resnet18 = partial(classifier, paddle.vision.models.resnet18)
resnet50 = partial(classifier, paddle.vision.models.resnet50)
mobilenet_v3_small = partial(classifier, paddle.vision.models.mobilenet_v3_small)
shufflenet_v2_x1_0 = partial(classifier, paddle.vision.models.shufflenet_v2_x1_0)


class RMSNorm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, x):
        x = x.astype("float32") if "16" in str(x.dtype) else x
        return (x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).astype(self.weight.dtype) * self.weight


def rotated(x, angles):
    first, second = paddle.split(x, 2, -1)
    return x * angles.cos().astype(x.dtype) + paddle.concat([-second, first], -1) * angles.sin().astype(x.dtype)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = RMSNorm(), RMSNorm()
        self.q, self.k, self.v, self.out = (Projection(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.up = Projection(WIDTH, 2 * WIDTH), Projection(WIDTH, 2 * WIDTH)
        self.down = Projection(2 * WIDTH, WIDTH)

    def forward(self, x, angles):
        normal = self.before_attention(x)
        q, k, v = (
            projection(normal).reshape([0, 0, HEADS, -1]).transpose([0, 2, 1, 3])
            for projection in (self.q, self.k, self.v)
        )
        scores = paddle.matmul(rotated(q, angles), rotated(k, angles), transpose_y=True) / (WIDTH / HEADS) ** 0.5
        future = paddle.triu(paddle.full([LENGTH, LENGTH], -np.inf, scores.dtype), 1)
        x = x + self.out((F.softmax(scores + future) @ v).transpose([0, 2, 1, 3]).flatten(2))
        normal = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(WORDS, WIDTH), nn.LayerList([Block() for _ in range(6)])
        self.norm, self.head = RMSNorm(), Projection(WIDTH, WORDS)
        rates = 1e4 ** -np.linspace(0, 1, WIDTH // HEADS // 2, endpoint=False)
        self.register_buffer("angles", paddle.to_tensor(np.outer(range(LENGTH), np.tile(rates, 2)), "float32"))

    def forward(self, words):
        x = self.embedding(words)
        for block in self.blocks:
            x = block(x, self.angles)
        return self.head(self.norm(x))


def llama():
    texts = np.random.default_rng(0).integers(WORDS, size=(3, 4, LENGTH + 1))
    return Decoder(), [(text[:, :-1], text[:, 1:]) for text in texts], F.cross_entropy
