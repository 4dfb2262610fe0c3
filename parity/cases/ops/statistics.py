"""Medians, quantiles, counts and covariances."""

from __future__ import annotations

from typing import Any

import numpy as np

from parity.cases.declare import (
    FLOATS,
    among,
    between,
    call,
    drawn,
    either,
    indices,
    op,
    picked,
    plain,
    positive,
    tensor,
)
from parity.judge.arithmetic import working
from parity.judge.tracked import Tracked

WIDE = ("float32", "float64")
COUNTED = (*WIDE, "int32", "int64")
few_values = among(range(-3, 4), None)
# Histograms have edges at whole numbers, and these stay clear of them: at an edge, rounding picks the bin.
off_the_edges = drawn(lambda random, shape: random.integers(-5, 5, shape) + random.uniform(0.1, 0.9, shape))


def quantile(
    x: Any, q: Any, axis: Any = None, keepdim: bool = False, interpolation: str = "linear", skip_nan: bool = False
) -> Any:
    if isinstance(q, list):
        return np.stack([quantile(x, fraction, axis, keepdim, interpolation, skip_nan) for fraction in q])
    axes = list(range(x.ndim)) if axis is None else [named % x.ndim for named in np.atleast_1d(axis)]
    kept = [size for i, size in enumerate(x.shape) if i not in axes]
    lanes = np.moveaxis(x, axes, range(-len(axes), 0)).reshape([*kept, -1])
    nans = np.isnan(lanes).sum(-1, keepdims=True)
    place = q * np.maximum(lanes.shape[-1] - 1 - nans, 0)
    if not skip_nan:
        place = np.where(nans, lanes.shape[-1] - 1, place)  # NaN sorts last

    def at(rank: np.ndarray) -> Any:
        return picked(lanes, np.take_along_axis(np.argsort(plain(lanes)), rank.astype(int), -1), -1)

    low, high, share = at(np.floor(place)), at(np.ceil(place)), place % 1
    y = {
        "lower": lambda: low,
        "higher": lambda: high,
        "midpoint": lambda: np.where(share, (low + high) / 2, low),
        "linear": lambda: either(low + share * (high - low), high - (high - low) * (1 - share)),
    }[interpolation]()
    return y.reshape([1 if i in axes else size for i, size in enumerate(x.shape)] if keepdim else kept)


def median(x: Any, mode: str = "avg", **along: Any) -> Any:
    return quantile(x, 0.5, interpolation="midpoint" if mode == "avg" else "lower", **along)


def widened_median(x: Any, **along: Any) -> Any:
    """Paddle documents a float32 result for the mean of the middle two, unless the input is float64."""
    return median(x, **along).astype(working().wide.name)


def unique(x: Any, dtype: str = "int64", **how: Any) -> Any:
    distinct = np.unique(plain(x), **how)
    values, *rest = distinct if isinstance(distinct, tuple) else (distinct,)
    return like(x, values), *(item.ravel().astype(dtype) for item in rest)


def unique_consecutive(
    x: Any, return_inverse: bool = False, return_counts: bool = False, axis: int | None = None, dtype: str = "int64"
) -> Any:
    rows = plain(x).ravel() if axis is None else np.moveaxis(plain(x), axis, 0)
    starts = np.append(True, np.any(rows[1:] != rows[:-1], tuple(range(1, rows.ndim))))
    runs = np.cumsum(starts) - 1
    extras = [runs] * return_inverse + [np.bincount(runs)] * return_counts
    return like(x, np.moveaxis(rows[starts], 0, axis or 0)), *(extra.astype(dtype) for extra in extras)


def like(x: Any, values: np.ndarray) -> Any:
    return Tracked(values) if isinstance(x, Tracked) else values


def tally(bins: np.ndarray, count: int, weights: Any) -> Any:
    """Each bin's weight. A bin out of range is dropped."""
    inside = (bins >= 0) & (bins < count)
    if weights is None:
        return np.bincount(bins[inside], minlength=count)
    totals = np.zeros_like(weights, shape=count)
    np.add.at(totals, bins[inside], weights[inside])
    return totals


def histogram(x: Any, bins: int, min: int, max: int, weight: Any = None, density: bool = False) -> Any:
    x = plain(x)
    if min == max:
        raise ValueError("the range is then that of the data")
    totals = tally(np.where(x == max, bins - 1, (x - min) * bins // (max - min)).astype(int), bins, weight)
    if density:
        totals = Tracked(totals) if weight is None else totals
        totals = totals / totals.sum() / ((max - min) / bins)
    return totals


def histogramdd(x: Any, bins: list[int], ranges: list[float]) -> Any:
    counts, edges = np.histogramdd(plain(x), bins, list(zip(ranges[::2], ranges[1::2], strict=True)))
    return Tracked(counts), edges


def cov(x: Any, rowvar: bool = True, ddof: bool = True, fweights: Any = None, aweights: Any = None) -> Any:
    x = x if rowvar else x.T
    weights = np.ones_like(x[0]) * (1 if fweights is None else fweights) * (1 if aweights is None else aweights)
    total = weights.sum()
    centred = x - ((x * weights).sum(1) / total)[:, None]
    lost = 1 if aweights is None else (weights * aweights).sum() / total
    return (centred * weights) @ centred.T / (total - ddof * lost)


def corrcoef(x: Any, rowvar: bool = True) -> Any:
    c = cov(x, rowvar)
    deviations = np.sqrt(np.diagonal(c))
    return c / deviations[:, None] / deviations


def observations(m: int = 2, n: int = 6, *, _weights: str = "") -> Any:
    weights = {
        "fweights": tensor(n + 3, domain=among([1, 2, 3])),
        "aweights": tensor(n + 3, domain=positive, grad=False),
    }
    return call(tensor(m + 2, n + 3), **{name: weight for name, weight in weights.items() if name[0] in _weights})


MEDIANS: dict[str, Any] = {"ranks": (1, 4), "composite": True}
QUANTILES: dict[str, Any] = {
    "attrs": {
        "q": [0.0, 1.0, [0.25, 0.875]],
        "axis": [0, -1, [0, 2]],
        "keepdim": [True],
        "interpolation": ["lower", "higher", "midpoint"],
    },
    "ranks": (1, 4),
    "dtypes": WIDE,
    "kernel": "argsort",
    "without": {"*inf*": "interpolating from an infinity has no agreed result"},
}
COVARIANCES: dict[str, Any] = {
    "dtypes": WIDE,
    "kernel": "matmul",
    "largest": 129,
    "without": {"*inf*": "the formula decides what is NaN", "huge": "or overflows"},
}
HALVES = {"axis": [0, 1, -1], "keepdim": [True]}
EXTRAS = {"return_inverse": [True], "return_counts": [True], "axis": [0, 1], "dtype": ["int32"]}

op("median", widened_median, attrs=HALVES, kernel=["median", "topk"], **MEDIANS)
op(
    "median",
    median,
    lambda *shape: call(tensor(*shape), mode="min"),
    name="median.min",
    kernel=["median", "topk"],
    **MEDIANS,
)
op(
    "nanmedian",
    lambda x, **along: median(x, skip_nan=True, **along),
    attrs={**HALVES, "axis": [0, -1, [0, 2]]},
    **MEDIANS,
)
op("quantile", quantile, lambda *shape: call(tensor(*shape), q=0.375), **QUANTILES)
op(
    "nanquantile",
    lambda x, **how: quantile(x, skip_nan=True, **how),
    lambda *shape: call(tensor(*shape), q=0.375),
    **QUANTILES,
)

op(
    "unique",
    unique,
    lambda m=9, n=2: tensor(m, n, domain=few_values),
    attrs={"return_index": [True], **EXTRAS},
    dtypes=(*FLOATS, "int32", "int64"),
    grad=False,
    not_on_cpu={"axis=-2/crossed": "the kernel writes outside its memory"},
)
op(
    "unique_consecutive",
    unique_consecutive,
    lambda m=9, n=2: tensor(m, n, domain=among([0, 1], None)),
    attrs=EXTRAS,
    dtypes=COUNTED,
    grad=False,
)
op(
    "bincount",
    lambda x, minlength=0: np.bincount(x, minlength=minlength),
    lambda n=20: tensor(n, domain=between(0, 9)),
    attrs={"minlength": [3, 14]},
    dtypes=["int64", "int32"],
)
op(
    "bincount",
    lambda x, weights: tally(x, x.max() + 1, weights),
    lambda n=20: (tensor(n, domain=indices(6)), tensor(n)),
    dtypes=WIDE,
    name="bincount.weights",
    grad=False,
)
op(
    "histogram",
    histogram,
    lambda n=40, *, _weighted=False: call(
        tensor(n, domain=off_the_edges),
        bins=8,
        min=-4,
        max=4,
        **{"weight": tensor(n, domain=positive)} if _weighted else {},
    ),
    attrs={"bins": [1, 4], "density": [True], "_weighted": [True]},
    dtypes=["float32"],
    grad=False,
)
op(
    "histogram",
    histogram,
    lambda n=40: (tensor(n, domain=between(-6, 6)), 4, -4, 4),
    dtypes=COUNTED[2:],
    name="histogram.integers",
    grad=False,
)
op(
    "histogram_bin_edges",
    lambda x, bins: (np.min(x) + (np.max(x) - np.min(x)) * (np.arange(bins + 1) / bins)).astype("float32"),
    lambda n=20: (tensor(n + 2, domain=off_the_edges), 8),
    dtypes=["float32"],
    kernel="linspace",
    modes=["eager"],
    grad=False,
)
op(
    "histogramdd",
    histogramdd,
    lambda n=40: (tensor(n, 2, domain=off_the_edges), [4, 2], [-4.0, 4.0, -2.0, 2.0]),
    dtypes=["float32"],
    kernel="bincount",
    grad=False,
    modes=["eager"],
)

op(
    "linalg.cov",
    cov,
    observations,
    attrs=[{"rowvar": False}, {"ddof": False}, *({"_weights": weights} for weights in ("f", "a", "fa"))],
    **COVARIANCES,
)
op("linalg.corrcoef", corrcoef, observations, attrs={"rowvar": [False]}, **COVARIANCES)
