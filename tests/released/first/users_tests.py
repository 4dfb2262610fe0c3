"""A user's tests, as they were written against the first release."""

import numpy as np
import paddle
import pytest

from parity.cases.declare import tensor

pytestmark = pytest.mark.parity(modes="eager", precisions="fp32")
RANDOM = np.random.default_rng(0)
BATCHES = [{"x": RANDOM.normal(size=(4, 3)).astype("float32"), "y": RANDOM.normal(size=(4, 2)).astype("float32")}]


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.dense = paddle.nn.Linear(3, 2)

    def forward(self, features):
        return self.dense(features).tanh()


def test_training(parity):
    parity.train(Net, inputs=BATCHES, loss=paddle.nn.functional.mse_loss, steps=4, resume_at=2)


@pytest.mark.parametrize("name", ["sin", "cos", "exp", "abs"])
def test_op(parity, name):
    parity.op(name, getattr(np, name), grad=False)


def test_declared(parity):
    parity.op(lambda x: x * x, np.square, lambda n=5: tensor(n), name="square", grad=False)
