"""The ways in which a script runs a model. Each has kernels of its own, so that one run can try several.

`python ways.py NAME...` runs those. A line that ends in `# KERNEL` is the one to blame for that kernel.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
from paddle import inference, nn

X = np.random.default_rng(0).normal(size=(4, 3, 6, 6)).astype("float32")


class Net(nn.Layer):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Linear(64, 2)
        self.middle = middle

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.conv(x)), 0.25, training=self.training)
        return self.head(self.middle(x).flatten(1))


def train(model, steps=2, amp=False, penalty=False):
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
    for _ in range(steps):
        with paddle.amp.auto_cast(amp):
            loss = model(paddle.to_tensor(X)).square().mean()
        loss = loss + model.head.weight.square().sum() if penalty else loss
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print("loss", float(loss).hex(), flush=True)


def with_control_flow(x):
    gate = paddle.ones_like(x)  # on a plug-in, Paddle 3.3 cannot run the gradient of a branch or a loop
    gate = paddle.tanh(gate) if x.sum() > -1e9 else paddle.exp(gate)  # tanh
    count = paddle.zeros([], "int64")
    while count < 2:
        gate, count = paddle.tan(gate / 2), count + 1  # tan
    return nn.functional.softsign(paddle.concat(x.split(2, 1)[::-1], 1)) * gate  # softsign_grad


def to_static():
    train(paddle.jit.to_static(Net(with_control_flow), full_graph=True), penalty=True)


def with_a_break(x):
    y, unused = paddle.sin(x), paddle.abs(x)  # sin
    assert np.isfinite(unused.numpy()).all()
    return paddle.cos(y) + y  # cos_grad


def sot():
    train(paddle.jit.to_static(Net(with_a_break)), amp=True)


def with_exp(x):
    return paddle.exp(x)  # exp_grad


def static():
    paddle.enable_static()
    loss = Net(with_exp)(paddle.static.data("x", [None, 3, 6, 6])).square().mean()
    paddle.optimizer.Adam(0.01).minimize(loss)  # adam
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    for _ in range(2):
        print("loss", float(executor.run(feed={"x": X}, fetch_list=[loss])[0]).hex())
    paddle.disable_static()


def exported(middle):
    prefix, model = tempfile.mkdtemp(dir=".") + "/model", Net(middle)
    model.eval()
    paddle.jit.save(model, prefix, [paddle.static.InputSpec([None, 3, 6, 6])])
    return prefix


def loaded():
    paddle.jit.load(exported(nn.functional.sigmoid))(paddle.to_tensor(X))  # sigmoid


def predictor():
    prefix = exported(paddle.erf)
    config = inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.enable_custom_device(paddle.get_device().partition(":")[0])
    config.enable_custom_passes(["matmul_add_act_fuse_pass"])
    config.disable_glog_info()
    made = inference.create_predictor(config)
    made.get_input_handle("x").copy_from_cpu(X)
    made.run()  # erf, fc
    made.clone().run([paddle.to_tensor(X[:1])])
    paddle.log1p(paddle.to_tensor(X * X))  # log1p


def with_atan(x):
    return paddle.atan(x)  # atan_grad


def in_a_thread(device):
    paddle.set_device(device)
    optimizer = paddle.optimizer.SGD(0.01, parameters=(layer := nn.Linear(6, 6)).parameters())
    for _ in range(6):
        with_atan(layer(paddle.to_tensor(X))).mean().backward()
        optimizer.step()


def threads():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(in_a_thread, [paddle.get_device()] * 2))


def in_a_child(method):
    x = paddle.to_tensor(X)
    if method == "spawn":
        paddle.sinh(x)  # sinh
    else:
        paddle.cosh(x)  # cosh


def processes():
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.apply(in_a_child, [method])


def recomputed():
    from paddle.distributed.fleet.utils import recompute

    def middle(x):
        return paddle.asinh(x)  # asinh_grad

    train(Net(lambda x: recompute(middle, x)))


def distributed_tensors():
    mesh = paddle.distributed.ProcessMesh([0])
    x = paddle.distributed.shard_tensor(
        paddle.to_tensor(X), mesh, [paddle.distributed.Replicate()], stop_gradient=False
    )
    paddle.expm1(x).sum().backward()  # expm1


if __name__ == "__main__":
    paddle.seed(0)
    for name in sys.argv[1:]:
        globals()[name]()
