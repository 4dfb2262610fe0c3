"""The truths and budgets of one check's samples, by way of the store."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from parity.cases.samples import Sample
from parity.checks import store
from parity.checks.ops.expectation import Expect, NoAnswer, Truth
from parity.judge.compare import Expected

# Most of a sweep's time goes to small truths, and nearly all of its bytes to the few large ones.
_MOST_ELEMENTS = 1 << 12


@contextlib.contextmanager
def stored(compute: Expect, key: str, seed: int) -> Iterator[Expect]:
    """`compute`, for samples that `key`, `seed` and their own names identify."""
    kept = store.read(key, seed) or {}
    before = len(kept)

    def expect(sample: Sample) -> Truth:
        if (found := kept.get(sample.name)) is not None:
            return NoAnswer[found] if isinstance(found, str) else [Expected(**each) for each in found]
        truth = compute(sample)
        if isinstance(truth, NoAnswer):
            kept[sample.name] = truth.name
        elif sum(each.value.size for each in truth) <= _MOST_ELEMENTS:
            kept[sample.name] = list(map(vars, truth))
        return truth

    yield expect
    if len(kept) > before:
        store.write(key, seed, kept)
