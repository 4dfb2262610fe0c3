"""Comparisons, predicates, and logic on Booleans and on bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import (
    COMPLEX,
    EVERY_DTYPE,
    FLOATS,
    INTEGERS,
    NUMBERS,
    among,
    between,
    binary,
    drawn,
    op,
    plain,
    real,
    tensor,
)

ORDERED, BITS = (*NUMBERS, "bool"), (*INTEGERS, "bool")
# Equal pairs are rare among random numbers; and large integers that differ by one are equal as floats.
PAIRS = {
    **binary(),
    "few-values": lambda n=40: (tensor(n, domain=among([0, 1, 2], None)), tensor(n, domain=among([0, 1, 2], None))),
}
NEIGHBOURS = binary(among(range(2**53, 2**53 + 3)), broadcast=False)
TOLERANCES: dict[str, Any] = {"rtol": [0.5], "atol": [1.0], "equal_nan": [True]}


def predicate(api: str, *args: Any, **kwargs: Any) -> None:
    op(api, *args, grad=False, **kwargs)


def isclose(x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    """Where rounding decides it, either answer is right."""
    near = abs(x - y) <= atol + rtol * abs(y)
    unsure = getattr(near, "unsure", False) & np.isfinite(x) & np.isfinite(y) & (plain(x) != plain(y))
    return np.ma.masked_where(unsure, np.isclose(x, y, rtol, atol, equal_nan))


def allclose(*args: Any, **kwargs: Any) -> Any:
    close = isclose(*args, **kwargs)
    return np.ma.masked_where(close.filled(True).all() != close.filled(False).all(), np.all(close.data))


def alike(n: int = 37, *, _apart: float = 0.0) -> Any:
    """Two tensors that differ in their last element alone."""
    ramp = np.arange(n) % 50 + 1.0
    return tuple(tensor(n, domain=drawn(lambda *_, by=by: ramp + by * (np.arange(n) == n - 1))) for by in (0, _apart))


def right_shift(x: np.ndarray, y: np.ndarray, is_arithmetic: bool = True) -> np.ndarray:
    unsigned = f"u{x.itemsize}"
    return x >> y if is_arithmetic else (x.astype(unsigned) >> y.astype(unsigned)).astype(x.dtype)


for _api, _truth in {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less_than": np.less,
    "less_equal": np.less_equal,
    "greater_than": np.greater,
    "greater_equal": np.greater_equal,
}.items():
    predicate(_api, _truth, PAIRS, dtypes=ORDERED)
    predicate(_api, _truth, NEIGHBOURS, dtypes=["int64"], name=f"{_api}.neighbours", ranks=(1, 1), largest=64)

predicate(
    "isclose",
    isclose,
    {**binary(broadcast=False), "alike": alike},
    attrs=[*({k: v[0]} for k, v in TOLERANCES.items()), {"_apart": 2.0**-14}],
)
predicate("allclose", allclose, {"": alike, "any": binary()[""]}, attrs={**TOLERANCES, "_apart": [2.0**-14, 0.5]})
predicate(
    "equal_all",
    lambda x, y: np.bool_(np.array_equal(x, y)),
    {"": alike, "other-shape": lambda n=3: (tensor(n, 2), tensor(n + 1))},
    attrs={"_apart": [1.0]},
    dtypes=("float32", "float64", "int32", "int64"),
)
predicate(
    "isin",
    lambda x, test_x, invert=False: np.isin(x, test_x, invert=invert),
    lambda m=4, n=5, k=6: (tensor(m, n, domain=among(range(9), None)), tensor(k, domain=among(range(9), None))),
    attrs={"invert": [True]},
    dtypes=(*FLOATS, "int32", "int64"),
    kernel=["equal", "argsort"],
    largest=1025,
)

predicate("isnan", np.isnan, dtypes=(*FLOATS, "int32", "int64"))
predicate("isinf", np.isinf, dtypes=NUMBERS)
predicate("isfinite", np.isfinite, dtypes=(*FLOATS, "int32", "int64"))
predicate("isposinf", np.isposinf, kernel="isinf")
predicate("isneginf", np.isneginf, kernel="isinf")
predicate("signbit", np.signbit, dtypes=NUMBERS, kernel="copysign", without={"nan": "a NaN's sign is not specified"})
predicate(
    "isreal",
    np.isreal,
    lambda n=12: tensor(n, domain=among([1, 0, 2j, 1 - 1j], None)),
    dtypes=COMPLEX,
    kernel="equal",
)

predicate("logical_and", np.logical_and, binary(), dtypes=EVERY_DTYPE)
predicate("logical_or", np.logical_or, binary(), dtypes=EVERY_DTYPE)
predicate("logical_xor", np.logical_xor, binary(), dtypes=EVERY_DTYPE)
predicate("logical_not", np.logical_not, dtypes=EVERY_DTYPE)
op("bitwise_and", np.bitwise_and, binary(), dtypes=BITS)
op("bitwise_or", np.bitwise_or, binary(), dtypes=BITS)
op("bitwise_xor", np.bitwise_xor, binary(), dtypes=BITS)
op("bitwise_not", np.invert, dtypes=BITS)
op("bitwise_invert", np.invert, dtypes=BITS, kernel="bitwise_not")

SHIFTED: dict[str, Any] = {"attrs": {"is_arithmetic": [False]}, "dtypes": INTEGERS}
op("bitwise_left_shift", lambda x, y, is_arithmetic=True: x << y, binary(real, between(0, 7)), **SHIFTED)
op("bitwise_right_shift", right_shift, binary(real, between(0, 7)), **SHIFTED)
