"""Inverses, determinants, linear systems and functions of a matrix. The inputs are well conditioned."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from parity.cases.declare import COMPLEX, FLOATS, call, constant, drawn, op, opaque, plain, tensor

# A gradient here comes from finite differences, so it is tried on small matrices only.
SMALL: dict[str, Any] = {
    "dtypes": ("float32", "float64"),
    "largest": 9,
    "without": {"grad/big/*": "finite differences would take seconds"},
}
ALSO_COMPLEX = {**SMALL, "dtypes": (*SMALL["dtypes"], *COMPLEX)}
BIG = 70  # past the block size of LAPACK and the tile of most devices


def adjoint(x: Any) -> Any:
    return np.conj(np.swapaxes(x, -1, -2))


def matrices(*shape: int, symmetric: bool = False, rank: int | None = None, tied: bool = False) -> Any:
    """Singular values spread evenly from 0.5 to 2, or `tied` in two groups; symmetric ones are positive definite."""

    def source(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        *batch, rows, columns = shape
        count = min(rows, columns) if rank is None else rank
        left, right = (np.linalg.qr(random.normal(size=(*batch, size, count)))[0] for size in (rows, columns))
        spectrum = np.linspace(2, 0.5, count)
        values = left * (np.ceil(spectrum) if tied else spectrum) @ adjoint(left if symmetric else right)
        imaginary = random.normal(size=shape) * 0.1 / np.sqrt(max(rows, columns, 1)) * (rank is None and not tied)
        values = values + 1j * imaginary
        return (values + adjoint(values)) / 2 if symmetric else values

    return tensor(*shape, domain=drawn(source))


def triangles(*shape: int, upper: bool | None = None) -> Any:
    """Either triangle is well conditioned. Unless one is named, the other is there to be ignored."""

    def source(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        both = random.uniform(-1, 1, shape) / max(shape[-1], 1) + np.eye(shape[-1]) * random.uniform(1, 2, shape)
        return both if upper is None else triangle(both, upper)

    return tensor(*shape, domain=drawn(source))


def dense(*shape: int) -> Any:
    """A normwise budget says nothing at NaN and infinities, so these take no style."""
    return tensor(
        *shape, domain=drawn(lambda random, shape: random.normal(size=shape) + 1j * random.normal(size=shape))
    )


def squares(**kind: Any) -> dict[str, Any]:
    return {
        "": lambda n=4: matrices(n, n, **kind),
        "batched": lambda: matrices(2, 2, 3, 3, **kind),
        "big": lambda: matrices(BIG, BIG, **kind),
    }


def systems(make: Any) -> dict[str, Any]:
    def system(left: tuple[int, ...], right: tuple[int, ...], n: int, k: int) -> Any:
        return make(*left, n, n), dense(*right, n, k)

    return {
        "": lambda n=4, k=3: system((), (), n, k),
        "broadcast": lambda: system((2, 1), (1, 2), 3, 2),
        "big": lambda: system((), (), BIG, 5),
    }


def triangle(x: Any, upper: bool) -> Any:
    return np.triu(x) if upper else np.tril(x)


def svdvals(x: Any) -> Any:
    return opaque(lambda a: np.linalg.svd(a, compute_uv=False), x)


def solve(x: Any, y: Any) -> Any:
    return opaque(np.linalg.solve, x, y)


def triangular_solve(x: Any, y: Any, upper: bool = True, transpose: bool = False, unitriangular: bool = False) -> Any:
    x = np.where(np.eye(x.shape[-1], dtype=bool) & unitriangular, 1, triangle(x, upper))
    return solve(np.swapaxes(x, -1, -2) if transpose else x, y)


def from_cholesky(factor: Any, upper: bool) -> Any:
    factor = triangle(factor, upper)
    return adjoint(factor) @ factor if upper else factor @ adjoint(factor)


def permutation(pivots: np.ndarray, size: int) -> np.ndarray:
    """The matrices P of `x = P L U`, from LAPACK's row swaps."""
    rows = np.broadcast_to(np.arange(size), (*pivots.shape[:-1], size)).copy()
    for *batch, i in np.ndindex(pivots.shape):
        pair = [i, pivots[(*batch, i)] - 1]
        rows[(*batch, pair)] = rows[(*batch, pair[::-1])]
    return np.swapaxes(np.eye(size)[rows], -1, -2)


def lu_unpack(lu: Any, pivots: np.ndarray) -> Any:
    rows, count = lu.shape[-2], min(lu.shape[-2:])
    lower = np.where(np.eye(rows, count, dtype=bool), 1, np.tril(lu[..., :count], -1))
    return permutation(pivots, rows), lower, np.triu(lu[..., :count, :])


def lu_solve(b: Any, lu: Any, pivots: np.ndarray, trans: str = "N") -> Any:
    p, lower, upper = lu_unpack(lu, pivots)
    x = p @ lower @ upper
    return solve(x.T if trans == "T" else x, b)


def swaps(*shape: int) -> Any:
    """LAPACK's pivots: row i changes place with a row that is not above it, counted from one."""
    return tensor(
        *shape, domain=drawn(lambda random, shape: random.integers(np.arange(shape[-1]), shape[-1], shape) + 1, "int32")
    )


def slogdet(x: Any) -> Any:
    return np.stack([constant(np.linalg.slogdet(plain(x))[0]), opaque(lambda a: np.linalg.slogdet(a)[1], x)])


def matrix_exp(x: Any) -> Any:
    """Taylor's series, which converges well at a norm of two."""
    return opaque(lambda a: reduce(lambda y, n: np.eye(a.shape[-1]) + a @ y / n, range(26, 0, -1), np.zeros_like(a)), x)


def lstsq(x: Any, y: Any, driver: str) -> Any:
    """The solution, the squared residuals, the rank and the singular values."""
    solution = opaque(lambda a, b: np.linalg.pinv(a) @ b, x, y)
    return solution, np.sum((x @ solution - y) ** 2, -2), np.int32(x.shape[-1]), svdvals(x)


def matrix_rank(x: Any, tol: float = 1e-3, hermitian: bool = False) -> Any:
    return np.asarray(np.linalg.matrix_rank(plain(x), tol), np.int64)


op(
    "linalg.inv",
    lambda x: opaque(np.linalg.inv, x),
    squares(),
    kernel="inverse",
    **{**SMALL, "dtypes": (*FLOATS, *COMPLEX)},
)
op("linalg.det", lambda x: opaque(np.linalg.det, x), squares(), kernel="determinant", **ALSO_COMPLEX)
op("linalg.slogdet", slogdet, squares(), **SMALL)
op(
    "linalg.matrix_power",
    lambda x, n: opaque(lambda a: np.linalg.matrix_power(a, n), x),
    {"": lambda size=4: call(matrices(size, size), n=3), "batched": lambda: call(matrices(2, 3, 3), n=3)},
    attrs={"n": [0, 1, 2, 6, -1, -3]},
    **SMALL,
)
PADE = {"upstream:subnormal": "it is divided by coefficients of up to 1e16 on the way, as in any Padé approximation"}
op("linalg.matrix_exp", matrix_exp, squares(), kernel="matmul", **SMALL | {"without": SMALL["without"] | PADE})
op(
    "linalg.pinv",
    lambda x: opaque(np.linalg.pinv, x),
    {"": lambda m=5, n=3: matrices(m, n), "wide": lambda: matrices(2, 2, 4)},
    kernel="svd",
    **SMALL,
)
op(
    "linalg.matrix_rank",
    matrix_rank,
    {
        "": lambda m=3, n=2, rank=2: matrices(m + rank, n + rank, rank=rank),
        "batched": lambda: matrices(3, 4, 4, symmetric=True, rank=2),
        "hermitian": lambda: call(matrices(4, 4, symmetric=True, rank=3), hermitian=True),
    },
    attrs={"tol": [0.5625]},
    grad=False,
    **SMALL,
)

op("linalg.solve", solve, {**systems(matrices), "vector": lambda: (matrices(4, 4), dense(4))}, **ALSO_COMPLEX)
op(
    "linalg.triangular_solve",
    triangular_solve,
    systems(triangles),
    attrs={"upper": [False], "transpose": [True], "unitriangular": [True]},
    **ALSO_COMPLEX,
)
op(
    "linalg.cholesky_solve",
    lambda x, y, upper=False: solve(from_cholesky(y, upper), x),
    {
        "": lambda n=4, k=3, *, upper=False: (dense(n, k), triangles(n, n, upper=upper)),
        "broadcast": lambda *, upper=False: (dense(1, 2, 3, 2), triangles(2, 1, 3, 3, upper=upper)),
        "both-triangles": lambda: (dense(4, 3), triangles(4, 4)),
    },
    attrs={"upper": [True]},
    **SMALL,
)
op(
    "linalg.cholesky_inverse",
    lambda x, upper=False: opaque(np.linalg.inv, x.T @ x if upper else x @ x.T),
    lambda n=4, *, upper=False: triangles(n, n, upper=upper),
    attrs={"upper": [True]},
    kernel="inverse",
    **SMALL,
)
op(
    "linalg.lu_solve",
    lu_solve,
    lambda n=4, k=3: (dense(n, k), triangles(n, n), swaps(n)),
    attrs={"trans": ["T"]},
    **SMALL,
)
op(
    "linalg.lstsq",
    lstsq,
    lambda m=2, n=3, k=2: call(matrices(m + n + 1, n), dense(m + n + 1, k), driver="gelsd"),
    attrs={"driver": ["gelss"]},
    grad=False,
    **SMALL,
)
