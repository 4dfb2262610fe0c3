"""What the rules share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parity.cases.calls.syntax import Listed
from parity.cases.domains import Domain, drawn

Named = Mapping[str, Any]  # a call's arguments, by the names of the API's parameters
Domains = Mapping[Listed, Domain]
Rule = Callable[[Named], Domains]


def just(values: Any) -> Domain:
    return drawn(lambda random, shape: np.resize(values, shape))


def shared_out(total: int, parts: int) -> np.ndarray:
    """Counts that add up to `total`, as evenly as they can."""
    return np.bincount(np.arange(total) % parts, minlength=parts)


def of_tensors(named: Named, **domains: Domain) -> Domains:
    """By parameter, for those that the call gives a tensor."""
    return {named[name]: domain for name, domain in domains.items() if isinstance(named.get(name), Listed)}
