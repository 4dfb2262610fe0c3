"""The rules by which other suites compare a result with a reference in the same dtype."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Exact = Callable[[], np.ndarray | None]  # the reference's result in float64, computed only if a rule asks
Tolerance = tuple[float, float]  # rtol, atol


@dataclass(frozen=True)
class Close:
    """`|got - reference| <= atol + rtol * |reference|`, with NaN equal to NaN."""

    by_dtype: Mapping[str, Tolerance]
    otherwise: Tolerance

    def __call__(self, got: np.ndarray, reference: np.ndarray, exact: Exact) -> bool:
        rtol, atol = self.by_dtype.get(reference.dtype.name, self.otherwise)
        if not rtol:
            return np.array_equal(got, reference)
        return bool(np.allclose(_wide(got), _wide(reference), rtol, atol, equal_nan=True))


def dynamo(got: np.ndarray, reference: np.ndarray, exact: Exact, tol: float = 1e-4) -> bool:
    """`torch._dynamo.utils.same`: close to the reference, or not much further than it is from float64."""
    if Close({}, (tol, tol))(got, reference, exact):
        return True
    truth = exact()
    if truth is None or truth.dtype != np.float64 or truth.shape != got.shape:
        return False
    error, own = (np.sqrt(np.mean((_wide(answer) - truth) ** 2)) for answer in (got, reference))
    return bool(error <= (3 if got.itemsize == 2 or got.size < 1000 else 2) * own + tol / 10)


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


_TORCH = {"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": (1.3e-6, 1e-5), "complex64": (1.3e-6, 1e-5)}

PEERS: dict[str, Callable[[np.ndarray, np.ndarray, Exact], bool]] = {
    "1e-2": Close({}, (1e-2, 1e-2)),
    "by dtype": Close({"float32": (1e-5, 1e-5), "float16": (5e-2, 5e-2), "bfloat16": (1e-1, 1e-1)}, (1e-2, 1e-2)),
    "assert_close": Close({**_TORCH, "float64": (1e-7, 1e-7), "complex128": (1e-7, 1e-7)}, (0, 0)),
    "dynamo": dynamo,
}


def accepts(rule: str, got: np.ndarray, reference: np.ndarray, exact: Exact) -> bool:
    with np.errstate(all="ignore"):
        return got.shape == reference.shape and got.dtype == reference.dtype and PEERS[rule](got, reference, exact)
