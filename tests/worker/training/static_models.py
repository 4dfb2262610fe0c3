"""Users' code for the tests of static mode. It runs in workers."""

import paddle


class Dropping(paddle.nn.Sequential):
    def __init__(self):
        super().__init__(paddle.nn.Linear(6, 8), paddle.nn.Dropout(0.5), paddle.nn.Tanh(), paddle.nn.Linear(8, 3))


class EagerOnly(paddle.nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        return super().forward(x / float(x.numpy().max()))


def two_optimizers(model):
    first, second = (paddle.optimizer.lr.ExponentialDecay(0.1, gamma) for gamma in (0.5, 0.9))
    clip = paddle.nn.ClipGradByGlobalNorm(0.01)
    return [
        paddle.optimizer.SGD(first, model[0].parameters(), grad_clip=clip),
        paddle.optimizer.Adam(second, parameters=model[3].parameters()),
    ]
