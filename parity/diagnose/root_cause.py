"""From the wrong samples of an op check to the kernel that needs fixing, which may not be the op's own.

The `RULES` are tried in order, and the first that names a kernel decides. What ran before the op's own kernel, or
around it, comes first: no kernel is blamed for an input that it was handed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from parity.calls.comparison import REPEATED
from parity.checks.ops.check import REPEATS
from parity.checks.ops.trial import Trial
from parity.diagnose.helper_kernels import HelperKernels, is_strided
from parity.diagnose.locate import TO_HOST, Culprit, Locator, explaining
from parity.diagnose.symptoms import by_symptom, symptom_of
from parity.families import HELPERS
from parity.runner.pool import WorkerPool

_MOST_RETRIED = 4  # samples


class RootCauses:
    def __init__(self, pool: WorkerPool, locator: Locator) -> None:
        self.pool, self.locator, self.helpers = pool, locator, HelperKernels(pool, locator)

    def find(self, trial: Trial) -> list[Culprit]:
        """The kernels to blame for wrong samples of one symptom. There are none if each kernel is right alone."""
        fault = _Fault(self, trial)
        return next(filter(None, (rule(fault) for rule in RULES)), [])

    def confirm(self, culprit: Culprit) -> list[Culprit]:
        """The culprit, unless its direct check fails for another kernel's fault; then that kernel."""
        if culprit.kernel in (*HELPERS, TO_HOST.name):
            return self.helpers.in_place_of(culprit)
        causes = self.find(next(iter(by_symptom(culprit.trial).values())))
        return [culprit] if culprit.kernel in {cause.kernel for cause in causes} else causes


@dataclass
class _Fault:
    """What the rules ask about a trial. Each fact may cost an experiment, so it is found only when first needed."""

    causes: RootCauses
    trial: Trial

    def __post_init__(self) -> None:
        self.backend, self.answer = self.trial.target.backend, self.trial.wrong[0].answer
        self.symptom, self.locator = symptom_of(self.trial.wrong[0]), self.causes.locator

    def forward_trial(self) -> Trial:
        """A trial of the results that the first few wrong gradients start from."""
        forward = self.trial.one_order_lower()
        forward.add([record.sample.one_order_lower() for record in self.trial.wrong[:_MOST_RETRIED]], REPEATS["quick"])
        return replace(forward, wrong=forward.faults())

    @cached_property
    def launched(self) -> dict[str, list[str]]:
        """The device's launches for the first wrong sample alone, unless finding them would cost a process."""
        trial, placement, kernel = self.trial, self.trial.placement, self.answer.kernel
        if len(placement.launched) > 1 and trial.pool.has_reference and not (self.answer.crashed or self.answer.sticky):
            placement = trial.alone(trial.wrong[0].sample).placement
        # The copy to the host has been tried alone. Memory that an earlier kernel damaged often shows there.
        is_unlisted = kernel not in (*placement.launched, TO_HOST.name)
        unlisted = {kernel: [trial.target.precision]} if kernel and is_unlisted else {}
        return placement.device | unlisted

    @cached_property
    def own(self) -> dict[str, list[str]]:
        """Those of the launched kernels that are the device's, and not Paddle's."""
        registered, compiles = self.trial.pool.facts(self.backend).kernels, not self.backend.dispatches_kernels
        return {kernel: dtypes for kernel, dtypes in self.launched.items() if kernel in registered or compiles}

    @cached_property
    def helpers_inside(self) -> list[Culprit]:
        """Paddle's kernels for views are made of the device's helpers, and so is any strided input."""
        in_paddles = self.answer.kernel not in self.own if self.answer.kernel else len(self.own) < len(self.launched)
        return self.causes.helpers.called_inside(self.trial, in_paddles) if in_paddles or is_strided(self.trial) else []


def _copy_to_the_host(fault: _Fault) -> list[Culprit]:
    """Every graph ends in that copy."""
    transfers = fault.locator.transfers(fault.trial.target)
    return [transfer for transfer in transfers if transfer.symptom.cause == fault.symptom.cause][:1]


def _forward_kernel_that_raised(fault: _Fault) -> list[Culprit]:
    """No gradient kernel has run then, even if the forward one does not raise again."""
    if not fault.answer.in_forward:
        return []
    forward = fault.forward_trial()
    raising = [record for record in forward.wrong if record.answer.raised]
    if not raising:
        return [Culprit(fault.answer.kernel or forward.kernel, fault.trial)]
    return fault.causes.find(next(iter(by_symptom(replace(forward, wrong=raising)).values())))


def _wrong_forward_result(fault: _Fault) -> list[Culprit]:
    """A gradient kernel is not to blame for a wrong result that it was handed."""
    trial = fault.trial
    if trial.wrong[0].sample.upstream is None or fault.answer.kernel or not trial.pool.has_reference:
        return []
    forward = fault.forward_trial()
    varies = any(mismatch.sample == REPEATED for record in forward.wrong for mismatch in record.mismatches)
    explains = varies or len(forward.wrong) == min(len(trial.wrong), _MOST_RETRIED)
    return fault.causes.find(next(iter(by_symptom(forward).values()))) if explains else []


def _custom_op(fault: _Fault) -> list[Culprit]:
    """It is to blame, unless it is right on the CPU and a kernel of the device that it calls is wrong alone."""
    trial = fault.trial
    if trial.custom and fault.backend.name != "cpu" and trial.is_right_on_cpu(trial.wrong[0]):
        return _kernels_that_are_wrong_alone(fault) or [Culprit(trial.custom_kernels[0], trial)]
    return [Culprit(kernel, trial) for kernel in trial.custom_kernels[:1]]


def _forward_kernel_that_overwrites_a_copy(fault: _Fault) -> list[Culprit]:
    """A forward kernel that writes to its input does so unseen if that is the packed copy of a strided one."""
    trial = fault.trial
    if not (is_strided(trial) and all(record.sample.upstream and record.answer.values for record in trial.wrong)):
        return []
    gradients = (pair for pair in trial.placement.device.items() if pair[0].endswith("_grad"))
    forward = {kernel.removesuffix("_grad"): dtypes for kernel, dtypes in gradients}
    return [part for part in fault.locator.run_alone(fault.backend, forward) if part.symptom.cause == "changes_input"]


def _helper_with_the_same_exception(fault: _Fault) -> list[Culprit]:
    dtype, answer = fault.trial.target.precision, fault.answer
    return fault.causes.helpers.raising(fault.backend, dtype, answer.raised, answer.kernel)


def _launched_helper_that_is_always_wrong(fault: _Fault) -> list[Culprit]:
    has_rivals = len(fault.own) > 1 and fault.answer.values is not None
    return fault.causes.helpers.grossly_wrong(fault.trial, fault.own) if has_rivals else []


def _helper_of_a_view(fault: _Fault) -> list[Culprit]:
    """It comes before the op's own kernel if that is right on packed inputs, or is not where the call went wrong."""
    return fault.helpers_inside if is_strided(fault.trial) or fault.answer.kernel or not fault.own else []


def _only_kernel(fault: _Fault) -> list[Culprit]:
    """In a graph there is always more to suspect than the one kernel."""
    trial = fault.trial
    if len(fault.own) != 1 or fault.helpers_inside or (trial.target.mode != "eager" and "eager" in fault.backend.modes):
        return []
    culprit = Culprit(next(iter(fault.own)), trial)
    is_direct = culprit.kernel == trial.kernels[0] and not trial.op.composite and len(trial.placement.launched) < 2
    if not (is_direct and trial.right + len(trial.wrong) > _MOST_RETRIED):  # a direct check says more of the cause
        dtypes = trial.placement.device.get(culprit.kernel, [trial.target.precision])
        direct = explaining(trial, fault.locator.run_alone(fault.backend, {culprit.kernel: dtypes}))
        culprit = next((other for other in direct if other.symptom == culprit.symptom), culprit)
    return fault.causes.helpers.in_place_of(culprit)


def _kernels_that_are_wrong_alone(fault: _Fault) -> list[Culprit]:
    """The kernel that raised may only have been handed a result that another had left unwritten."""
    trial, causes = fault.trial, fault.causes
    logged = {kernel: dtypes for kernel, dtypes in fault.own.items() if kernel == fault.answer.kernel}
    alike = [part for part in fault.locator.run_alone(fault.backend, logged) if part.symptom == fault.symptom]
    parts = explaining(trial, alike) or explaining(trial, fault.locator.run_alone(fault.backend, fault.own))
    faults = {part.kernel: _Fault(causes, part.trial) for part in parts}
    # A convolution's own check fails with a bias too, if the kernel that adds one is wrong.
    rivals = faults.keys() - set(HELPERS)  # nearly every check launches a helper
    if len(rivals) > 1:
        parts = [part for part in parts if not (rivals - {part.kernel}) & faults[part.kernel].launched.keys()] or parts

    def past_forward(part: Culprit) -> list[Culprit]:
        own = _Fault(causes, part.trial)
        return _forward_kernel_that_raised(own) or _wrong_forward_result(own) or causes.helpers.in_place_of(part)

    return [cause for part in parts for cause in past_forward(part)]


def _first_wrong_step_of_the_op(fault: _Fault) -> list[Culprit]:
    """Some kernels are wrong only on what this op hands them. The first is the one whose inputs are still right."""
    is_replay = fault.trial.op.truth is None and fault.trial.op.mutates
    steps = [] if len(fault.own) < 2 or is_replay else fault.locator.in_op(fault.trial)
    return fault.causes.confirm(steps[0]) if steps else []


def _any_helper_inside(fault: _Fault) -> list[Culprit]:
    return fault.helpers_inside


def _kernel_that_raised_or_is_under_test(fault: _Fault) -> list[Culprit]:
    """Paddle's own kernel is named only if nothing of the device's ran."""
    trial, own = fault.trial, list(fault.own)
    named = [kernel for kernel in (fault.answer.kernel or "", *trial.kernels) if kernel in own]
    kernels = named or (own if len(own) == 1 else []) or ([] if own else [trial.kernel])
    return [Culprit(kernel, trial) for kernel in kernels[:1]]


RULES: tuple[Callable[[_Fault], list[Culprit]], ...] = (
    _copy_to_the_host,
    _forward_kernel_that_raised,
    _wrong_forward_result,
    _custom_op,
    _forward_kernel_that_overwrites_a_copy,
    _helper_with_the_same_exception,
    _launched_helper_that_is_always_wrong,
    _helper_of_a_view,
    _only_kernel,
    _kernels_that_are_wrong_alone,
    _first_wrong_step_of_the_op,
    _any_helper_inside,
    _kernel_that_raised_or_is_under_test,
)
