"""The faults of helper kernels: those that Paddle and other kernels call inside, where no log shows it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from parity.backends.base import Backend
from parity.cases.ops import by_kernel
from parity.checks.ops.trial import Trial
from parity.diagnose.locate import Culprit, Locator, explaining
from parity.diagnose.symptoms import Symptom
from parity.families import HELPERS, OF_VIEWS
from parity.known.entries import signature
from parity.runner.pool import WorkerPool
from parity.vocabulary import split_kernel


class HelperKernels:
    def __init__(self, pool: WorkerPool, locator: Locator) -> None:
        self._pool, self._locator = pool, locator

    def broken(self, backend: Backend, dtype: str, run_alone: Sequence[str] = HELPERS) -> list[Culprit]:
        """Those that fail their own checks, and not for another's fault."""
        registered = self._pool.facts(backend).kernels
        launched = {kernel: [dtype] for kernel in run_alone if dtype in registered.get(kernel, ())}
        culprits = self._locator.run_alone(backend, launched)
        return [culprit for culprit in culprits if not self._is_echo(culprit, culprits)]

    def raising(self, backend: Backend, dtype: str, error: str, kernel: str | None) -> list[Culprit]:
        """A broken helper is known by its exception, unless the device's own `kernel` may say the same for itself."""
        if not error or backend.device == "cpu":
            return []
        alike = [helper for helper in self.broken(backend, dtype) if signature(error) in _errors_of(helper)]
        if kernel in self._pool.facts(backend).kernels:
            alike = [helper for helper in alike if helper.kernel == kernel or helper.kernel in error]
        return alike[:1]

    def grossly_wrong(self, trial: Trial, launched: Collection[str]) -> list[Culprit]:
        """A launched helper that is wrong even for a typical call. The checks of other ops launch it too."""
        used = [kernel for kernel in HELPERS if kernel in launched]
        broken = self.broken(trial.target.backend, trial.target.precision, used)
        gross = (helper for helper in broken if helper.symptom == Symptom(None, numbers="real"))
        return [helper for helper in gross if any(record.sample.name == "typical" for record in helper.trial.wrong)][:1]

    def called_inside(self, trial: Trial, by_paddles_kernel: bool) -> list[Culprit]:
        """A broken helper that packs the trial's strided input, fills its gradient, or writes its result back."""
        backend, sample = trial.target.backend, trial.wrong[0].sample
        writes = bool(sample.aliasing) or trial.op.mutates or trial.op.api.endswith("_")
        is_used = {
            "contiguous": True,
            "fill": by_paddles_kernel and sample.upstream is not None,
            "strided_copy": by_paddles_kernel or writes,
        }
        used = [] if backend.device == "cpu" else list(filter(is_used.get, is_used))
        broken = self.broken(backend, trial.target.precision, used)
        return (explaining(trial, broken) or [helper for helper in broken if helper.on_ordinary_inputs])[:1]

    def in_place_of(self, culprit: Culprit) -> list[Culprit]:
        """The helper that makes a kernel's own check go wrong, if any; otherwise that kernel.

        In eager mode a view's kernel is Paddle's, and made of helpers, even if the device registers one of that name.
        """
        ops, trial = by_kernel().get(split_kernel(culprit.kernel)[0], ()), culprit.trial
        of_view = (
            trial.target.mode == "eager" and not trial.op.flags and any(op.view and not op.composite for op in ops)
        )
        if culprit.kernel in OF_VIEWS or not (of_view or is_strided(trial)):
            return [culprit]
        return self.called_inside(trial, by_paddles_kernel=of_view) or [culprit]

    def _is_echo(self, helper: Culprit, others: Sequence[Culprit]) -> bool:
        """The check of one helper rests on those before it, as that of `fill` does on `contiguous`."""
        earlier = [other for other in others if HELPERS.index(other.kernel) < HELPERS.index(helper.kernel)]
        registered = self._pool.facts(helper.backend).kernels
        raised_in = {record.answer.kernel for record in helper.trial.wrong} & set(registered)
        if raised_in and helper.kernel not in raised_in and helper.kernel not in OF_VIEWS:  # no log shows those
            return True
        earlier += [other for other in others if other.kernel in OF_VIEWS and helper.kernel not in OF_VIEWS]
        return any(
            (other.kernel in OF_VIEWS and is_strided(helper.trial))
            or (_errors_of(other) & _errors_of(helper) and helper.kernel not in raised_in)
            for other in earlier
        )


def is_strided(trial: Trial) -> bool:
    """Whether it goes wrong only on strided inputs."""
    return all(record.sample.is_strided for record in trial.wrong)


def _errors_of(culprit: Culprit) -> set[str]:
    return {signature(record.answer.raised) for record in culprit.trial.wrong if record.answer.raised}
