"""Samplers. Devices draw different numbers, so each is judged by its distribution, and by repeating under a seed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parity.cases.declare import FLOATS, among, call, drawn, follows, op, plain, special, tensor
from parity.judge.distributions import has_unit_variance, independent

WORKER = "parity.worker.ops.draws"
WIDE, INDICES = ("float32", "float64"), ("int64", "int32")
Claims = dict[str, Any]
zeros = drawn(lambda random, shape: np.zeros(shape))


def blank(rows: int = 32, columns: int = 128) -> Any:
    """A tensor that gives only its shape and dtype."""
    return tensor(rows, columns, domain=zeros)


def parameters(*values: float) -> Callable[..., Any]:
    """A tensor of so few distinct values that the draws for each can be judged together."""
    return lambda rows=32, columns=256: tensor(rows, columns, domain=among(values, None))


def within(out: Any, low: float, high: float) -> Any:
    """The ends may have been rounded to the dtype."""
    return np.clip(plain(out), low, high), out


def distributed(out: Any, cdf: Callable[[Any], Any]) -> Claims:
    return {"distribution": follows(out, cdf), "independence": independent(out)}


def each_distributed(out: Any, by: Any, cdf: Callable[[Any, float], Any]) -> Claims:
    """`cdf` takes a value and the element of `by` that it was drawn for."""
    by_parameter = {p: distributed(out[plain(by) == p], partial(_given, cdf, p)) for p in np.unique(plain(by))}
    return {f"{name} at {p:.3g}": claim for p, claims in by_parameter.items() for name, claim in claims.items()}


def _given(cdf: Callable[[Any, float], Any], parameter: float, values: Any) -> Any:
    return cdf(values, parameter)


def uniform(out: Any, min: float = 0.0, max: float = 1.0) -> Claims:
    return {"range": within(out, min, max), **distributed(out, lambda v: np.clip((v - min) / (max - min), 0, 1))}


def normal(out: Any, mean: float = 0.0, std: float = 1.0) -> Claims:
    variance = has_unit_variance((plain(out) - mean) / std)
    return {"variance": variance, **distributed(out, lambda v: special.ndtr((v - mean) / std))}


def truncated_normal(out: Any, mean: float = 0.0, std: float = 1.0) -> Claims:
    """Cut at two deviations, which `a` and `b` must say in later versions of Paddle unless the mean is 0."""
    tail = special.ndtr(-2)
    claims = distributed(out, lambda v: np.clip((special.ndtr((v - mean) / std) - tail) / (1 - 2 * tail), 0, 1))
    return {"range": within(out, mean - 2 * std, mean + 2 * std), **claims}


def log_normal(out: Any, mean: float = 1.0, std: float = 2.0) -> Claims:
    return distributed(out, lambda v: special.ndtr((np.log(np.maximum(v, 0)) - mean) / std))


def exponential(out: Any, lam: float = 1.0) -> Claims:
    return {"range": plain(out) >= 0, **distributed(out, lambda v: -np.expm1(-lam * np.maximum(v, 0)))}


def cauchy(out: Any, loc: float = 0, scale: float = 1) -> Claims:
    return distributed(out, lambda v: 0.5 + np.arctan((v - loc) / scale) / np.pi)


def whole(out: Any, low: int = 0, high: int = 10) -> Claims:
    claims = distributed(out, lambda v: np.clip((np.floor(v) + 1 - low) / (high - low), 0, 1))
    return {"range": np.isin(plain(out), np.arange(low, high)), **claims}


def coin(v: Any, p: float) -> Any:
    return np.where(v < 0, 0.0, np.where(v < 1, 1 - p, 1.0))


def bernoulli(out: Any, x: Any) -> Claims:
    certain = np.isin(plain(x), (0, 1))
    claims = {"0 or 1": np.isin(plain(out), (0, 1)), "certainty": plain(out)[certain] == plain(x)[certain]}
    return claims | each_distributed(out, x, coin)


def counts(out: Any, by: Any, cdf: Callable[[Any, float], Any]) -> Claims:
    claims = each_distributed(out, by, lambda v, p: np.where(v < 0, 0.0, cdf(np.floor(np.maximum(v, 0)), p)))
    return {"whole": plain(out) == np.abs(np.rint(plain(out))), **claims}


def permutation(out: Any, like: Any) -> Claims:
    """A shuffle's ascents are (n - 1) / 2 on average; those of disjoint pairs are fair coins."""
    order = plain(out)
    pairs = order[: order.size // 2 * 2].reshape(-1, 2)
    ascents = follows((pairs[:, 0] < pairs[:, 1]).astype(int), lambda v: coin(v, 0.5))
    mixed = follows(order[: order.size // 2].astype(int), lambda v: np.clip((np.floor(v) + 1) / order.size, 0, 1))
    return {"each once": np.sort(order) == np.arange(order.size), "ascents": ascents, "mixing": mixed}


WEIGHTS = np.array([2.0, 0.0, 0.5, 4.0, 1.0, 0.0, 0.5])


def multinomial(out: Any, x: Any, num_samples: int, replacement: bool = False) -> Claims:
    """Without replacement, only each row's first draw follows the weights."""
    below = np.cumsum([0, *WEIGHTS]) / WEIGHTS.sum()
    claims = distributed(out if replacement else out[..., 0], lambda v: below[np.clip(v + 1, 0, 7).astype(int)])
    distinct = replacement or np.diff(np.sort(out), axis=-1) > 0
    return {"possible": np.isin(out, np.flatnonzero(WEIGHTS)), "distinct": distinct, **claims}


def weighted(rows: int = 4096) -> call:
    return call(tensor(rows, 7, domain=drawn(lambda random, shape: np.broadcast_to(WEIGHTS, shape))), num_samples=3)


def sampler(api: str, kernel: Any, holds: Callable[..., Claims], inputs: Any = blank, **more: Any) -> None:
    """Its result has the shape and dtype of its first tensor."""
    if api.endswith("_"):
        more |= {"mutates": True, "modes": ("eager",)}  # Paddle offers these only in eager mode
    op(api, lambda x, *_, **__: x, inputs, kernel=kernel, holds=holds, random=True, **more)


def filling(api: str, kernel: Any, claims: Callable[..., Claims], **more: Any) -> None:
    """One whose tensor gives only the shape and dtype."""
    sampler(api, kernel, lambda out, x, **attrs: claims(out, **attrs), **more)


FIXED_SHAPE = {"dynamic:*": "its shape is an attribute, which a graph fixes"}


def creating(api: str, kernel: str, claims: Callable[..., Claims], usual: Any = None, **more: Any) -> None:
    """One that takes a shape and a dtype."""
    forms: dict[str, Any] = {"": lambda rows=32, columns=128: call(api, blank(rows, columns), **usual or {})}
    if api == "randn":  # enough to show a deviation that is one part in a hundred off
        forms["many"] = lambda: call(api, blank(512, 1024))
    holds = lambda out, api, x, **attrs: claims(out, **attrs)  # noqa: E731
    more |= {"run": f"{WORKER}:shaped_like", "without": {**FIXED_SHAPE, **more.get("without", {})}}
    op(api, lambda api, x, **_: x, forms, kernel=kernel, holds=holds, random=True, **more)


RANGES = [{"min": -3.0, "max": 5.0}, {"min": 0.25, "max": 0.5}]
NORMALS = [{"mean": 1.5, "std": 0.5}, {"mean": -2.0, "std": 3.0}]
WHOLES = {"low": [-7, 8], "high": [1000]}

creating("rand", "uniform", uniform)
creating("uniform", "uniform", uniform, {"min": -1.0, "max": 1.0}, attrs=RANGES)
creating("randn", "gaussian", normal)
creating("standard_normal", "gaussian", normal)
creating("randint", "randint", whole, {"low": 0, "high": 10}, attrs=WHOLES, dtypes=INDICES)
filling("rand_like", "uniform", uniform)
filling("randn_like", "gaussian", normal)
filling(
    "randint_like",
    "randint",
    whole,
    inputs=lambda rows=32, columns=128: call(blank(rows, columns), high=10),
    attrs={"low": [-7, 8]},
    dtypes=(*WIDE, *INDICES),
)
filling(
    "Tensor.uniform_",
    "uniform_inplace",
    uniform,
    attrs=RANGES,
    inputs=lambda rows=32, columns=128: call(blank(rows, columns), min=-1.0, max=1.0),
)
filling("Tensor.exponential_", "exponential", exponential, attrs={"lam": [0.25, 3.0]})
filling(
    "Tensor.random_",
    "random",
    lambda out, from_=0, to=10: whole(out, from_, to),
    attrs={"from_": [-7]},
    inputs=lambda rows=32, columns=128: call(blank(rows, columns), to=10),
    dtypes=(*WIDE, *INDICES),
)
# As Paddle's own example shows, these are not rounded up to whole numbers.
filling(
    "geometric_",
    "uniform_inplace",
    lambda out, probs: exponential(out, -np.log1p(-probs)),
    inputs=lambda rows=32, columns=128: call(blank(rows, columns), probs=0.25),
    dtypes=WIDE,
)
filling("normal_", "gaussian_inplace", normal, attrs=NORMALS)
filling("log_normal_", "gaussian_inplace", log_normal, attrs=NORMALS[:1], dtypes=WIDE)
filling("cauchy_", "gaussian_inplace", cauchy, attrs=[{"loc": 1.0, "scale": 2.0}], dtypes=WIDE)
filling(
    "bernoulli_",
    "uniform_inplace",
    lambda out, p=0.5: distributed(out, lambda v: coin(v, p)),
    attrs={"p": [0.125]},
    dtypes=WIDE,
)
filling(
    "nn.initializer.TruncatedNormal",
    "truncated_gaussian_random",
    truncated_normal,
    dtypes=WIDE,
    modes=("eager",),
    run=f"{WORKER}:truncated_normal",
    name="truncated_gaussian_random",
)

for api, claims in {"normal": normal, "log_normal": log_normal}.items():
    op(
        api,
        lambda shape, **_: np.zeros(shape, np.float32),
        lambda n=4096: call(shape=[n]),
        attrs=NORMALS,
        kernel="gaussian",
        dtypes=("float32",),
        random=True,
        holds=lambda out, shape, claims=claims, **attrs: claims(out, **attrs),
    )

sampler(
    "normal",
    "gaussian",
    lambda out, mean, std: each_distributed(out, mean, lambda v, m: special.ndtr((v - m) / std)),
    lambda rows=32, columns=256: (parameters(-2.0, 0.5)(rows, columns), 1.5),
    name="normal.tensor",
    dtypes=WIDE,
)
sampler("bernoulli", "bernoulli", bernoulli, parameters(0.0, 0.125, 0.75, 1.0))
sampler("poisson", "poisson", lambda out, x: counts(out, x, special.pdtr), parameters(0.5, 4.0, 30.0))
sampler(
    "standard_gamma",
    "standard_gamma",
    lambda out, x: each_distributed(out, x, lambda v, a: special.gammainc(a, np.maximum(v, 0))),
    parameters(0.5, 1.0, 6.0),
)
op(
    "binomial",
    lambda count, prob: np.zeros(count.shape, np.int64),
    lambda rows=32, columns=256: (parameters(40.0)(rows, columns), parameters(0.125, 0.5, 0.875)(rows, columns)),
    holds=lambda out, count, prob: counts(out, prob, lambda k, p: special.bdtr(np.minimum(k, 40), 40, p)),
    random=True,
    dtypes=WIDE,
)
sampler(
    "randperm",
    "randperm",
    permutation,
    lambda n=4096: tensor(n, domain=zeros),
    run=f"{WORKER}:permutation",
    without=FIXED_SHAPE,
    dtypes=(*INDICES, *WIDE),
)
op(
    "multinomial",
    lambda x, num_samples, **_: np.zeros((len(x), num_samples), np.int64),
    weighted,
    attrs={"replacement": [True], "num_samples": [1, 5]},
    holds=multinomial,
    random=True,
    dtypes=FLOATS,
    largest=1 << 13,
)
for _api, _kernel in (
    ("poisson", "poisson"),
    ("Tensor.normal_", "gaussian_inplace"),
    ("Tensor.uniform_", "uniform_inplace"),
):
    op(
        _api,
        lambda api, x, upstream: upstream + 0,
        lambda rows=6, columns=11, *, _api=_api: (_api, parameters(0.5, 4.0)(rows, columns), tensor(rows, columns)),
        name=f"{_kernel}.backward",
        kernel=f"{_kernel}_grad",
        run=f"{WORKER}:gradient_beside_a_draw",
        grad=False,
        modes=["eager"],
    )
