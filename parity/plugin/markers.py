"""What a `-m` expression says about backends."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import get_close_matches
from itertools import combinations

from parity.errors import UsageError, unknown

_WORD = re.compile(r"[()]|[^\s()]+")
_OPERATORS = ("and", "or", "not", "(", ")")


def named(expression: str) -> list[str]:
    """The markers that it asks for. A negated one names nothing."""
    names, negated, pending = [], [False], False
    for word in _WORD.findall(expression):
        if word == "not":
            pending = not pending
            continue
        if word == "(":
            negated.append(negated[-1] != pending)
        elif word == ")":
            negated = negated[:-1] or [False]
        elif word not in _OPERATORS and negated[-1] == pending:
            names.append(word)
        pending = False
    return list(dict.fromkeys(names))


def require_known(expression: str, known: Collection[str], ours: Sequence[str], only_ours: bool) -> None:
    """pytest takes any word for a marker. In a project with tests of its own, only a near miss of ours is refused."""
    for word in named(expression):
        if (
            word.isidentifier()
            and word not in known
            and (only_ours or get_close_matches(word.lower(), ours, cutoff=0.65))
        ):
            raise UsageError(f"-m: {unknown('marker', word, ours)} A plug-in device is named with --parity-device.")


def may_select(expression: str, backend: str, backends: Iterable[str]) -> bool:
    """Whether any test on this backend can match it, so that no other backend need be started."""
    from _pytest.mark.expression import Expression  # pytest has no public way to evaluate one

    others = sorted(set(_WORD.findall(expression)) - {backend, *backends, *_OPERATORS})
    if not expression.strip() or len(others) > 10:
        return True
    try:
        compiled = Expression.compile(expression)
    except Exception:  # pytest itself reports a malformed expression
        return False
    markings = ({backend, *more} for count in range(len(others) + 1) for more in combinations(others, count))
    return any(compiled.evaluate(_matcher(marking)) for marking in markings)


def _matcher(marking: set[str]) -> Callable[..., bool]:
    return lambda name, /, **_: name in marking
