"""Whether random draws follow a distribution. A sound generator fails each test less than once in a billion."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parity.judge.arithmetic import working
from parity.judge.tracked import Tracked, plain

FALSE_ALARM = 1e-9


def follows(draws: Any, cdf: Callable[[np.ndarray], Any]) -> bool:
    """The Dvoretzky–Kiefer–Wolfowitz test, for independent draws, whole or real, with the distribution `cdf`."""
    values = np.sort(np.ravel(plain(draws)).astype(np.float64))
    if not values.size:
        return True
    # A float stands for all that rounds to it, and a whole number for itself.
    slack = working().storage.spacing(values) if isinstance(draws, Tracked) else 0.5
    ranks = np.arange(1, values.size + 1) / values.size
    gap = max(np.max(ranks - cdf(values + slack)), np.max(cdf(values - slack) - (ranks - 1 / values.size)))
    return bool(gap <= np.sqrt(np.log(2 / FALSE_ALARM) / (2 * values.size)))


def independent(draws: Any) -> bool:
    """Whether neighbours, and elements half the array apart, rise and fall together as often as not (Hoeffding)."""
    values = np.ravel(plain(draws)).astype(np.float64)
    fours = values[: values.size // 4 * 4]
    agreements = (
        np.sign(a - c) * np.sign(b - d) for a, b, c, d in (fours.reshape(-1, 4).T, fours.reshape(4, -1)[[0, 2, 1, 3]])
    )
    return all(
        agreement.sum() ** 2 <= 2 * np.count_nonzero(agreement) * np.log(4 / FALSE_ALARM) for agreement in agreements
    )


def has_unit_variance(normals: Any) -> bool:
    """The Laurent–Massart bounds on a sum of squares, which see a wrong scale long before `follows` does."""
    values, surprise = plain(normals), np.log(2 / FALSE_ALARM)
    reach = 2 * np.sqrt(values.size * surprise) + 2 * surprise
    return bool(abs(np.sum(values * values) - values.size) <= reach)
