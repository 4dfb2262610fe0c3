"""Rules for the tensors of a listed call whose valid values depend on its other arguments."""

from __future__ import annotations

from parity.cases.calls.rules import detection, experts, graphs, indexing, language_models
from parity.cases.calls.rules.base import Domains, Named

_RULES = {**indexing.RULES, **language_models.RULES, **experts.RULES, **graphs.RULES, **detection.RULES}


def constrained(api: str, named: Named) -> Domains:
    """The domain of each such tensor. None of them takes a gradient."""
    rule = None if api.startswith("sparse.") else _RULES.get(api.rpartition(".")[2])
    return {**indexing.attributes(named), **(rule(named) if rule else {})}
