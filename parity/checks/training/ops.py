"""The ops of a training run, each judged alone. They decide where the budget of a whole deep model is too wide."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from parity.backends.base import Target
from parity.cases.kernels import in_dtype, main_launch
from parity.cases.ops import by_kernel
from parity.checks.audit import Audit, KernelScore, WrongCall
from parity.checks.ops.check import OpCheck
from parity.protocol import Launch, Observation, Placement
from parity.result import Mismatch
from parity.runner.lab import Lab
from parity.verdict.proof import BOOKKEEPING
from parity.vocabulary import FLOATS

RECORD = "parity.worker.training.reference.recording:record"
_AGAIN = "parity.worker.recording.again:observe"
_DRAWING = re.compile(r"uniform|gaussian|bernoulli|rand")  # the reference takes the device's draws as they are


class OpsOfRun(Audit):
    def __init__(self, lab: Lab, target: Target) -> None:
        super().__init__(lab, target.backend)
        self._target = target
        self._from_catalogue: list[str] = []

    def replay(self, calls: Sequence[Observation], dtypes: Callable[[str], Sequence[str]], grad: bool) -> None:
        """Judge a graph's ops by making the reference's calls on the device, in the `dtypes` of each one's kernel."""
        pairs = ((call, dtype) for call in calls for dtype in dtypes(main_launch(call).kernel))
        again = [in_dtype(call, dtype, grad) for call, dtype in pairs if dtype in FLOATS]
        for entries in self._lab.worker(self._target).stream(_AGAIN, calls=again):
            self.add(entries)

    def mismatches(self, inherited: bool = False) -> list[Mismatch]:
        """The mismatches of each kernel's first wrong call. A call that fell back is no test of the device."""
        calls = [each for score in self.scores.values() for each in score.inherited] if inherited else self.own_faults
        firsts = {each.kernel: each for each in reversed(calls)}
        return [
            replace(each, sample=None, tensor=f"{call.kernel} {each.tensor}", note=f"{each.note}; in {each.sample}")
            for call in reversed(firsts.values())
            for each in call.mismatches
        ]

    @property
    def own_faults(self) -> list[WrongCall]:
        return [each for each in self.wrong if all(launch.on_device for launch in each.seen.launches)]

    def unverified(self, launched: Placement) -> list[str]:
        """The kernels of the run in which a wrong answer might have passed, even alone."""
        verified = {(each.kernel, each.dtype) for each, score in self.on_device.items() if score.conclusive}
        computing = (
            kernel for kernel in launched.device if not (BOOKKEEPING.fullmatch(kernel) or _DRAWING.match(kernel))
        )
        unproven = [
            (x, dtype)
            for x in computing
            for dtype in launched.device[x]
            if dtype in FLOATS and (x, dtype) not in verified
        ]
        # Some kernels are launched by no call, such as the one that adds up the shares of a gradient.
        unseen = [each for each in unproven if not self.scores.get(Launch(*each, True), KernelScore()).unjudged_because]
        self._from_catalogue = [kernel for kernel, dtype in unseen if self._is_right_alone(kernel, dtype)]
        return list(dict.fromkeys(kernel for kernel, _ in unproven if kernel not in self._from_catalogue))

    def verified(self) -> str:
        """A sentence that says which launches were shown to be right."""
        counts = self.coverage()
        where = (
            f"steps {', '.join(map(str, self.steps))}"
            if self._target.mode == "eager"
            else "a replay on the reference's values"
        )
        sentence = (
            f"each of {counts['judged']} launches of {counts['kernels_judged']} kernels in {where} is right alone"
        )
        others = ", ".join(dict.fromkeys(self._from_catalogue))
        return f"{sentence} (as is {others}, on the catalogue's samples)" if others else sentence

    def _is_right_alone(self, kernel: str, dtype: str) -> bool:
        target = replace(self._target, precision=dtype)
        op = next((x for x in by_kernel().get(kernel, ()) if dtype in x.dtypes and target.mode in x.modes), None)
        if op is None:
            return False
        check = OpCheck(name=op.name, op=op, target=target, variant="grad" if kernel.endswith("_grad") else "")
        trial = check.trial(self._lab)
        trial.add(check.typical(self._lab.settings))
        return bool(trial.right) and kernel in trial.placement.device
