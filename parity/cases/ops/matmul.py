"""Matrix products and their relatives."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import COMPLEX, FLOATS, KILLS_THE_CPU, call, op, stored, tensor, with_bias

EQUATIONS = ["ij,jk->ik", "bij,bkj->bik", "ij,ij->i", "i,j->ij", "ij->ji", "ijk->j", "ii->i", "bij,jk,bk->bi"]


def matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    """A vector is its own transpose."""
    x, y = (np.swapaxes(z, -1, -2) if flag and z.ndim > 1 else z for z, flag in ((x, transpose_x), (y, transpose_y)))
    if x.dtype.kind == "i":  # C leaves their overflow undefined
        return np.ma.masked_where(abs(x * 1.0) @ abs(y) > np.iinfo(x.dtype).max, x @ y)
    return x @ y


def matrices(left: tuple[int, ...] | None = (), right: tuple[int, ...] | None = (), broadcast: bool = False) -> Any:
    """With these batch axes. None stands for a vector."""

    def operand(batch: tuple[int, ...] | None, k: int, sides: tuple[int, int]) -> Any:
        return tensor(k) if batch is None else tensor(*batch, *sides, broadcasts=len(batch) * broadcast)

    def form(m: int = 5, n: int = 6, k: int = 19, *, transpose_x: bool = False, transpose_y: bool = False) -> Any:
        return operand(left, k, (k, m) if transpose_x else (m, k)), operand(right, k, (n, k) if transpose_y else (k, n))

    return form


def with_vector(left: tuple[int, ...] | None, right: tuple[int, ...] | None) -> Any:
    """The same, where there is at most one outer size."""
    form = matrices(left, right)
    return lambda m=5, k=19, *, transpose_x=False, transpose_y=False: form(
        m, m, k, transpose_x=transpose_x, transpose_y=transpose_y
    )


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return with_bias(x @ weight, bias, x.shape[-1])


def bilinear(x1: Any, x2: Any, weight: Any, bias: Any = None) -> Any:
    """A kernel may take one output at a time, and add each one's gradient to the inputs' in memory."""
    x1, x2 = (np.broadcast_to(operand[:, None], (len(operand), len(weight), operand.shape[1])) for operand in (x1, x2))
    product = stored(np.sum(stored(np.einsum("boi,oij->boj", x1, weight)) * x2, -1))
    return product if bias is None else product + bias


def addmm(input: Any, x: Any, y: Any, beta: float = 1.0, alpha: float = 1.0) -> Any:
    return with_bias(alpha * (x @ y), stored(beta * input), x.shape[-1])


def multi_dot(x: Any) -> Any:
    """A kernel picks the cheaper order. The mean of both has room for either, forwards and backwards."""
    a, b, c = x
    return (stored(stored(a @ b) @ c) + stored(a @ stored(b @ c))) / 2


def einsum(equation: str, *x: Any) -> Any:
    """Of three operands, a kernel may start from either end, as in `multi_dot`."""
    sources, target = equation.split("->")
    backwards = f"{','.join(reversed(sources.split(',')))}->{target}"
    return np.einsum(equation, *x) if len(x) < 3 else (np.einsum(equation, *x) + np.einsum(backwards, *x[::-1])) / 2


def kron(x: Any, y: Any) -> Any:
    return (x[:, None, :, None] * y[None, :, None, :]).reshape(x.shape[0] * y.shape[0], x.shape[1] * y.shape[1])


def cross(x: Any, y: Any, axis: int) -> Any:
    return np.roll(x, -1, axis) * np.roll(y, 1, axis) - np.roll(x, 1, axis) * np.roll(y, -1, axis)


def operands(b: int = 2, i: int = 4, k: int = 5, j: int = 11, *, _equation: str = EQUATIONS[0]) -> Any:
    sizes = {"b": b, "i": i, "j": j, "k": k}
    return _equation, *(tensor(*map(sizes.__getitem__, names)) for names in _equation.split("->")[0].split(","))


PRODUCTS = {
    "": matrices(),
    "batched": matrices((2, 3), (2, 3)),
    "one-matrix": matrices((3,), ()),
    "matrix-batch": matrices((), (3,)),
    "batches": matrices((3,), (3,)),
    "matrix-vector": with_vector((), None),
    "vector-matrix": with_vector(None, ()),
    "batch-vector": with_vector((3,), None),
    "vector-batch": with_vector(None, (3,)),
    "vectors": lambda k=19: (tensor(k), tensor(k)),
}
SCALED = {"beta": [0.5, -2.0], "alpha": [0.25]}

op(
    "matmul",
    matmul,
    PRODUCTS,
    attrs=[{"transpose_x": True}, {"transpose_y": True}, {"transpose_x": True, "transpose_y": True}],
    dtypes=(*FLOATS, "int32", "int64", *COMPLEX),
)
op(
    "matmul",
    matmul,
    {"": matrices((2, 1), (3,), broadcast=True), "either": matrices((2, 3), (2, 3), broadcast=True)},
    attrs={"transpose_x": [True], "transpose_y": [True]},
    name="matmul.broadcast",
    largest=1025,
    dtypes=(*FLOATS, "int32", "int64"),
    not_on_cpu={"int*/*": "the kernel writes out of bounds for integers"},
)
op("mm", np.matmul, matrices(), kernel="matmul")
op("bmm", np.matmul, lambda b=3, m=5, n=6, k=19: (tensor(b, m, k), tensor(b, k, n)))
op("mv", np.matmul, lambda m=5, k=19: (tensor(m, k), tensor(k)))
op(
    "dot",
    lambda x, y: np.sum(x * y, -1),
    {"": lambda k=19: (tensor(k), tensor(k)), "rows": lambda m=3, k=19: (tensor(m, k), tensor(m, k))},
)
op(
    "inner",
    lambda x, y: np.tensordot(x, y, (-1, -1)),
    lambda m=5, n=6, k=19: (tensor(2, m, k), tensor(n, k)),
    kernel="matmul",
)
op("outer", np.outer, lambda m=5, n=6: (tensor(m), tensor(n)), kernel=["multiply", "matmul"])
op(
    "addmm",
    addmm,
    {
        "": lambda m=5, n=6, k=19: (tensor(m, n), tensor(m, k), tensor(k, n)),
        "row": lambda m=5, n=6, k=7: (tensor(n), tensor(m, k), tensor(k, n)),
    },
    attrs=SCALED,
    only_at_full={"row/crossed/frozen:0": KILLS_THE_CPU},
)
op("baddbmm", addmm, lambda b=2, m=5, n=6, k=19: (tensor(b, m, n), tensor(b, m, k), tensor(b, k, n)), attrs=SCALED)
op(
    "nn.functional.linear",
    linear,
    lambda m=5, n=6, k=19, *, _bias=True: (tensor(2, m, k), tensor(k, n), tensor(n) if _bias else None),
    attrs={"_bias": [False]},
    kernel=["linear_v2", "matmul"],
)
op(  # `linear` launches this kernel only in a CUDA build
    "_C_ops.linear_v2",
    lambda x, weight, bias, transposed: linear(x, weight, bias),
    lambda m=5, n=6, k=19: (tensor(2, m, k), tensor(k, n), tensor(n), False),
    name="linear_v2",
    modes=["eager"],
)
op(
    "nn.functional.bilinear",
    bilinear,
    lambda b=3, o=4, i=5, j=6, *, _bias=True: (
        tensor(b, i),
        tensor(b, j),
        tensor(o, i, j),
        tensor(1, o) if _bias else None,
    ),
    attrs={"_bias": [False]},
    largest=1025,
)
op("kron", kron, lambda a=2, b=3, c=4, d=5: (tensor(a, b), tensor(c, d)))
op(
    "cross",
    cross,
    lambda m=4, n=5, *, axis=1: call(*(tensor(*np.insert([m, n], axis % 3, 3)) for _ in range(2)), axis=axis),
    attrs={"axis": [0, 2]},
    only_at_full={"crossed/frozen:?": KILLS_THE_CPU},
    composite=True,
)
op(
    "tensordot",
    np.tensordot,
    lambda m=3, n=4, k=5, *, axes=2: call(tensor(m, k, k), tensor(k, k, n), axes=axes),
    attrs={"axes": [1, [[1], [0]], [[2, 1], [0, 1]]]},
    as_declared=["axes"],
    kernel="matmul",
    largest=65,
)
op(
    "einsum",
    einsum,
    operands,
    attrs={"_equation": EQUATIONS[1:]},
    composite=True,
    largest=4099,
    without={"-inf/equation=*,*,*/crossed": "the order of the products decides what is NaN"},
)
op(
    "linalg.multi_dot",
    multi_dot,
    lambda a=3, b=4, c=5, d=6: [tensor(a, b), tensor(b, c), tensor(c, d)],
    without={"*inf*": "the order of the products decides what is NaN", "huge": "or overflows", "tiny": "or underflows"},
)
