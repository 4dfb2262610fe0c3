"""From the calls that went wrong inside a model's run to the kernels that need mending."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.cases.samples import Array, Sample
from parity.checks.audit import Wrong
from parity.checks.ops.check import REPEATS
from parity.checks.ops.trial import Trial
from parity.diagnose.locate import Culprit, Locator
from parity.diagnose.roots import Roots

_LARGEST_RETRIED = 1 << 21  # elements of a call at its full size


class Retrial:
    def __init__(self, locator: Locator, roots: Roots) -> None:
        self._locator, self._roots = locator, roots

    def culprits(self, calls: Sequence[Wrong]) -> list[Culprit]:
        """For one kernel's wrong calls. Empty if it is right whenever it runs alone."""
        first, backend = calls[0], calls[0].trial.target.backend
        launched = {each.kernel: [each.dtype] for each in first.seen.launches}
        # The catalogue's samples say more of the cause than a model's do.
        found = [each for each in self._locator.among(backend, launched) if each.on_ordinary_inputs]
        if not found and "kept" not in first.seen.arguments[1]:  # a dropout draws another mask
            samples = [each.trial.wrong[0].sample for each in calls]
            retried = (_retried(first.trial, x) for x in (samples[:1], _at_full_size(first)))
            found = [Culprit(first.kernel, trial) for trial in retried if trial.wrong][:1]
        layer = first.seen.site.layer
        return [replace(root, layer=layer) for each in found for root in self._roots.behind(each)]


def _retried(trial: Trial, samples: Sequence[Sample]) -> Trial:
    again = trial.afresh()
    if samples:
        again.add(samples, REPEATS["quick"])
    return again


def _at_full_size(call: Wrong) -> list[Sample]:
    """A large call was judged on a slice, and the kernel may be wrong only past a size."""
    sample, shapes = call.trial.wrong[0].sample, iter(call.seen.whole_shapes)
    sizes = [int(np.prod(each)) for each in call.seen.whole_shapes]
    if not sample.size < max(sizes, default=0) <= _LARGEST_RETRIED or "depthwise" in call.kernel:
        return []

    def grown(array: Array) -> Array:
        return replace(array, data=np.resize(array.data, next(shapes)))

    return [sample.with_arrays(grown)]
