"""The checks of the collectives that a selection asks for."""

from __future__ import annotations

from collections.abc import Iterator

from parity.backends.base import Target
from parity.cases.collectives import CALLS, DTYPES, SMOKE_DTYPES
from parity.checks.collectives.check import CollectiveCheck
from parity.checks.selection import Selection


def plan_collectives(selection: Selection) -> Iterator[CollectiveCheck]:
    """A device is asked for the dtypes that it has kernels in."""
    settings = selection.settings
    dtypes = SMOKE_DTYPES if settings.level == "smoke" and not settings.precisions else DTYPES
    for backend in selection.backends:
        if not (backend.dispatches_kernels and "eager" in backend.modes and "eager" in (settings.modes or ["eager"])):
            continue
        if settings.level == "smoke" and backend.name == "cpu" and selection.only_accompanies(backend):
            continue  # Its library is gloo, which says nothing of a device.
        for dtype in (
            dtype for dtype in dtypes if dtype in backend.precisions and dtype in (settings.precisions or dtypes)
        ):
            calls = (call for call in CALLS if call != "barrier" or dtype == DTYPES[0])
            yield from (CollectiveCheck(name=call, target=Target(backend, "eager", dtype)) for call in calls)
