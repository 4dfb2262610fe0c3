"""Searching with Hypothesis so that the seed alone decides what is tried."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.internal.conjecture.providers import HypothesisProvider

from parity.cache import cache_dir


@contextmanager
def only_the_seed() -> Iterator[None]:
    """Hypothesis also draws the numbers that it finds in imported modules, and has no setting against that."""
    set_hypothesis_home_dir(cache_dir() / "hypothesis")
    with mock.patch.object(HypothesisProvider, "_maybe_draw_constant", lambda *args, **kwargs: None, create=True):
        yield
