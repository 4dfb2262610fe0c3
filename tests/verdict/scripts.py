"""Users' scripts and models, for the table of false greens. `python scripts.py NAME` runs one."""

import sys

import numpy as np
import paddle
from paddle import nn

X = np.random.default_rng(0).normal(size=(4, 3, 6, 6)).astype("float32")


def convolutional():
    return nn.Sequential(nn.Conv2D(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 2))


def linears():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def group_norm():
    """Paddle's CPU kernel gets the gradient wrong when there is neither a weight nor a bias."""
    return nn.Sequential(nn.Conv2D(3, 4, 3), nn.GroupNorm(2, 4, weight_attr=False, bias_attr=False), nn.Tanh())


class Dead(nn.Layer):
    def forward(self, x):
        return nn.functional.relu(-paddle.exp(x))


def train(model=None, steps=4, after_step=lambda step: None):
    model = model or convolutional()
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(steps):
        model(paddle.to_tensor(X)).square().mean().backward()
        after_step(step)
        optimizer.step()
        optimizer.clear_grad()
    return model


def stray_op():
    paddle.exp(paddle.to_tensor(X))


def static_program():
    stray_op()
    paddle.enable_static()
    output = nn.Conv2D(3, 4, 3)(paddle.static.data("x", X.shape))
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    executor.run(feed={"x": X}, fetch_list=[output])


def evaluation():
    model = train()
    with paddle.no_grad():
        nn.functional.softmax(model(paddle.to_tensor(X)))


def unfrozen_later():
    model = convolutional()
    model[0].weight.stop_gradient = model[0].bias.stop_gradient = True
    train(model, 7, lambda step: setattr(model[0].weight, "stop_gradient", step < 4))


def lookalikes_later():
    """Each second call has the op and the number of arguments of the first, and another kernel."""
    train()
    x = paddle.to_tensor(X)
    paddle.exp(x.cpu()), paddle.exp(x)
    paddle.concat([paddle.arange(2)] * 2), paddle.concat([x] * 2)


def indices():
    x = paddle.to_tensor(X.round())
    paddle.kthvalue(x, 2), paddle.cummax(x, 0), paddle.mode(x), nn.functional.max_pool2d(x, 2, return_mask=True)


def unjudged_indices():
    stray_op()
    paddle.median(paddle.to_tensor(X), 1, mode="min")


def on_kinks():
    steps = (2 * np.arange(6, dtype="float32") + 1) / 6 - 1
    grid = paddle.to_tensor(np.stack(np.meshgrid(steps, steps), -1)[None], stop_gradient=False)
    nn.functional.grid_sample(
        paddle.to_tensor(X[:1], stop_gradient=False), grid, align_corners=False
    ).square().sum().backward()


def with_dropout():
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1))


def train_with_dropout():
    train(with_dropout())


def tied_weights():
    """One weight gets two shares, and the mean inside `std` has a gradient of zero."""
    shared = nn.Linear(6, 6)
    train(nn.Sequential(shared, nn.Tanh(), shared), after_step=lambda _: shared.weight.std().backward())


def overflowing(steps):
    model = linears()
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
    scaler = paddle.amp.GradScaler(init_loss_scaling=128, use_dynamic_loss_scaling=False)
    for step in range(8):
        with paddle.amp.auto_cast():
            loss = model(paddle.to_tensor(X)).astype("float32").square().mean() * (1e9 if step < int(steps) else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()


def on_the_cpu():
    stray_op()
    paddle.matmul(paddle.to_tensor(X), paddle.to_tensor(X))
    paddle.set_device("cpu")
    train()


def train_linears():
    train(linears())


def train_group_norm():
    train(group_norm())


def uncaught():
    train()
    raise ValueError("no more data")


def six_calls():
    for _ in range(6):
        stray_op()


if __name__ == "__main__":
    paddle.seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
