"""One check's samples, and their truths and budgets, by way of the store.

Where the samples `are_few`, as at the smoke level, there is room for larger ones too.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator

from parity import store
from parity.calls.truth import Expect, NoAnswer, Truth
from parity.cases.samples import Sample
from parity.judge.compare import Expected

# Most of a sweep's time goes to small truths, and nearly all of its bytes to the few large ones.
_ALWAYS_KEPT, _NEVER_KEPT = 1 << 12, 1 << 16  # elements
_SLOW = 1e-6  # seconds for each element, at which a truth between those sizes is worth its room
_LARGEST_SAMPLE = 1 << 10  # elements; to draw a larger one takes little longer than to read it
_KEPT_OF_FEW = 1 << 14  # elements, of a sample or of a truth
Draw = Callable[[Collection[str] | None], Iterator[Sample]]


def stored_samples(draw: Draw, key: str, seed: int, are_few: bool = False) -> list[Sample]:
    """`draw(None)`, for samples that `key` and `seed` identify. `draw(names)` gives only the samples of these names."""
    if (kept := store.read(key, seed)) is None:
        drawn, largest = list(draw(None)), _KEPT_OF_FEW if are_few else _LARGEST_SAMPLE
        store.write(key, seed, [sample if sample.size <= largest else sample.name for sample in drawn])
        return drawn
    large = draw({entry for entry in kept if isinstance(entry, str)})
    return [next(large) if isinstance(entry, str) else entry for entry in kept]


@contextlib.contextmanager
def stored_truths(compute: Expect, key: str, seed: int, are_few: bool = False) -> Iterator[Expect]:
    """`compute`, for samples that `key`, `seed` and their own names identify."""
    key, always = (f"few {key}", _KEPT_OF_FEW) if are_few else (key, _ALWAYS_KEPT)
    kept = store.read(key, seed) or {}
    before = len(kept)

    def expect(sample: Sample) -> Truth:
        if (entry := kept.get(sample.name)) is not None:
            return NoAnswer[entry] if isinstance(entry, str) else [Expected(**fields) for fields in entry]
        began, truth = time.process_time(), compute(sample)
        if isinstance(truth, NoAnswer):
            kept[sample.name] = truth.name
        elif _is_worth_keeping(sum(want.value.size for want in truth), time.process_time() - began, always):
            kept[sample.name] = list(map(vars, truth))
        return truth

    yield expect
    if len(kept) > before:
        store.write(key, seed, kept)


def _is_worth_keeping(elements: int, seconds: float, always: int) -> bool:
    return elements <= always or (elements <= _NEVER_KEPT and seconds > _SLOW * elements)
