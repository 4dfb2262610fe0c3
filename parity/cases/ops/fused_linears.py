"""Linear layers that are fused with their bias, their activation, or the accumulation of their gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import between, call, indices, op, stored, tensor, with_bias
from parity.cases.ops._fused import WIDE, fused, plus, undropped
from parity.cases.ops.activations import NO_LIMIT, gelu
from parity.cases.ops.matmul import linear, matmul
from parity.cases.ops.normalization import NO_MEAN, standardized
from parity.judge.arithmetic import working


def matmul_bias(x: Any, y: Any, bias: Any = None, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    return with_bias(matmul(x, y, transpose_x, transpose_y), bias, y.shape[transpose_y * 1])


def linear_activation(
    x: Any, y: Any, bias: Any, trans_x: bool = False, trans_y: bool = False, activation: str | None = None
) -> Any:
    """The GELU of cuBLASLt is the one with tanh."""
    z = matmul_bias(x, y, bias, trans_x, trans_y)
    return np.maximum(z, 0) if activation == "relu" else gelu(z, approximate=True) if activation == "gelu" else z


def parameter_gradients(
    x: Any, upstream: Any, of_weight: Any, of_bias: Any, multi_precision: bool = True, has_bias: bool = True
) -> Any:
    """Each is added to what has been accumulated so far, if anything has."""
    x, upstream = (operand.reshape(np.prod(operand.shape[:-1]), operand.shape[-1]) for operand in (x, upstream))
    sums = [(x.T @ upstream, of_weight), (upstream.sum(0), of_bias)][: 1 + has_bias]
    if not multi_precision:
        return [with_bias(total, earlier, len(x)) for total, earlier in sums]
    with working().declared.working(WIDE).active():
        return [with_bias(total, earlier, len(x)).astype(WIDE) for total, earlier in sums]


def added_to_table(tokens: Any, table: Any, upstream: Any) -> Any:
    table = table.copy()
    np.add.at(table, tokens.ravel(), upstream.reshape(tokens.size, table.shape[1]))
    return table


def feedforward(
    x: Any,
    first: Any,
    second: Any,
    first_bias: Any = None,
    second_bias: Any = None,
    ln1_scale: Any = None,
    ln1_bias: Any = None,
    ln2_scale: Any = None,
    ln2_bias: Any = None,
    dropout1_rate: float = 0.5,
    dropout2_rate: float = 0.5,
    activation: str = "relu",
    ln1_epsilon: float = 1e-5,
    ln2_epsilon: float = 1e-5,
    pre_layer_norm: bool = False,
    training: bool = True,
    mode: str = "upscale_in_train",
    add_residual: bool = True,
) -> Any:
    y = stored(standardized(x, (-1,), ln1_epsilon, ln1_scale, ln1_bias)) if pre_layer_norm else x
    y = stored(linear(y, first, first_bias))
    y = undropped(stored(gelu(y) if activation == "gelu" else np.maximum(y, 0)), dropout1_rate, training, mode)
    y = undropped(stored(linear(y, second, second_bias)), dropout2_rate, training, mode)
    y = plus(y, x if add_residual else None)
    return y if pre_layer_norm else standardized(y, (-1,), ln2_epsilon, ln2_scale, ln2_bias)


def factors(m: int, n: int, k: int, left: bool = False, right: bool = False, bias: bool = True) -> Any:
    """`left` and `right` say which of them is transposed."""
    return tensor(*(k, m) if left else (m, k)), tensor(*(n, k) if right else (k, n)), tensor(n) if bias else None


def products(m: int = 5, n: int = 6, k: int = 19, *, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    return factors(m, n, k, transpose_x, transpose_y)


def layer(length: int = 3, n: int = 6, k: int = 19, *, transpose_weight: bool = False, _bias: bool = True) -> Any:
    return tensor(2, length, k), *factors(length, n, k, False, transpose_weight, _bias)[1:]


def activated(
    m: int = 5, blocks: int = 1, k: int = 19, *, activation: str = "gelu", trans_x: bool = False, trans_y: bool = False
) -> Any:
    """Paddle demands outputs in blocks of 128 for ReLU, and of 8 for GELU."""
    return call(*factors(m, blocks * (128 if activation == "relu" else 8), k, trans_x, trans_y), activation=activation)


def accumulated(length: int = 10, k: int = 5, n: int = 6, *, multi_precision: bool = True, _first: bool = False) -> Any:
    dtype = WIDE if multi_precision else None
    earlier = (None, None) if _first else (tensor(k, n, dtype=dtype), tensor(n, dtype=dtype))
    return tensor(2, length, k), tensor(2, length, n), *earlier


def looked_up(tokens: int = 9, words: int = 5, width: int = 7) -> Any:
    return tensor(tokens, domain=indices(words)), tensor(words, width), tensor(tokens, width, dtype="bfloat16")


def block(
    length: int = 3, width: int = 8, hidden: int = 12, *, pre_layer_norm: bool = False, _with: str = "biases+norm"
) -> Any:
    """The weights are small, as a model's are."""
    weights = (tensor(*shape, domain=between(-0.5, 0.5)) for shape in ((width, hidden), (hidden, width)))
    biases = (tensor(size) if "biases" in _with else None for size in (hidden, width))
    norm = [tensor(width, dtype=WIDE) if "norm" in _with else None for _ in range(2)]
    norms = [*norm, None, None] if pre_layer_norm else [None, None, *norm]
    return call(tensor(2, length, width), *weights, *biases, *norms, dropout1_rate=0.0, dropout2_rate=0.0)


def transposes(left: str, right: str) -> list[dict[str, Any]]:
    return [{left: True}, {right: True}, {left: True, right: True}]


GEMM = ("fused_gemm_epilogue", "matmul")  # with no bias, these APIs call the second
fused("fused_matmul_bias", matmul_bias, products, attrs=transposes("transpose_x", "transpose_y"), kernel=GEMM)
fused(
    "fused_linear",
    lambda x, weight, bias=None, transpose_weight=False: matmul_bias(x, weight, bias, False, transpose_weight),
    layer,
    attrs={"transpose_weight": [True], "_bias": [False]},
    kernel=GEMM,
)
fused(
    "fused_linear_activation",
    linear_activation,
    activated,
    attrs=[{"activation": "relu"}, {"activation": "none"}, *transposes("trans_x", "trans_y")],
    kernel="fused_gemm_epilogue",
    wrapped=True,
    grad=False,
    without=NO_LIMIT,
)
op(
    "_C_ops.fused_linear_param_grad_add",
    parameter_gradients,
    accumulated,
    attrs={"multi_precision": [False], "has_bias": [False], "_first": [True]},
    name="fused_linear_param_grad_add",
    run="parity.worker.ops.fused:fused_linear_param_grad_add",
    mutates=True,
    grad=False,
)
fused(
    "embedding_grad_add_to_",
    added_to_table,
    looked_up,
    kernel="embedding_grad_add_to",
    dtypes=["float32"],
    modes=["eager"],
    mutates=True,
    grad=False,
)
AT_INFERENCE = {"training": False, "dropout1_rate": 0.25, "dropout2_rate": 0.125}
fused(
    "fused_feedforward",
    feedforward,
    block,
    attrs=[
        {"activation": "gelu", "ln2_epsilon": 2.0**-11},
        {"pre_layer_norm": True, "ln1_epsilon": 2.0**-11},
        {"pre_layer_norm": True, "add_residual": False},
        {"_with": ""},
        AT_INFERENCE,
        {**AT_INFERENCE, "mode": "downscale_in_infer"},
    ],
    without=NO_MEAN,
    largest=4099,
)
