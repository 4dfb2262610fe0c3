"""Telling which wrong samples of an op go wrong only because the device lacks a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from parity.backends.base import Target
from parity.calls.answers import ask
from parity.calls.judge import is_right
from parity.calls.record import Record
from parity.cases.samples import Sample
from parity.checks.fallback import NO_MEMORY, missing_for_call
from parity.families import HELPERS
from parity.protocol.devices import Placement
from parity.protocol.ops import Answers
from parity.runner.pool import WorkerPool


def missing_kernel(
    record: Record, pool: WorkerPool, target: Target, tested: Sequence[str], seen: Placement
) -> str | None:
    """The kernel to register, if its fallback is the only reason for which the call goes wrong.

    `tested` has the kernels under test, and `seen` has the launches of the whole check so far.
    """
    sample, answer, backend, in_graph = record.sample, record.answer, target.backend, target.mode != "eager"

    def run_alone(sample: Sample, mode: str = target.mode) -> Answers:
        return ask(pool.worker(target), record.call.op, [sample], mode)()

    def computed_on_cpu(placement: Placement) -> str | None:
        # A graph falls back to other kernels than eager mode does, such as oneDNN's.
        has_eager = placement.fallback and in_graph and "eager" in backend.modes
        if has_eager and is_right(record, run_alone(sample, "eager").answers[0]):
            return next(reversed(placement.fallback))
        only_helpers = set(placement.device) <= set(HELPERS) - {tested[0]}  # which have checks of their own
        return next((kernel for kernel in tested if only_helpers and kernel in seen.fallback), None)

    if answer.missing:
        return answer.missing
    if backend.device == "cpu" or not backend.dispatches_kernels or answer.sticky:
        return None
    registered = pool.facts(backend).kernels
    by_device = answer.values is None and answer.kernel in seen.device and answer.kernel in registered
    if answer.crashed and tested[0] in seen.fallback and (not by_device or answer.kernel in HELPERS):
        return tested[0]  # the CPU's kernel may damage memory, and the crash comes later
    # In a graph, the copies around a fallback refuse an empty tensor, after whichever kernel ran last.
    refuses_empty = sample.empty and in_graph and NO_MEMORY.search(answer.raised)
    if refuses_empty and (fell_back := [*seen.fallback, *run_alone(sample.without_gradient()).placement.fallback]):
        return fell_back[-1]
    if by_device:
        return None
    placement = run_alone(sample).placement if seen.fallback and not answer.crashed else seen
    of_values = computed_on_cpu(placement) if answer.values is not None else None
    if sample.upstream is not None and not placement.launched:  # it did not get as far as the backward pass
        forward = run_alone(sample.without_gradient())
        placement, answer = forward.placement, forward.answers[0] if answer.values is None else answer
    return missing_for_call(placement, registered, answer, bool(sample.aliasing), tested[0]) or of_values
