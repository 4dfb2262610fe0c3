"""Telling which wrong samples of an op go wrong only because the device lacks a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from parity.calls.answers import ask
from parity.checks.fallback import NO_MEMORY, behind_call
from parity.protocol import Answers, Placement
from parity.vocabulary import HELPERS

if TYPE_CHECKING:
    from parity.checks.ops.trial import Suspect, Trial


def missing_kernel(trial: Trial, suspect: Suspect) -> str | None:
    """The kernel to register, if its fallback is the only reason for which the sample goes wrong."""
    sample, answer, backend, seen = suspect.sample, suspect.answer, trial.target.backend, trial.placement
    if answer.missing:
        return answer.missing
    if backend.device == "cpu" or not backend.dispatches_kernels or answer.sticky:
        return None
    registered, main = trial.lab.facts(backend).kernels, trial.kernels[0]
    by_device = answer.values is None and answer.kernel in seen.device and answer.kernel in registered
    if answer.crashed and main in seen.fallback and (not by_device or answer.kernel in HELPERS):
        return main  # the CPU's kernel may damage memory, and the crash comes later
    if kernel := _refusing_empty(trial, suspect):
        return kernel
    if by_device:
        return None
    placement = trial.alone(sample).placement if seen.fallback and not answer.crashed else seen
    of_values = _computed_on_cpu(trial, suspect, placement) if answer.values is not None else None
    if sample.upstream is not None and not placement.launched:  # it did not get as far as the backward pass
        forward = _forward(trial, suspect)
        placement, answer = forward.placement, forward.answers[0] if answer.values is None else answer
    return behind_call(placement, registered, answer, bool(sample.aliasing), main) or of_values


def _refusing_empty(trial: Trial, suspect: Suspect) -> str | None:
    """In a graph, the copies around a fallback refuse an empty tensor, after whichever kernel ran last."""
    if not (suspect.sample.empty and trial.target.mode != "eager" and NO_MEMORY.search(suspect.answer.raised)):
        return None
    return next(reversed([*trial.placement.fallback, *_forward(trial, suspect).placement.fallback]), None)


def _computed_on_cpu(trial: Trial, suspect: Suspect, placement: Placement) -> str | None:
    """The kernel that fell back and gave the wrong values."""
    backend = trial.target.backend
    if placement.fallback and trial.target.mode != "eager" and "eager" in backend.modes:
        # A graph falls back to other kernels than eager mode does, such as oneDNN's.
        eager = ask(trial.lab.worker(backend), trial.op, [suspect.sample], "eager")().answers[0]
        if trial.is_right(suspect, eager):
            return next(reversed(placement.fallback))
    only_helpers = set(placement.device) <= set(HELPERS) - {trial.kernels[0]}  # which have checks of their own
    return next((each for each in trial.kernels if only_helpers and each in trial.placement.fallback), None)


def _forward(trial: Trial, suspect: Suspect) -> Answers:
    return trial.alone(suspect.sample.without_gradient())
