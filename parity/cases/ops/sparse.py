"""Sparse ops, declared for each layout. A definition is that of the dense op, with zeros where nothing is stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np

from parity.cases.declare import KILLS_THE_CPU, between, call, drawn, nonzero, op, positive, real, tensor
from parity.cases.ops._images import gathered, slide, taps

NO_STRIDES = dict.fromkeys(["transposed", "sliced"], "a sparse tensor has no strides")
BOTH = ("coo", "csr")


def _pattern(share: float, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    pattern = random.random(shape) < share
    pattern.flat[:1] = True
    return pattern


def sparse(
    layout: str, *shape: int, domain: Any = real, features: int = 0, share: float = 0.5, grad: bool = True
) -> Any:
    """With `features`, each stored element is a dense vector of so many."""
    values = tensor(*shape, *[features] * bool(features), domain=domain, grad=grad)
    return {
        "layout": layout,
        "values": values,
        "pattern": tensor(*shape, domain=drawn(partial(_pattern, share), "bool")),
    }


def where_stored(pattern: Any, values: Any, otherwise: float = 0) -> Any:
    return np.where(pattern.reshape(pattern.shape + (1,) * (values.ndim - pattern.ndim)), values, otherwise)


def dense(x: Any) -> Any:
    return where_stored(x["pattern"], x["values"]) if isinstance(x, dict) else x


def densely(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*map(dense, args), **kwargs)


def matrix(domain: Any = real) -> Callable[..., Any]:
    return lambda layout, m=5, n=7: sparse(layout, m, n, domain=domain)


def batch(layout: str, b: int = 2, m: int = 3, n: int = 5) -> Any:
    return sparse(layout, b, m, n)


def declare(
    api: str, truth: Callable[..., Any], form: Any, kernel: str = "", layouts: Sequence[str] = BOTH, **more: Any
) -> None:
    """`form`, or each of several by name, takes the layout first, and `kernel` has {0} for it."""
    forms = form if isinstance(form, dict) else {"": form}
    path, label = api if api.startswith("Tensor.") else f"sparse.{api}", more.pop("name", api.rpartition(".")[2])
    for layout in layouts:
        own = (kernel or label + "_{0}").format(layout)
        op(
            path,
            lambda _api, _kernel, *args, **kwargs: truth(*args, **kwargs),
            {name: _told(path, own, partial(form, layout)) for name, form in forms.items()},
            name=f"sparse.{label}.{layout}",
            kernel=own,
            run="parity.worker.ops.sparse:on_sparse",
            **{
                "dtypes": ["float32", "float64", "float16"],
                "modes": ["eager"],
                "without": NO_STRIDES,
                "largest": 4099,
                **more,
            },
        )


def _told(api: str, kernel: str, form: Any) -> Any:
    @wraps(form)
    def told(*sizes: int, **attrs: Any) -> Any:
        made = form(*sizes, **attrs)
        made = made if made is None or isinstance(made, call) else call(*made if isinstance(made, tuple) else [made])
        return made and call(api, kernel, *made.args, **made.kwargs)

    return told


_INSIDE_ONE = between(-1, 1)
_UNARY: list[tuple[str, Any, Any]] = [
    ("abs", np.abs, real),
    ("asin", np.arcsin, _INSIDE_ONE),
    ("asinh", np.arcsinh, real),
    ("atan", np.arctan, real),
    ("atanh", np.arctanh, _INSIDE_ONE),
    ("expm1", np.expm1, real),
    ("log1p", np.log1p, positive),
    ("sin", np.sin, real),
    ("sinh", np.sinh, real),
    ("sqrt", np.sqrt, positive),
    ("square", np.square, real),
    ("tan", np.tan, real),
    ("tanh", np.tanh, real),
    ("nn.functional.relu", lambda x: np.maximum(x, 0), real),
    ("nn.functional.relu6", lambda x: np.clip(x, 0, 6), real),
]
for _api, _function, _domain in _UNARY:
    declare(_api, densely(_function), matrix(_domain))
declare(
    "nn.functional.leaky_relu",
    densely(lambda x, negative_slope=0.01: np.maximum(x, x * negative_slope)),
    matrix(),
    attrs={"negative_slope": [0.25]},
)
declare(
    "pow",
    densely(lambda x, factor: x**factor),
    lambda layout, m=5, n=7: call(sparse(layout, m, n, domain=positive), factor=3.0),
    attrs={"factor": [1.5]},
)
declare("neg", densely(np.negative), matrix(), "scale_{0}")
declare("deg2rad", densely(lambda x: x * (np.pi / 180)), matrix(), "scale_{0}", ["coo"])
declare("rad2deg", densely(lambda x: x * (180 / np.pi)), matrix(), "scale_{0}", ["csr"])
declare("isnan", densely(np.isnan), matrix(), grad=False)
declare(
    "cast",
    densely(lambda x, value_dtype, **_: x.astype(value_dtype)),
    lambda layout, m=5, n=7: call(sparse(layout, m, n), value_dtype="float64"),
    attrs={"index_dtype": ["int32"]},
    dtypes=["float32"],
)


def two(layout: str, m: int = 5, n: int = 7, *, _share: float = 0.5) -> Any:
    return sparse(layout, m, n, share=_share), sparse(layout, m, n, share=_share)


declare("add", densely(np.add), two, "add_{0}_{0}")
declare(
    "subtract",
    densely(np.subtract),
    {"": partial(two, _share=1), "apart": two},
    "subtract_{0}_{0}",
    not_on_cpu={"grad/apart/*": "where the patterns differ, the CPU gives y a wrong gradient and damages the heap"},
)
declare("multiply", densely(np.multiply), two, "multiply_{0}_{0}")
declare(
    "divide",
    densely(np.divide),
    lambda layout, m=5, n=7: (sparse(layout, m, n), sparse(layout, m, n, domain=nonzero, share=1)),
    "divide_{0}_{0}",
)
declare(
    "divide",
    densely(np.divide),
    lambda layout, m=5, n=7: (sparse(layout, m, n), 0.3),
    name="divide_scalar",
    grad=False,
)
declare(
    "add",
    lambda x, bias: where_stored(x["pattern"], x["values"] + bias),
    lambda layout, m=5, n=3: (sparse(layout, m, 2, features=n + 1), tensor(n + 1)),
    "add_coo_dense",
    ["coo"],
    name="add_bias",
)


def summed(x: Any, axis: Any = None, keepdim: bool = False) -> Any:
    """A sparse tensor has at least one axis. One in CSR has two, so it always keeps them."""
    total = np.sum(dense(x), axis, keepdims=keepdim or x["layout"] == "csr")
    return np.atleast_1d(total)


def softmax(x: Any) -> Any:
    """Over the stored elements of each row."""
    pattern = x["pattern"]
    scores = np.where(pattern, x["values"], np.where(pattern.any(-1, keepdims=True), -np.inf, 0))
    weights = np.exp(scores - np.max(scores, -1, keepdims=True))
    return where_stored(pattern, weights / np.sum(weights, -1, keepdims=True))


def sliced(x: Any, axes: list[int], starts: list[int], ends: list[int]) -> Any:
    for axis, start, end in zip(axes, starts, ends, strict=True):
        x = np.take(x, np.arange(x.shape[axis])[start:end], axis)
    return x


declare("sum", summed, batch, layouts=["coo"], attrs=[{"axis": 0}, {"axis": -1}, {"axis": 1, "keepdim": True}])
declare(
    "sum",
    summed,
    lambda layout, m=5, n=7: call(sparse(layout, m, n), axis=-1, keepdim=True),
    layouts=["csr"],
    as_declared=["axis"],
)
declare("nn.functional.softmax", softmax, batch, only_at_full={"empty:?": KILLS_THE_CPU})
declare(
    "transpose",
    densely(lambda x, perm: np.transpose(x, perm)),
    lambda layout, b=2, m=3, n=5: call(sparse(layout, b, m, n), perm=[0, 2, 1]),
    attrs={"perm": [[1, 0, 2], [2, 0, 1]]},
    as_declared=["perm"],
)
declare(
    "reshape",
    densely(np.reshape),
    lambda layout, b=2, m=3, n=5: (sparse(layout, b, m, n), [n, b * m]),
    without=NO_STRIDES | {"empty:?": "a zero in the new shape stands for the old size"},
)
declare(
    "slice",
    densely(sliced),
    lambda layout, m=3, n=5: call(sparse(layout, m + 2, n + 2), axes=[0, 1], starts=[0, 0], ends=[-1, -1]),
    attrs=[{"starts": [1, -4], "ends": [100, 6]}],
)
declare(
    "mask_as",
    lambda x, mask: where_stored(mask["pattern"], x),
    lambda layout, m=5, n=7: (tensor(m, n), sparse(layout, m, n, grad=False)),
)
declare("coalesce", lambda x: 2 * dense(x), lambda _, m=5, n=7: sparse("repeated", m, n), layouts=["coo"], grad=False)
declare("Tensor.to_dense", dense, matrix(), "coo_to_dense", ["coo"])
declare("Tensor.to_dense", dense, matrix(), "csr_to_dense", ["csr"], grad=False)
declare(
    "Tensor.to_sparse_coo",
    lambda x, _: x + 0,
    lambda _, m=5, n=7: (tensor(m, n), 2),
    "dense_to_coo",
    ["coo"],
    grad=False,
)
declare("Tensor.to_sparse_csr", lambda x: x + 0, lambda _, m=5, n=7: tensor(m, n), "dense_to_csr", ["csr"], grad=False)

# Paddle's CPU has only stubs for the products. An element that is not stored takes no part in one, even against a NaN.
_FINITE = between(-4, 4)
declare(
    "matmul",
    densely(np.matmul),
    lambda layout, m=5, n=6, k=19: (sparse(layout, m, k), tensor(k, n, domain=_FINITE)),
    "matmul_{0}_dense",
)
declare("mv", densely(np.matmul), lambda layout, m=5, k=19: (sparse(layout, m, k), tensor(k, domain=_FINITE)))
declare(
    "addmm",
    densely(lambda base, x, y, beta=1.0, alpha=1.0: beta * base + alpha * (x @ y)),
    lambda layout, m=5, n=6, k=19: (tensor(m, n), sparse(layout, m, k), tensor(k, n, domain=_FINITE)),
    "addmm_{0}_dense",
    attrs={"beta": [0.3], "alpha": [-1.7]},
    composite=True,
)
declare(
    "masked_matmul",
    lambda x, y, mask: where_stored(mask["pattern"], x @ y),
    lambda layout, m=5, n=6, k=19: (tensor(m, k), tensor(k, n), sparse(layout, m, n, grad=False)),
    layouts=["csr"],
)


def windows(x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> tuple[Any, np.ndarray]:
    """The values in each window, as [n, *windows, taps, channels], and which of them are stored."""
    extent = x["pattern"].shape[1:]
    places = taps(slide(extent, kernel, stride, padding, dilation), extent)
    is_stored = gathered(x["pattern"][:, None], places)[:, 0] > 0
    return np.moveaxis(gathered(np.moveaxis(dense(x), -1, 1), places), 1, -1), is_stored


def conv(submanifold: bool, x: Any, weight: Any, stride: int = 1, padding: int = 0, dilation: int = 1) -> Any:
    """A submanifold convolution gives a result only where its input has one."""
    values, _ = windows(x, weight.shape[:-2], stride, padding, dilation)
    result = values.reshape(*values.shape[:-2], -1) @ weight.reshape(-1, weight.shape[-1])
    return where_stored(x["pattern"], result) if submanifold else result


def convolved(
    kernel: tuple[int, ...], padding: int, layout: str, n: int = 2, c: int = 2, width: int = 2, *, dilation: int = 1
) -> Any:
    if dilation * (kernel[-1] - 1) >= width + 3:
        return None
    x = sparse(layout, n, *[4] * (len(kernel) - 1), width + 3, features=c + 1, domain=_FINITE)
    return call(x, tensor(*kernel, c + 1, 4, domain=_FINITE), padding=padding)


def max_pool3d(x: Any, kernel_size: int, stride: Any = None, padding: int = 0) -> Any:
    values, is_stored = windows(x, kernel_size, stride or kernel_size, padding)
    return where_stored(is_stored.any(-1), np.max(where_stored(is_stored, values, -np.inf), -2))


_GEOMETRY = {"stride": [2], "padding": [1], "dilation": [2]}
_SITES: dict[str, Any] = {"layouts": ["coo"], "largest": 129, "only_at_full": {"frozen:?": KILLS_THE_CPU}}
for _rank in (2, 3):
    _api, _kernel = f"nn.functional.conv{_rank}d", "conv3d_coo"
    declare(_api, partial(conv, False), partial(convolved, (2, 2, 3)[-_rank:], 0), _kernel, attrs=_GEOMETRY, **_SITES)
    declare(
        _api.replace("conv", "subm_conv"), partial(conv, True), partial(convolved, (3,) * _rank, 1), _kernel, **_SITES
    )
declare(
    "nn.functional.max_pool3d",
    max_pool3d,
    lambda layout, n=2, c=2, width=3: (sparse(layout, n, 2, 4, width + 2, features=c + 1), 2),
    "maxpool_coo",
    attrs={"stride": [1], "padding": [1]},
    **_SITES,
)
