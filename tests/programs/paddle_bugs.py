"""The listed bugs of programs, each in a few lines of plain Paddle against NumPy. Nothing of the suite takes part.

Each function is named for the first pattern of its entry, and returns what Paddle gives and what is right.
`python paddle_bugs.py [NAME...]` runs each in a process of its own, and prints those that are still wrong.
"""

import os
import sys
import tempfile
import traceback

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.static import InputSpec

X, I = np.arange(9.0).reshape(3, 3), np.array([2, 0])  # noqa: E741


def graph(function):
    return paddle.jit.to_static(function, full_graph=True)


def tensor(values, dtype="float32", grad=False):
    return paddle.to_tensor(np.array(values, dtype), stop_gradient=not grad)


def gradient(y, x):
    if not y.stop_gradient:
        y.sum().backward()
    return np.zeros(x.shape) if x.grad is None else x.grad.numpy()


def saved(function, *specs):
    path = os.path.join(tempfile.mkdtemp(), "model")
    paddle.jit.save(function, path, specs)
    return path


def view_write_grad():
    x = tensor([[1, 2], [3, 4]], grad=True)
    y = x * 1
    y[0].scale_(10)
    return gradient(y, x), [[10, 10], [1, 1]]


def index_array_index_none():
    return tensor(X)[None, :, tensor(I, "int64")], X[None, :, I]


def to_integer_buffer():
    layer = paddle.nn.Layer()
    layer.register_buffer("counts", tensor([2049, 70000], "int64"))
    layer.to(dtype="float16")
    return layer.counts, [2049, 70000]


def if_alias():
    def f(x):
        y = x if x.sum() > 0 else x * 2
        return y * 1.5 + x.exp()

    x = tensor([1], grad=True)
    return gradient(graph(f)(x), x), [1.5 + np.e]


def no_grad_first():
    linear = graph(paddle.nn.Linear(2, 1))
    with paddle.no_grad():
        linear(tensor([[1, 2]]))
    return gradient(linear(tensor([[1, 2]])) + linear.weight.sum(), linear.weight), [[2], [3]]


def in_place():
    def f(x):
        y = x * 2
        y.scale_(2)
        return y

    return graph(f)(tensor([1])), [4]


def view_write():
    def f(x):
        y = x * 1
        flat = y.reshape([-1])
        y[0] = 7
        return flat

    return graph(f)(tensor([[1], [2]])), [7, 2]


def index_array_index_reversed():
    return tensor(X)[::-1, tensor(I, "int64")], X[::-1, I]


def index_into_view():
    return tensor(X)[::2][:, [1]], X[::2][:, [1]]


def setitem_index_none_grad():
    y, w = tensor(X, grad=True) * 1, tensor(np.zeros((3, 1, 2)), grad=True)
    y[:, None, 1:] = w
    return gradient(y * tensor(X), w), X[:, None, 1:]


def index_array_index_mask():
    x, mask = np.arange(12.0).reshape(3, 2, 2), np.array([[False, False], [True, False]])
    return tensor(x)[[0], tensor(mask, "bool")], x[[0], mask]


def setitem_index_array_grad():
    y, w = tensor(X, "float64", grad=True) * 1, tensor(np.ones((2, 3)), "float64", grad=True)
    y[tensor(I, "int64")] = w
    return gradient(y * tensor(X, "float64"), w), X[I]


def setitem_index_mask_grad():
    y, w = tensor([1, 2, 3], grad=True) * 1, tensor([5], grad=True)
    y[tensor([True, False, True], "bool")] = w
    return gradient(y, w), [2]


def if_frozen_grad():
    def f(x, w, c):
        return x * 2 if c else x * w

    w = tensor([1], grad=True)
    return gradient(graph(f)(tensor([3]), w, tensor(False, "bool")), w), [3]


def jit_load_while_grad():
    def f(x, n):
        y, i = x * 2, paddle.zeros([], "int64")
        while i < n:
            y, i = y * 2, i + 1
        return y

    model = paddle.jit.load(saved(f, InputSpec([1], stop_gradient=False), InputSpec([], "int64")))
    model.train()
    x = tensor([1], grad=True)
    return gradient(model(x, tensor(2, "int64")), x), [8]


def predictor_multi_label_margin_loss():
    def f(x, labels):
        return F.multi_label_margin_loss(x, labels, reduction="none")

    x, labels = tensor([[0.1, 0.2, 0.4], [0.3, 0.1, 0.9]]), tensor([[0, -1, -1], [1, 2, -1]], "int64")
    path = saved(f, InputSpec([2, 3]), InputSpec([2, 3], "int64"))
    config = paddle.inference.Config(path + ".json", "")
    config.disable_mkldnn()
    return paddle.inference.create_predictor(config).run([x, labels])[0], [(1.1 + 1.3) / 3, (1.2 + 0.4) / 3]


def no_grad_block_clone():
    def f(x):
        with paddle.no_grad():
            y = x.clone()
        return y + x

    x = tensor([1], grad=True)
    return gradient(graph(f)(x), x), [1]


def view_write_view_of_0_D():
    x = tensor(1)
    x.reshape([1]).scale_(2)
    return x, 2


def cast_to_integer_grad():
    x = tensor([1.5], grad=True)
    return gradient(x.astype("int32").astype("float32") * 2, x), [0]


def batch_norm_eval_grad():
    weight = tensor([1], grad=True)
    y = F.batch_norm(tensor([[[[2, 3]]]], grad=True), tensor([0]), tensor([1]), weight, tensor([0]), epsilon=0.0)
    return gradient(y, weight), [5]


def layer_norm_grad_frozen():
    x = tensor([[0, 1, 3]], grad=True)
    return gradient(F.layer_norm(x, [3], tensor([2, 2, 2]), tensor([0, 0, 0]))[0, 0], x)[0, 0], 0.45816


def detach():
    def f(x):
        return x.detach() * 2

    x = tensor([1, 2])
    graph(f)(x)
    return x, [1, 2]


def setitem_grad():
    def f(x):
        y = x * 2
        y[:] = 3
        return y

    x = tensor([1, 2], grad=True)
    return gradient(graph(f)(x), x), [0, 0]


def returns_operand_grad():
    def f(x, z):
        y = x * 2
        return y + z, y

    return graph(f)(tensor([1], grad=True), tensor([10], grad=True))[1], [2]


def eval_grad():
    layer, x = graph(paddle.nn.Tanh()), tensor([0], grad=True)
    layer.eval()
    return gradient(layer(x), x), [1]


def other_sizes_parameter_grad():
    linear = graph(paddle.nn.Linear(1, 1))
    gradient(linear(paddle.ones([5, 1])), linear.bias)
    return gradient(linear(paddle.ones([7, 1])), linear.bias), [12]


def tensor_as_number_view():
    def f(x, n):
        y = x[1:, n:]
        return y.sum() * 0 + y.shape[0]

    return graph(f)(tensor(np.ones((3, 2))), tensor(0, "int64")), 2


def predictor_shift():
    def f(x):
        return x + 0.5

    return paddle.jit.load(saved(f, InputSpec([1])))(tensor([1])), [1.5]


def if_alone_grad():
    def f(x, w, c):
        y = x / w
        if c:
            y = x * 2
        return y * 2

    w = tensor([1], grad=True)
    return gradient(graph(f)(tensor([[3], [1]], grad=True), w, tensor(False, "bool")), w), [-8]


def index_nones_index_int():
    x = np.ones((2, 2, 2))
    return tensor(x)[None, :, None, 0], x[None, :, None, 0]


def predictor_linalg_matrix_exp():
    def f(x):
        return paddle.linalg.matrix_exp(x)

    path = saved(f, InputSpec([2, 2]))
    config = paddle.inference.Config(path + ".json", "")
    return paddle.inference.create_predictor(config).run([paddle.zeros([2, 2])])[0], np.eye(2)


def while_clone_grad():
    def f(x, n):
        y, i = x * 2, paddle.zeros([], "int64")
        while i < n:
            y, i = y.clone(), i + 1
        return y

    x = tensor([1], grad=True)
    return gradient(graph(f)(x, tensor(2, "int64")), x), [2]


def open_sizes_unbind():
    def f(x):
        return paddle.unbind(x.reshape([x.shape[0], -1]), -1)

    try:
        return paddle.jit.to_static(f, [InputSpec([None, 1])], full_graph=True)(tensor([[1], [2]]))[0], [1, 2]
    except Exception:
        return "refused", "refused"


def _outcome(name):
    """ "wrong", "right", "raised" or "crashed"."""
    if child := os.fork():
        return {0: "right", 1: "wrong", 2: "raised"}.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "crashed")
    paddle.disable_signal_handler()
    try:
        got, want = map(np.array, globals()[name]())
        os._exit(int(not (got.shape == want.shape and (np.array_equal(got, want) or np.allclose(got, want, 1e-4)))))
    except Exception:
        traceback.print_exc()
        os._exit(2)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, _outcome(name), flush=True)
