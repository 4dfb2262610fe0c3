"""Factorizations. Factors whose signs or order are free are judged by what they multiply to.

Their gradients are checked through their squares, which have no free sign.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, drawn, normwise, op, opaque, plain, tensor
from parity.cases.ops.linalg_solvers import (
    ALSO_COMPLEX,
    BIG,
    SMALL,
    adjoint,
    dense,
    lu_unpack,
    matrices,
    squares,
    svdvals,
    swaps,
    triangles,
)

RECTANGLES: dict[str, Any] = {
    "": lambda m=5, n=3: matrices(m, n),
    "wide": lambda: matrices(2, 3, 4),
    "big": lambda: matrices(BIG, BIG - 9),
}


def hermitian(x: Any, UPLO: str = "L") -> Any:
    """The matrix that one triangle stands for. Its gradient is shared between the two."""
    half = np.tril(plain(x)) if UPLO == "L" else adjoint(np.triu(plain(x)))
    x = x + (half + adjoint(np.tril(half, -1)) - plain(x))
    return (x + adjoint(x)) / 2


def cholesky(x: Any, upper: bool = False) -> Any:
    lower = opaque(lambda a: np.linalg.cholesky((a + adjoint(a)) / 2), x)
    return adjoint(lower) if upper else lower


def eigh(x: Any, UPLO: str = "L") -> Any:
    return opaque(np.linalg.eigvalsh, hermitian(x, UPLO)), np.zeros_like(x)


def orthonormal(columns: Any) -> tuple[Any, Any]:
    return adjoint(normwise(columns)) @ normwise(columns), np.eye(columns.shape[-1])


def eigenpairs(x: Any, values: Any, vectors: Any) -> tuple[Any, Any]:
    return normwise(x) @ normwise(vectors), normwise(vectors) * normwise(values)[..., None, :]


def eigh_holds(outputs: Any, x: Any, UPLO: str = "L") -> dict[str, Any]:
    return {"x v = v w": eigenpairs(hermitian(x, UPLO), *outputs), "orthonormal v": orthonormal(outputs[1])}


def eigvals_hold(values: Any, x: Any) -> dict[str, Any]:
    """In any order: each of the true eigenvalues has one beside it."""
    if not x.size:
        return {}
    right = opaque(lambda a: nearest(np.linalg.eigvals(a), np.linalg.eigvals(plain(x))), x)
    return {"eigenvalues": (nearest(plain(values), plain(right)), right)}


def nearest(values: np.ndarray, to: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, np.abs(values[..., None, :] - to[..., None]).argmin(-1), -1)


def eig_holds(outputs: Any, x: Any) -> dict[str, Any]:
    values, vectors = outputs
    lengths = np.sum(abs(normwise(vectors)) ** 2, -2)
    return {**eigvals_hold(values, x), "x v = v w": eigenpairs(x, values, vectors), "unit v": (lengths, 1)}


def svd(x: Any, full_matrices: bool = False) -> Any:
    u, _, vh = np.linalg.svd(plain(x), full_matrices)
    return u, svdvals(x), vh


def svd_holds(outputs: Any, x: Any, full_matrices: bool = False) -> dict[str, Any]:
    u, s, vh = outputs
    count = s.shape[-1]
    product = (normwise(u)[..., :count] * normwise(s)[..., None, :]) @ normwise(vh)[..., :count, :]
    return {"u s vh = x": (product, x), "orthonormal u": orthonormal(u), "orthonormal v": orthonormal(adjoint(vh))}


def low_rank(x: Any, q: int) -> Any:
    u, s, vh = svd(x)
    return u, s, adjoint(vh)


def low_rank_holds(outputs: Any, x: Any, *args: Any) -> dict[str, Any]:
    return svd_holds([*outputs[:2], adjoint(outputs[2])], x)


def tall(m: int = 2, n: int = 2) -> Any:
    return matrices(m + n + 1, n + 1), n + 1


def qr_holds(outputs: Any, x: Any, mode: str = "reduced") -> dict[str, Any]:
    r = outputs if mode == "r" else outputs[1]
    claims: dict[str, Any] = {"triangular r": not np.tril(plain(r), -1).any()}
    if mode == "r":
        return {**claims, "r' r = x' x": (adjoint(normwise(r)) @ normwise(r), adjoint(x) @ x)}
    return {**claims, "q r = x": (normwise(outputs[0]) @ normwise(r), x), "orthonormal q": orthonormal(outputs[0])}


def lu(x: Any) -> Any:
    """Partial pivoting leaves no choice, as no two candidates here are nearly equal."""
    from scipy.linalg import lu_factor

    def factor(a: np.ndarray, part: int) -> np.ndarray:
        factors = [lu_factor(matrix)[part] for matrix in a.reshape(-1, *a.shape[-2:])]
        return np.reshape(factors, a.shape[:-2] + factors[0].shape)

    return opaque(lambda a: factor(a, 0), x), (factor(plain(x), 1) + 1).astype("int32")


def reflections(x: Any, tau: Any) -> Any:
    """The whole square product of the Householder reflections that the columns of `x` stand for."""
    q, places = np.eye(len(x)), np.arange(len(x))
    for i in range(len(tau)):
        v = np.where(places > i, x[:, i], places == i)
        q = q - np.outer(q @ v, tau[i] * v)
    return normwise(q)


def ormqr(x: Any, tau: Any, y: Any, left: bool = True, transpose: bool = False) -> Any:
    q = reflections(x, tau).T if transpose else reflections(x, tau)
    return q @ y if left else y @ q


def reflectors(m: int = 2, n: int = 3) -> Any:
    small = drawn(lambda random, shape: random.uniform(0.1, 0.5, shape))
    return tensor(m + n, n, domain=small), tensor(n, domain=small)


def squared(function: Any) -> Any:
    return lambda x: opaque(lambda a: [factor * factor for factor in function(a)], x)


SYMMETRIC = squares(symmetric=True)
FREE: dict[str, Any] = {"free": True, "grad": False, **ALSO_COMPLEX}
ONE_TRIANGLE: dict[str, Any] = {"attrs": {"UPLO": ["U"]}, **ALSO_COMPLEX}
# With equal values, any basis of their vectors is right, and the values have no slope.
TIED = {"ties": lambda: matrices(5, 5, symmetric=True, tied=True)}
NO_SLOPE: dict[str, Any] = {"without": {**SMALL["without"], "grad/ties/*": "equal values have no slope"}}
HERMITIAN = {**SYMMETRIC, "one-triangle": lambda: triangles(4, 4)}

op("linalg.cholesky", cholesky, SYMMETRIC, attrs={"upper": [True]}, **{**SMALL, "dtypes": FLOATS})
op("linalg.eigh", eigh, HERMITIAN | TIED, free=[1], holds=eigh_holds, **ONE_TRIANGLE | NO_SLOPE)
op("linalg.eigvalsh", lambda x, UPLO="L": eigh(x, UPLO)[0], HERMITIAN, **ONE_TRIANGLE)
op(
    "linalg.eig",
    lambda x: [np.zeros(shape, complex) for shape in (x.shape[:-1], x.shape)],
    squares() | TIED,
    holds=eig_holds,
    **FREE,
)
op("linalg.eigvals", lambda x: np.zeros(x.shape[:-1], complex), squares() | TIED, holds=eigvals_hold, **FREE)
op(
    "linalg.svd",
    svd,
    RECTANGLES | TIED,
    attrs={"full_matrices": [True]},
    free=[0, 2],
    holds=svd_holds,
    **ALSO_COMPLEX | NO_SLOPE,
)
op("linalg.svdvals", svdvals, RECTANGLES, **SMALL)
op(
    "linalg.qr",
    lambda x, mode="reduced": np.linalg.qr(plain(x), mode),
    RECTANGLES,
    attrs={"mode": ["complete", "r"]},
    holds=qr_holds,
    **FREE,
)
for _name, _function, _forms in (
    ("qr", np.linalg.qr, RECTANGLES),
    ("svd", lambda a: np.linalg.svd(a, False), RECTANGLES),
    ("eigh", lambda a: np.linalg.eigh((a + adjoint(a)) / 2), SYMMETRIC),
):
    _run = f"parity.worker.ops.linalg:squared_{_name}"
    op(f"linalg.{_name}", squared(_function), _forms[""], run=_run, name=f"linalg.{_name}.squared", **SMALL)

op("linalg.lu", lu, RECTANGLES, **SMALL)
op(
    "linalg.lu_unpack",
    lu_unpack,
    {"": lambda n=4: (dense(n, n), swaps(n)), "wide": lambda: (dense(2, 3, 5), swaps(2, 3))},
    **SMALL,
)
op(
    "linalg.householder_product",
    lambda x, tau: reflections(x, tau)[:, : x.shape[1]],
    reflectors,
    kernel="matmul",
    **SMALL,
)
op(
    "linalg.ormqr",
    ormqr,
    lambda n=4: (*reflectors(0, n), dense(n, n)),
    attrs={"left": [False], "transpose": [True]},
    kernel="matmul",
    **SMALL,
)

# At full rank, the random projection of these loses nothing.
LOW_RANK: dict[str, Any] = {**SMALL, "free": [0, 2], "grad": False, "kernel": "svd", "modes": ["eager"]}
op("linalg.svd_lowrank", low_rank, tall, holds=low_rank_holds, **LOW_RANK)
op(
    "linalg.pca_lowrank",
    lambda x, q, center: low_rank(x, q),
    lambda m=2, n=2: (*tall(m, n), False),
    holds=low_rank_holds,
    **LOW_RANK,
)
