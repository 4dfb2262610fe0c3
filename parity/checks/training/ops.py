"""The ops of a training run, each judged alone. They decide where the budget of a whole deep model is too wide."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from parity.backends.base import Target
from parity.calls.record import Status
from parity.calls.summary import extremes
from parity.cases.kernels import in_dtype, main_launch
from parity.cases.ops import by_kernel
from parity.checks.launch_count import OUT_OF_SIGHT
from parity.checks.ops.audit import Audit
from parity.checks.ops.check import OpCheck
from parity.families import BOOKKEEPING, DRAWING
from parity.protocol.devices import Launch, Placement
from parity.protocol.recording import Observation
from parity.result import Mismatch
from parity.runner.pool import WorkerPool
from parity.verdict.evidence import Evidence
from parity.vocabulary import FLOATS

RECORD = "parity.worker.training.reference.recording:record"
_REPLAY = "parity.worker.recording.replay:observe"


class OpsOfRun(Audit):
    def __init__(self, pool: WorkerPool, target: Target) -> None:
        super().__init__(pool, target.backend)
        self._target = target
        self._from_catalogue: list[str] = []

    def replay(self, calls: Sequence[Observation], dtypes: Callable[[str], Sequence[str]], grad: bool) -> None:
        """Judge a graph's ops by making the reference's calls on the device, in the `dtypes` of each one's kernel."""
        pairs = ((call, dtype) for call in calls for dtype in dtypes(main_launch(call).kernel))
        replays = [in_dtype(call, dtype, grad) for call, dtype in pairs if dtype in FLOATS]
        for entries in self._pool.worker(self._target).stream(_REPLAY, calls=replays):
            self.add(entries)

    def evidence(self) -> Evidence:
        """What the ops got wrong, by kernel and tensor, in the order in which the kernels first went wrong."""
        order = dict.fromkeys([*(main_launch(call.seen) for call in self.wrong), *self.scores])

        def mismatches(status: Status) -> list[Mismatch]:
            found = (mismatch for launch in order for mismatch in self.scores[launch].summary.mismatches(status))
            return extremes(map(_by_kernel, found))

        # A whole model is compared with the CPU, where a custom op is the same code.
        gaps = {launch.kernel: why for launch, why in self.count.reasons.items() if launch.kernel in self.count.custom}
        return Evidence(
            undecided=[f"{kernel} was not judged: {why}" for kernel, why in gaps.items()],
            wrong=[*mismatches(Status.WRONG), *(score.raised for score in self.on_device.values() if score.raised)],
            inherited=mismatches(Status.INHERITED),
            missing_kernel=mismatches(Status.MISSING_KERNEL),
            ratio=max((score.summary.ratio for score in self.on_device.values()), default=0.0),
        )

    def unverified(self, launched: Placement) -> list[str]:
        """The kernels of the run in which a wrong answer might have passed, even alone."""
        verified = {
            (launch.kernel, launch.dtype) for launch, score in self.on_device.items() if score.summary.is_conclusive
        }
        computing = (
            kernel for kernel in launched.device if not (BOOKKEEPING.fullmatch(kernel) or DRAWING.match(kernel))
        )
        unproven = [
            (kernel, dtype)
            for kernel in computing
            for dtype in launched.device[kernel]
            if dtype in FLOATS and (kernel, dtype) not in verified
        ]
        # Some kernels are launched by no call, such as the one that adds up the shares of a gradient.
        unseen = [pair for pair in unproven if self.count.reasons.get(Launch(*pair, True)) in (None, OUT_OF_SIGHT)]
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
        op = next((op for op in by_kernel().get(kernel, ()) if dtype in op.dtypes and target.mode in op.modes), None)
        if op is None:
            return False
        check = OpCheck(name=op.name, op=op, target=target, variant="grad" if kernel.endswith("_grad") else "")
        trial = check.trial(self._pool)
        trial.add(check.typical(self._pool.settings))
        return bool(trial.right) and kernel in trial.placement.device


def _by_kernel(mismatch: Mismatch) -> Mismatch:
    """The mismatch filed under its kernel, so that one known failure covers that kernel in every layer."""
    tensor, note = f"{mismatch.kernel} {mismatch.tensor}", f"{mismatch.note}; in {mismatch.sample}"
    return replace(mismatch, sample=None, tensor=tensor, note=note, in_words="")
