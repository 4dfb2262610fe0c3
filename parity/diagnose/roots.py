"""From the wrong samples of an op check to the kernel that needs mending, which may not be the op's own."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from parity.backends.base import Backend
from parity.calls.comparison import REPEATED
from parity.cases.ops import by_kernel
from parity.checks.ops.check import REPEATS
from parity.checks.ops.trial import Trial
from parity.diagnose.locate import TO_HOST, Culprit, Locator
from parity.diagnose.symptoms import Symptom, by_symptom, symptom_of
from parity.known.entries import signature
from parity.runner.lab import Lab
from parity.vocabulary import HELPERS, OF_VIEWS, split_kernel

_MOST_RETRIED = 4  # samples


class Roots:
    """Every trial here has wrong samples of one symptom."""

    def __init__(self, lab: Lab, locator: Locator) -> None:
        self._lab, self._locator = lab, locator

    def of(self, trial: Trial) -> list[Culprit]:
        """The kernels to blame for a trial's faults. There are none if each kernel that took part is right alone."""
        symptom = symptom_of(trial.wrong[0])
        if transfers := [each for each in self._locator.transfers(trial.target) if each.symptom.cause == symptom.cause]:
            return transfers[:1]
        if forward := self._wrong_forward(trial):
            return self.of(forward)
        if spoilers := self._overwriting_copy(trial):
            return spoilers
        backend, answer = trial.target.backend, trial.wrong[0].answer
        if helper := self.helper_that_raises(backend, trial.target.precision, answer.raised, answer.kernel):
            return [helper]
        launched = self._launched(trial)
        registered = self._lab.facts(backend).kernels
        own = {
            name: dtypes for name, dtypes in launched.items() if name in registered or not backend.dispatches_kernels
        }
        if len(own) > 1 and answer.values is not None and (helper := self._wrong_helper(trial, own)):
            return [helper]
        # Paddle's kernels for views are made of the device's helpers, and so is any strided input.
        in_paddles = answer.kernel not in own if answer.kernel else len(own) < len(launched)
        strided = all(each.sample.is_strided for each in trial.wrong)
        helpers = self._helpers_behind(trial, in_paddles) if in_paddles or strided else []
        if helpers and (strided or answer.kernel or not own):
            return helpers
        if len(own) == 1 and not helpers and (trial.target.mode == "eager" or "eager" not in backend.modes):
            return self._past_helpers(self._directly(Culprit(next(iter(own)), trial)))
        # The kernel that raised may only have been handed a result that another had left unwritten.
        logged = {name: dtypes for name, dtypes in own.items() if name == answer.kernel}
        alike = [each for each in self._locator.among(backend, logged) if each.symptom == symptom]
        parts = _explaining(trial, alike) or _explaining(trial, self._locator.among(backend, own))
        parts = [root for each in self._without_echoes(parts) for root in self._past_forward(each)]
        return parts or self._in_parts(trial, len(own)) or helpers or _for_want_of_better(trial, list(own))

    def _wrong_helper(self, trial: Trial, launched: Collection[str]) -> Culprit | None:
        """A launched helper kernel that is wrong even for a typical call. The checks of other ops launch it too."""
        broken = self.helpers(trial.target.backend, trial.target.precision, [x for x in HELPERS if x in launched])
        gross = (each for each in broken if each.symptom == Symptom(None, numbers="real"))
        return next((each for each in gross if any(x.sample.name == "typical" for x in each.trial.wrong)), None)

    def _without_echoes(self, parts: list[Culprit]) -> list[Culprit]:
        """A convolution's own check fails with a bias too, if the kernel that adds one is wrong."""
        kernels = {each.kernel for each in parts if each.kernel not in HELPERS}  # which nearly every check launches
        if len(kernels) < 2:
            return parts
        return [each for each in parts if not (kernels - {each.kernel}) & {*self._launched(each.trial)}] or parts

    def _past_forward(self, part: Culprit) -> list[Culprit]:
        forward = self._wrong_forward(part.trial)
        return self.of(forward) if forward else self._past_helpers(part)

    def _past_helpers(self, part: Culprit) -> list[Culprit]:
        """A kernel's own check also goes wrong where a helper packs its strided input, or writes its result back.

        In eager mode a view's kernel is Paddle's, and made of helpers, even if the device registers one of that name.
        """
        ops = by_kernel().get(split_kernel(part.kernel)[0], ())
        of_view = part.trial.target.mode == "eager" and any(op.view and not op.composite for op in ops)
        if part.kernel in OF_VIEWS or not (of_view or all(each.sample.is_strided for each in part.trial.wrong)):
            return [part]
        return self._helpers_behind(part.trial, in_paddles=of_view) or [part]

    def _in_parts(self, trial: Trial, kernels: int) -> list[Culprit]:
        """Some kernels are wrong only on what this op hands them. The first is the one whose inputs are still right."""
        is_replay = trial.op.truth is None and trial.op.mutates
        return (
            []
            if kernels < 2 or is_replay
            else [x for each in self._locator.in_op(trial)[:1] for x in self.behind(each)]
        )

    def behind(self, culprit: Culprit) -> list[Culprit]:
        """A kernel's direct check may itself fail for another's fault."""
        if culprit.kernel in (*HELPERS, TO_HOST.name):
            return self._past_helpers(culprit)
        roots = self.of(next(iter(by_symptom(culprit.trial).values())))
        return [culprit] if culprit.kernel in {each.kernel for each in roots} else roots

    def helpers(self, backend: Backend, dtype: str, among: Sequence[str] = HELPERS) -> list[Culprit]:
        """The broken ones of the kernels that others call inside, where no log shows it."""
        registered = self._lab.facts(backend).kernels
        culprits = self._locator.among(backend, {each: [dtype] for each in among if dtype in registered.get(each, ())})
        return [each for each in culprits if not self._is_echo(each, culprits)]

    def helper_that_raises(self, backend: Backend, dtype: str, error: str, kernel: str | None) -> Culprit | None:
        """A broken helper is known by its exception, unless the device's own `kernel` may say the same for itself."""
        if not error or backend.device == "cpu":
            return None
        alike = [each for each in self.helpers(backend, dtype) if signature(error) in _errors_of(each)]
        if kernel in self._lab.facts(backend).kernels:
            alike = [each for each in alike if each.kernel == kernel or each.kernel in error]
        return next(iter(alike), None)

    def _is_echo(self, helper: Culprit, others: Sequence[Culprit]) -> bool:
        """The check of one helper rests on those before it, as that of `fill` does on `contiguous`."""
        earlier = [each for each in others if HELPERS.index(each.kernel) < HELPERS.index(helper.kernel)]
        strided = all(each.sample.is_strided for each in helper.trial.wrong)
        raised_in = {each.answer.kernel for each in helper.trial.wrong} & set(self._lab.facts(helper.backend).kernels)
        if raised_in and helper.kernel not in raised_in and helper.kernel not in OF_VIEWS:  # no log shows those
            return True
        earlier += [each for each in others if each.kernel in OF_VIEWS and helper.kernel not in OF_VIEWS]
        return any(
            (each.kernel in OF_VIEWS and strided)
            or (_errors_of(each) & _errors_of(helper) and helper.kernel not in raised_in)
            for each in earlier
        )

    def _helpers_behind(self, trial: Trial, in_paddles: bool) -> list[Culprit]:
        backend, first = trial.target.backend, trial.wrong[0]
        of_gradient = in_paddles and first.sample.upstream is not None
        writes = bool(first.sample.aliasing) or trial.op.mutates or trial.op.api.endswith("_")
        among = {"contiguous": True, "fill": of_gradient, "strided_copy": in_paddles or writes}
        used = [] if backend.device == "cpu" else [kernel for kernel, is_used in among.items() if is_used]
        broken = self.helpers(backend, trial.target.precision, used)
        return (_explaining(trial, broken) or [each for each in broken if each.on_ordinary_inputs])[:1]

    def _wrong_forward(self, trial: Trial) -> Trial | None:
        """A gradient kernel is not to blame for a wrong result that it was handed."""
        if trial.wrong[0].sample.upstream is None or trial.wrong[0].answer.kernel or not self._lab.has_reference:
            return None
        samples = [each.sample.one_order_lower() for each in trial.wrong[:_MOST_RETRIED]]
        forward = trial.one_order_lower()
        forward.add(samples, REPEATS["quick"])
        varies = any(mismatch.sample == REPEATED for each in forward.wrong for mismatch in each.mismatches)
        return next(iter(by_symptom(forward).values())) if varies or len(forward.wrong) == len(samples) else None

    def _overwriting_copy(self, trial: Trial) -> list[Culprit]:
        """A forward kernel that writes to its input does so unseen if that is the packed copy of a strided one."""
        if not all(each.sample.upstream and each.sample.is_strided and each.answer.values for each in trial.wrong):
            return []
        forward = {
            x.removesuffix("_grad"): dtypes for x, dtypes in trial.placement.device.items() if x.endswith("_grad")
        }
        return [
            each for each in self._locator.among(trial.target.backend, forward) if each.symptom.cause == "changes_input"
        ]

    def _launched(self, trial: Trial) -> dict[str, list[str]]:
        """The device's launches for the first wrong sample alone, unless finding them would cost a process."""
        first, placement = trial.wrong[0], trial.placement
        if len(placement.launched) > 1 and not (
            first.answer.crashed or first.answer.sticky or not self._lab.has_reference
        ):
            placement = trial.alone(first.sample).placement
        kernel = first.answer.kernel
        return placement.device | (
            {kernel: [trial.target.precision]} if kernel and kernel not in placement.launched else {}
        )

    def _directly(self, culprit: Culprit) -> Culprit:
        """The same fault under the kernel's most direct check, whose samples say more of the cause."""
        trial = culprit.trial
        if (
            culprit.kernel == trial.kernels[0]
            and not trial.op.composite
            and len(trial.placement.launched) < 2
            and trial.right + len(trial.wrong) > _MOST_RETRIED
        ):
            return culprit
        dtypes = trial.placement.device.get(culprit.kernel, [trial.target.precision])
        culprits = _explaining(trial, self._locator.among(culprit.backend, {culprit.kernel: dtypes}))
        return next((each for each in culprits if each.symptom == culprit.symptom), culprit)


def _for_want_of_better(trial: Trial, own: Sequence[str]) -> list[Culprit]:
    """The kernel that raised, or the one under test. Paddle's own is named only if nothing of the device's ran."""
    named = [kernel for kernel in (trial.wrong[0].answer.kernel or "", *trial.kernels) if kernel in own]
    kernels = named or (own if len(own) == 1 else []) or ([] if own else [trial.kernel])
    return [Culprit(kernel, trial) for kernel in kernels[:1]]


def _explaining(trial: Trial, parts: Sequence[Culprit]) -> list[Culprit]:
    """The faulty parts that could make these samples go wrong. Those with the same symptom are preferred."""
    at_edges, cause = all(each.sample.is_edge for each in trial.wrong), symptom_of(trial.wrong[0]).cause
    possible = [each for each in parts if at_edges or each.on_ordinary_inputs]
    alike = [each for each in possible if each.symptom.cause == cause]
    return alike or [each for each in possible if each.trial.wrong[0].answer.values is not None]


def _errors_of(culprit: Culprit) -> set[str]:
    return {signature(each.answer.raised) for each in culprit.trial.wrong if each.answer.raised}
