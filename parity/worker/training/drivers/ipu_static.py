"""The IPU's static life cycle: build, load, compile with `IpuCompiledProgram`, run, `weights_to_host`, save."""

from __future__ import annotations

from typing import Any

import paddle

from parity.protocol.training import StepRecord
from parity.worker import programs
from parity.worker.ipu import program as ipu
from parity.worker.training import tensors
from parity.worker.training.drivers import ipu_common
from parity.worker.training.drivers.static import program
from parity.worker.training.drivers.static.driver import Programs
from parity.worker.training.drivers.static.precision import Precision
from parity.worker.training.job import Job


class IpuStatic(Programs):
    """Weights are uploaded only by a compilation, so that waits until any checkpoint is loaded."""

    def __init__(self, job: Job) -> None:
        self._session: ipu.Compiled | None = None
        self._evaluates: list | None = None  # the shapes that the session evaluates; None while it trains
        super().__init__(job, paddle.CPUPlace())

    def build(self) -> None:
        self.precision = Precision("float32")
        with programs.building(self.startup), programs.tracing():
            self.train = program.forward(self.job, self.precision, self.job.batches[:1], training=True)
            self.optimizers = self.build_optimizers()
            ipu_common.check_limits(self.job, self.optimizers)
            self._fetched = [ipu_common.marked(self.train.losses), self.train.recorders[0][1]]
            self.optimizers[0].minimize(self._fetched[0]["loss"])
        self.executor.run(self.startup)
        self._cast(self.train)

    def step(self, batches: list) -> StepRecord:
        if not self._session or self._evaluates is not None:
            self._compile(self.train, [*tensors.flatten(self._fetched, "").values()], None)
        assert self._session
        values = iter(self._session.run(ipu_common.joined(batches)))
        losses, drawn = tensors.each_leaf(lambda _: next(values), self._fetched)
        return ipu_common.shown(self.job, losses, self.train.recorders[0][0], drawn)

    def evaluate(self, batch: Any) -> tuple[float, Any]:
        """An inference session takes the training session's place, until the next step compiles that again."""
        shapes = [array.shape for array in batch]
        if shapes != self._evaluates:
            with programs.building(paddle.static.Program()):
                self._test = program.forward(self.job, self.precision, [batch], training=False)
            self._cast(self._test)
            self._compile(self._test, self._test.fetches(), shapes)
        assert self._session
        return self._test.nest([*map(ipu.as_declared, self._session.run(batch), self._test.fetches())])

    def state(self) -> dict:
        self._download()
        return ipu_common.visible(super().state())

    def save(self, folder: str) -> None:
        self._download()
        super().save(folder)

    def _cast(self, forward: program.Forward) -> None:
        if self.job.precision == "float16":
            with programs.tracing():
                ipu.cast_to_half(forward.program)

    def _compile(self, forward: program.Forward, fetches: list, evaluates: list | None) -> None:
        self._download()
        strategy = ipu_common.strategy_for(self.job, training=evaluates is None)
        self._session, self._evaluates = ipu.Compiled(forward.program, forward.feeds, fetches, strategy), evaluates

    def _download(self) -> None:
        if self._session and self._evaluates is None:
            ipu.weights_to_host()
