"""Probability distributions. Their methods are formulas of other ops, so plain values of the parameters are enough."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy import exp, log, log1p

from parity.cases.declare import KILLS_THE_CPU, among, drawn, follows, given, op, special, tensor
from parity.cases.domains import Domain
from parity.judge.distributions import independent

Formula = Callable[..., Any]
_SHARED: dict[str, Any] = {
    "run": "parity.worker.ops.distributions:method",
    "dtypes": ["float32", "float64"],
    "modes": ["eager"],
    "composite": True,
}
_TRIALS, _COUNTS = 7, np.arange(48.0)[:, None]  # no rate here gives a larger count a chance that float64 can hold


def spread(low: float, high: float) -> Domain:
    return drawn(lambda random, shape: random.uniform(low, high, shape))


ANY, POSITIVE, CHANCE, WHOLE = spread(-2, 2), spread(0.75, 4), spread(0.1, 0.9), among(range(_TRIALS + 1), None)
SIMPLEX = drawn(lambda random, shape: random.dirichlet([3] * shape[-1], shape[:-1]))


@dataclass(frozen=True)
class Family:
    """A formula takes the parameters: after the value, or before those of the other distribution."""

    parameters: Sequence[Domain]
    value: Domain
    log_prob: Formula
    entropy: Formula
    kl_divergence: Formula | None = None
    event: tuple[int, ...] = ()  # the last sizes of each tensor


def lgamma(x: Any) -> Any:
    return special.gammaln(x)


def digamma(x: Any) -> Any:
    return special.psi(x)


def normal(x: Any, mean: Any, std: Any) -> Any:
    return -((x - mean) ** 2) / (2 * std**2) - log(std) - log(2 * np.pi) / 2


def normal_entropy(mean: Any, std: Any) -> Any:
    return 0.5 + log(2 * np.pi) / 2 + log(std)


def normal_kl(mean: Any, std: Any, other_mean: Any, other_std: Any) -> Any:
    ratio = (std / other_std) ** 2
    return (ratio + ((mean - other_mean) / other_std) ** 2 - 1 - log(ratio)) / 2


def gamma(x: Any, shape: Any, rate: Any) -> Any:
    return shape * log(rate) + (shape - 1) * log(x) - rate * x - lgamma(shape)


def gamma_entropy(shape: Any, rate: Any) -> Any:
    return shape - log(rate) + lgamma(shape) + (1 - shape) * digamma(shape)


def gamma_kl(a: Any, rate: Any, b: Any, other_rate: Any) -> Any:
    return b * log(rate / other_rate) + lgamma(b) - lgamma(a) + (a - b) * digamma(a) + (other_rate - rate) * a / rate


def log_beta(a: Any) -> Any:
    return lgamma(a).sum(-1) - lgamma(a.sum(-1))


def dirichlet(x: Any, a: Any) -> Any:
    return ((a - 1) * log(x)).sum(-1) - log_beta(a)


def dirichlet_entropy(a: Any) -> Any:
    return log_beta(a) + (a.sum(-1) - a.shape[-1]) * digamma(a.sum(-1)) - ((a - 1) * digamma(a)).sum(-1)


def dirichlet_kl(a: Any, b: Any) -> Any:
    return log_beta(b) - log_beta(a) + ((a - b) * (digamma(a) - digamma(a.sum(-1, keepdims=True)))).sum(-1)


def pair(a: Any, b: Any) -> Any:
    return np.stack([a, b], -1)


def logistic_loss(target: Any, p: Any) -> Any:
    """Paddle keeps a Bernoulli distribution as its log-odds."""
    odds = log(p) - log1p(-p)
    return np.maximum(odds, 0) - odds * target + log(1 + exp(-abs(odds)))


def poisson(k: Any, rate: Any) -> Any:
    return k * log(rate) - rate - lgamma(k + np.ones_like(rate))


def binomial(k: Any, n: Any, p: Any) -> Any:
    return lgamma(n + 1) - lgamma(n - k + 1) - lgamma(k + np.ones_like(n)) + k * log(p) + (n - k) * log(1 - p)


def divergence(own: Any, other: Any = 0, axis: int = 0) -> Any:
    """From the log-probabilities of all outcomes. With no `other`, it is minus the entropy."""
    return (exp(own) * (own - other)).sum(axis)


def log_softmax(x: Any) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - log(exp(shifted).sum(-1, keepdims=True))


def student_scale(df: Any, scale: Any) -> Any:
    return log(scale) + log(df) / 2 + log(np.pi) / 2 + lgamma(df / 2) - lgamma((df + 1) / 2)


def gumbel(x: Any, loc: Any, scale: Any) -> Any:
    return log(exp((loc - x) / scale - exp((loc - x) / scale)) / scale)


_UP_TO_TRIALS, _FIXED_TRIALS = _COUNTS[: _TRIALS + 1], among([_TRIALS], None)
_NO_SLOPE_IN_VALUE = ("Uniform", "Bernoulli", "Geometric", "Poisson", "Binomial", "Categorical")
FAMILIES = {
    "Normal": Family([ANY, POSITIVE], ANY, normal, normal_entropy, normal_kl),
    "LogNormal": Family(
        [ANY, POSITIVE],
        POSITIVE,
        lambda x, mean, std: normal(log(x), mean, std) - log(x),
        lambda mean, std: normal_entropy(mean, std) + mean,
        normal_kl,
    ),
    "Uniform": Family(
        [spread(-4, -2.5), spread(2.5, 4)],
        ANY,
        lambda x, low, high: -log(high - low),
        lambda low, high: log(high - low),
    ),
    "Exponential": Family(
        [POSITIVE],
        POSITIVE,
        lambda x, rate: log(rate) - rate * x,
        lambda rate: 1 - log(rate),
        lambda rate, other: other / rate - log(other / rate) - 1,
    ),
    "Laplace": Family(
        [ANY, POSITIVE],
        ANY,
        lambda x, loc, scale: -log(2 * scale) - abs(x - loc) / scale,
        lambda loc, scale: 1 + log(2 * scale),
        lambda a, s, b, t: (s * exp(-abs(a - b) / s) + abs(a - b)) / t + log(t / s) - 1,
    ),
    "Cauchy": Family(
        [ANY, POSITIVE],
        ANY,
        lambda x, loc, scale: -log1p(((x - loc) / scale) ** 2) - log(np.pi) - log(scale),
        lambda loc, scale: log(4 * np.pi) + log(scale),
        lambda a, s, b, t: log((s + t) ** 2 + (a - b) ** 2) - log(4 * s * t),
    ),
    "Gumbel": Family(
        [spread(-1, 1), POSITIVE], spread(-1, 2), gumbel, lambda loc, scale: log(scale) + 1 + np.euler_gamma
    ),
    "Gamma": Family([POSITIVE, POSITIVE], POSITIVE, gamma, gamma_entropy, gamma_kl),
    "Chi2": Family([POSITIVE], POSITIVE, lambda x, df: gamma(x, df / 2, 0.5), lambda df: gamma_entropy(df / 2, 0.5)),
    "StudentT": Family(
        [POSITIVE, ANY, POSITIVE],
        ANY,
        lambda x, df, loc, scale: -(df + 1) / 2 * log1p(((x - loc) / scale) ** 2 / df) - student_scale(df, scale),
        lambda df, loc, scale: student_scale(df, scale) + (df + 1) / 2 * (digamma((df + 1) / 2) - digamma(df / 2)),
    ),
    "Beta": Family(
        [POSITIVE, POSITIVE],
        CHANCE,
        lambda x, a, b: dirichlet(pair(x, 1 - x), pair(a, b)),
        lambda a, b: dirichlet_entropy(pair(a, b)),
        lambda a, b, c, d: dirichlet_kl(pair(a, b), pair(c, d)),
    ),
    "Dirichlet": Family([POSITIVE], SIMPLEX, dirichlet, dirichlet_entropy, dirichlet_kl, event=(4,)),
    "Bernoulli": Family(
        [CHANCE],
        among([0, 1], None),
        lambda k, p: -logistic_loss(k, p),
        lambda p: logistic_loss(p, p),
        lambda p, q: logistic_loss(p, q) - logistic_loss(p, p),
    ),
    "Geometric": Family(
        [CHANCE],
        WHOLE,
        lambda k, p: log((1 - p) ** k * p),
        lambda p: -((1 - p) * log(1 - p) + p * log(p)) / p,
        lambda p, q: log(p / q) + (1 - p) / p * log((1 - p) / (1 - q)),
    ),
    "Poisson": Family(
        [POSITIVE],
        WHOLE,
        poisson,
        lambda rate: -divergence(poisson(_COUNTS, rate)),
        lambda rate, other: divergence(poisson(_COUNTS, rate), poisson(_COUNTS, other)),
    ),
    "Binomial": Family(
        [_FIXED_TRIALS, CHANCE],
        WHOLE,
        binomial,
        lambda n, p: -divergence(binomial(_UP_TO_TRIALS, n, p)),
        lambda n, p, m, q: divergence(binomial(_UP_TO_TRIALS, n, p), binomial(_UP_TO_TRIALS, m, q)),
    ),
    # As Paddle documents it, `log_prob` takes the parameter for weights, and the other methods take it for logits.
    "Categorical": Family(
        [POSITIVE],
        among(range(4)),
        lambda k, weights: log(np.take_along_axis(weights / weights.sum(-1, keepdims=True), k, -1)),
        lambda logits: -divergence(log_softmax(logits), axis=-1),
        lambda logits, other: divergence(log_softmax(logits), log_softmax(other), -1)[..., None],
        event=(4,),
    ),
}


def evaluated(name: str, method: str, parameters: list[Any], *arguments: Any) -> Any:
    if method == "kl_divergence":
        parameters, arguments = parameters + arguments[0], ()
    return getattr(FAMILIES[name], "log_prob" if method == "log_pmf" else method)(*arguments, *parameters)


def called(name: str, method: str, n: int = 19) -> Any:
    family = FAMILIES[name]

    def parameters() -> list[Any]:
        return [tensor(n, *family.event, domain=parameter) for parameter in family.parameters]

    value = tensor(n, *family.event, domain=family.value, grad=name not in _NO_SLOPE_IN_VALUE)
    arguments: dict[str, list[Any]] = {"log_prob": [value], "entropy": [], "kl_divergence": [parameters()]}
    return name, "log_pmf" if (name, method) == ("Geometric", "log_prob") else method, parameters(), *arguments[method]


def declare(name: str, forms: dict[str, Any]) -> None:
    """A sum over counts is placed by its `lgamma` alone, since `arange` makes its bounds on the CPU."""
    api = f"distribution.{name}"
    kernel = [api, "lgamma"] if name in ("Poisson", "Binomial", "kl_divergence") else api
    op(api, evaluated, forms, kernel=kernel, largest=129, only_at_full={"frozen:?": KILLS_THE_CPU}, **_SHARED)


for _name in FAMILIES:
    # The first form gets every sample, and each gradient of Bernoulli's `log_prob` costs a process.
    _methods = ("entropy", "log_prob") if _name == "Bernoulli" else ("log_prob", "entropy")
    declare(_name, {method: partial(called, _name, method) for method in _methods})
declare(
    "kl_divergence",
    {family: partial(called, family, "kl_divergence") for family in FAMILIES if FAMILIES[family].kl_divergence},
)

# For each family: some parameters, and the distribution function that goes with them.
DRAWS: dict[str, tuple[list[Any], Formula]] = {
    "Normal": ([1, 2], lambda x: special.ndtr((x - 1) / 2)),
    "LogNormal": ([1, 0.5], lambda x: special.ndtr((log(np.maximum(x, 0)) - 1) / 0.5)),
    "Uniform": ([-1, 3], lambda x: np.clip((x + 1) / 4, 0, 1)),
    "Exponential": ([2], lambda x: -np.expm1(-2 * np.maximum(x, 0))),
    "Laplace": ([1, 2], lambda x: 0.5 - np.sign(x - 1) * np.expm1(-abs(x - 1) / 2) / 2),
    "Cauchy": ([1, 2], lambda x: 0.5 + np.arctan((x - 1) / 2) / np.pi),
    "Gumbel": ([1, 2], lambda x: exp(-exp((1 - x) / 2))),
    "Gamma": ([0.75, 2], lambda x: special.gammainc(0.75, 2 * np.maximum(x, 0))),
    "Chi2": ([5], lambda x: special.chdtr(5, np.maximum(x, 0))),
    "StudentT": ([3, 1, 2], lambda x: special.stdtr(3, (x - 1) / 2)),
    "Beta": ([2, 0.75], lambda x: special.betainc(2, 0.75, np.clip(x, 0, 1))),
    "Bernoulli": ([0.25], lambda k: np.select([k < 0, k < 1], [0, 0.75], 1)),
    "Geometric": ([0.25], lambda k: 1 - 0.75 ** np.maximum(np.floor(k) + 1, 0)),
    "Poisson": ([3], lambda k: np.where(k < 0, 0, special.pdtr(np.floor(k), 3))),
    "Binomial": ([7, 0.25], lambda k: np.where(k < 0, 0, special.bdtr(np.minimum(np.floor(k), 7), 7, 0.25))),
    "Categorical": ([log([1, 4, 2, 1])], lambda k: np.select([k < i for i in range(4)], [0, 1 / 8, 5 / 8, 7 / 8], 1)),
}


def drawing(name: str) -> Any:
    return name, "sample", [given([parameter, parameter]) for parameter in DRAWS[name][0]], [4096]


op(
    "distribution.Distribution",
    lambda name, _, parameters, shape: np.zeros((*shape, 2), "int64" if name == "Categorical" else float),
    {"" if name == "Normal" else name: partial(drawing, name) for name in DRAWS},
    name="distribution.sample",
    random=True,
    holds=lambda out, name, *_: {"distribution": follows(out, DRAWS[name][1]), "independence": independent(out)},
    **_SHARED,
)
