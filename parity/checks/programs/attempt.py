"""One program, put to one worker and held against its truth."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.calls.comparison import fail_alike
from parity.judge.compare import Expected, copies, judge
from parity.judge.formats import numpy_dtype
from parity.programs.program import PREDICTOR, Program, shape_name
from parity.programs.script import judged_results, script
from parity.programs.truth import Truth
from parity.protocol.devices import Placement
from parity.protocol.ops import Answer, ProgramAnswer
from parity.result import Failure, Mismatch
from parity.runner.process import WorkerCrash
from parity.runner.worker import Worker
from parity.vocabulary import HALVES


@dataclass(frozen=True)
class Attempt:
    program: Program
    truth: Truth
    mode: str
    script: str
    reply: ProgramAnswer

    @property
    def answer(self) -> Answer:
        return self.reply.answer

    @cached_property
    def results(self) -> dict[str, tuple[Expected, np.ndarray]]:
        """What each result should be and what it is. No gradient is a gradient of zero."""
        if self.answer.values is None:
            return {}
        values = dict(zip(self.reply.names, self.answer.values, strict=True))

        def value(want: Expected) -> np.ndarray:
            got = values[want.name]
            return np.zeros(want.value.shape, numpy_dtype(want.dtype)) if got is None else got

        return {want.name: (want, value(want)) for want in judged_results(self.program, self.mode, self.truth.results)}

    @cached_property
    def _judged(self) -> list[tuple[float, Mismatch | None]]:
        return [judge(want, got, shape_name(self.truth.shape)) for want, got in self.results.values()]

    @property
    def ratio(self) -> float:
        return max((share for share, _ in self._judged), default=0.0)

    @property
    def mismatches(self) -> list[Mismatch]:
        answer, ended = self.answer, Mismatch("", sample=shape_name(self.truth.shape), kernel=self.answer.kernel)
        if answer.crashed:
            return [replace(ended, note=answer.crashed, failure=Failure.CRASH)]
        if answer.raised:
            return [replace(ended, note=f"raised {answer.raised}", failure=Failure.EXCEPTION)]
        return [mismatch for _, mismatch in self._judged if mismatch]

    def not_shared_with(self, cpu: Attempt) -> list[Mismatch]:
        """The mismatches that the CPU's attempt at the same program does not have in the same way."""
        if not (self.results and cpu.results):
            return [] if fail_alike(self.answer, cpu.answer) else self.mismatches

        def is_shared(name: str) -> bool:
            (want, got), on_cpu = self.results[name], cpu.results[name][1]
            is_widened = want.dtype in HALVES and on_cpu.dtype == np.float32
            with np.errstate(over="ignore"):
                return copies(want, got, on_cpu.astype(numpy_dtype(want.dtype)) if is_widened else on_cpu)

        return [mismatch for mismatch in self.mismatches if not is_shared(mismatch.tensor)]


def begin(worker: Worker, program: Program, truth: Truth, mode: str) -> Callable[[], Attempt]:
    """Start the program. The function that is returned waits for it."""
    is_deployed = program.export == PREDICTOR
    text = script(
        program, mode, worker.call("parity.worker.inference.predictor:creating_in_folder") if is_deployed else ()
    )
    # To save a weight, Paddle takes a buffer of 64 MB, which would be slow to poison.
    pending = worker.submit("parity.worker.generated:run", script=text, poisons=not program.export)

    def wait() -> Attempt:
        try:
            reply = pending.result()
        except WorkerCrash as error:
            reply = ProgramAnswer(Answer(crashed=str(error), kernel=error.kernel), [], Placement())
        return Attempt(program, truth, mode, text, reply)

    return wait
