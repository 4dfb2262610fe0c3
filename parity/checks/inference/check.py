"""An export through the predictor, with its passes on and off, and then each of its ops alone."""

from __future__ import annotations

import bisect
import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from parity.backends.base import Target
from parity.backends.cpu import REFERENCE
from parity.cases.inference import Deployment, Input
from parity.cases.training import Workload
from parity.checks.base import INTERRUPTIONS, Check, interrupted
from parity.checks.inference import files
from parity.checks.training.check import rounding_of
from parity.checks.training.job import prepare
from parity.checks.training.ops import OpsOfRun
from parity.errors import Unsupported, UsageError
from parity.judge.inference import Outputs, Truth, top1_changes
from parity.judge.training.rounding import PROBES
from parity.protocol.devices import Placement
from parity.protocol.inference import Export, Optimised
from parity.protocol.log import LEGACY_TRACE
from parity.protocol.recording import Observation
from parity.protocol.training import Probe
from parity.result import Mismatch
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError, WorkerCrash
from parity.runner.worker import Worker
from parity.verdict.evidence import Evidence, OfModel

PASSES_OFF = "passes off"
_REFERENCE = "parity.worker.inference.reference"
_PREDICTOR = "parity.worker.inference.predictor"
_TRAINING_STEPS = 3  # enough to move every weight and statistic from where it began
_SHIFT = 96  # its exponential overflows float32
_LARGEST_EMBEDDED = 1 << 20  # bytes
_FEW_PROBES = 4  # once an op is known to be wrong, the outputs only add to the picture


@dataclass(frozen=True, kw_only=True)
class InferenceCheck(Check):
    deployment: Deployment
    kind: str = "infer"

    def run(self, pool: WorkerPool) -> Evidence:
        return InferenceTrial(self, pool).run()


@dataclass
class Prediction:
    """What one predictor made of all the calls."""

    optimised: Optimised = field(default_factory=lambda: Optimised([], Placement()))
    outputs: list[Outputs] = field(default_factory=list)
    placement: Placement = field(default_factory=Placement)
    error: Exception | None = None


class InferenceTrial:
    """One run of a check. A diagnosis can ask it for more predictions, until the reference loads another model."""

    def __init__(self, check: InferenceCheck, pool: WorkerPool) -> None:
        self._deployment, self._target, self._pool = check.deployment, check.target, pool
        _require_versions(check, pool)
        self._folder = tempfile.TemporaryDirectory(dir=pool.scratch, ignore_cleanup_errors=True)
        self._rounding = rounding_of(check.target, pool.settings)
        self._notes: list[str] = []
        self.ops = OpsOfRun(pool, check.target)
        self._export, feed, specs = self._prepare_export()
        outputs, obstacle = self._reference("settle_dtype", inputs=list(feed.values()))
        if obstacle:
            self._notes.append(f"judged against float32, since float64 raised {obstacle}")
        first = feed, self._truth(feed, outputs)
        self._calls = [first, *self._at_another_size(specs, feed), first]
        self.optimised, self.plain = Prediction(), Prediction()

    def run(self) -> Evidence:
        self.optimised, self.plain = self.predict(), self.predict(optimise=False)
        # It is a pass that puts ops on oneDNN, so without the passes they are meant to run on the CPU.
        plain = Placement() if self._target.backend.name == "onednn" else self.plain.placement
        evidence = Evidence(placement=self.optimised.placement | plain, under_test=OfModel(), trial=self)
        try:
            self._judge_ops(evidence.placement, self._calls[0][0])
            if not self.ops.wrong and len(self._calls) > 2 and self.is_wrong(self.plain):
                self._judge_ops(evidence.placement, self._calls[1][0])
        except INTERRUPTIONS as error:
            return interrupted(evidence, error)
        evidence = replace(self.ops.evidence(), placement=evidence.placement, under_test=OfModel(), trial=self)
        for prediction, label in ((self.plain, PASSES_OFF), (self.optimised, "")):
            evidence = self._with_outputs(evidence, prediction, label)
        if not evidence.wrong:
            evidence.undecided += self._undecided(evidence.placement)
            evidence.not_run += self._unfused()
        return self._with_details(evidence)

    def predict(self, optimise: bool = True, deleted: Sequence[str] = (), export: Export | None = None) -> Prediction:
        prediction, calls = Prediction(), [feed for feed, _ in self._calls]
        request = {"export": export or self._export, "precision": self._target.precision, "optimise": optimise}
        try:
            with self._worker() as worker:
                passes = {"added": self._deployment.passes, "deleted": list(deleted)}
                replies = worker.stream(f"{_PREDICTOR}:predict", **request, calls=calls, **passes)
                prediction.optimised = next(replies)
                prediction.placement = prediction.optimised.placement
                for reply in replies:
                    prediction.outputs.append(reply.outputs)
                    prediction.placement |= reply.placement
        except INTERRUPTIONS as error:
            prediction.error = error
        return prediction

    def first_op_to_fail(self) -> str | None:
        """The last op of the shortest beginning of the graph with which the predictor raises or crashes.

        Its hooks cannot tell, since it may give up while it builds its instructions.
        """
        if not self._export.program.endswith(".json"):
            return None
        ops, shorter = self._reference("computing_ops"), replace(self._export, program=f"{self._folder.name}/part.json")

        def fails(last: int) -> bool:
            self._reference("export_beginning", last=last, file=shorter.program)
            return self.predict(export=shorter).error is not None

        last = bisect.bisect(range(len(ops)), False, key=fails)
        return ops[last] if last < len(ops) else None

    def reproducer(self) -> list[str] | None:
        """The lines of a script that runs the predictor as this trial does. None if the model is too large for one."""
        is_kept, files = self._export is self._deployment.source, [self._export.program, self._export.weights]
        if not is_kept and sum(Path(file).stat().st_size for file in files if file) > _LARGEST_EMBEDDED:
            return None
        request = {"export": self._export, "precision": self._target.precision, "added": self._deployment.passes}
        calls = [feed for feed, _ in self._calls[: len(self.optimised.outputs) + 1]]
        with self._worker() as worker:
            return worker.call(f"{_PREDICTOR}:reproducer", **request, calls=calls, is_kept=is_kept)

    @property
    def added(self) -> Sequence[str]:
        """The passes that `delete_pass` does not reach."""
        return self._deployment.passes if self._export.program.endswith(".json") else ()

    def is_wrong(self, prediction: Prediction) -> bool:
        return bool(self._with_outputs(Evidence(), prediction, "").wrong)

    def _prepare_export(self) -> tuple[Export, dict[str, np.ndarray], list[files.Spec]]:
        source, inputs, seed = self._deployment.source, list(self._deployment.inputs), self._pool.settings.seed
        random, prefix = np.random.default_rng(seed), f"{self._folder.name}/model"
        if isinstance(source, Workload):
            workload = replace(source, steps=min(source.steps, _TRAINING_STEPS), resume_at=None, options={})
            job = prepare(workload, Target(REFERENCE, "eager", "float32"), self._pool)
            inputs = [Input(values=values) for values in self._reference("export_trained", job=job, prefix=prefix)]
        elif not isinstance(source, Export):
            if not inputs:
                raise UsageError("a Layer is exported for the inputs that it is given, and there are none")
            inputs = [Input(values=_narrowed(files.drawn(operand, "float32", random))) for operand in inputs]
            self._reference(
                "export_layer", code=source, inputs=[operand.values for operand in inputs], prefix=prefix, seed=seed
            )
        export = source if isinstance(source, Export) else files.export_at(Path(prefix))
        try:
            specs = self._reference("begin", export=export, of_layer=export is not source)
        except WorkerCrash:
            raise UsageError(f"{export.program} or its weights are damaged: Paddle crashed as it read them") from None
        return export, files.feed_for(specs, inputs, random), specs

    def _at_another_size(self, specs: list[files.Spec], feed: dict[str, np.ndarray]) -> list[tuple[Any, Truth]]:
        for other in files.at_other_sizes(specs, feed):
            with contextlib.suppress(RemoteError):
                return [(other, self._truth(other, self._reference("outputs", inputs=list(other.values()))))]
        self._notes.append("the model takes no other shape that was tried, so each call had the same")
        return []

    def _truth(self, feed: dict[str, np.ndarray], outputs: Outputs) -> Truth:
        def probe(number: int) -> Outputs:
            return self._reference("outputs", inputs=list(feed.values()), probe=Probe(self._rounding, number, 0))

        return Truth(outputs, probe, self._rounding)

    def _judge_ops(self, launched: Placement, feed: dict[str, np.ndarray]) -> None:
        """A budget for the whole model widens with its depth, and one for each op does not."""
        backend, dtype = self._target.backend, self._target.precision
        if "eager" not in backend.modes or any(
            isinstance(prediction.error, Unsupported) for prediction in (self.optimised, self.plain)
        ):
            return
        try:
            calls = self._reference("calls", inputs=list(feed.values()))
        except Unsupported as reason:
            self._notes.append(f"its ops were not judged alone: {reason}")
        else:
            self.ops.replay(
                [*calls, *_off_centre(calls)], lambda kernel: launched.device.get(kernel, [dtype]), grad=False
            )

    def _with_outputs(self, evidence: Evidence, prediction: Prediction, label: str) -> Evidence:
        """The evidence with the outputs of each call judged, up to the first wrong one."""
        for number, (shown, (feed, truth)) in enumerate(zip(prediction.outputs, self._calls, strict=False)):
            shapes = " ".join(str(list(array.shape)) for array in feed.values())
            sample = ", ".join(filter(None, [f"call {number} on {shapes}", label]))
            score = truth.judge(shown, sample, _FEW_PROBES if self.ops.wrong else PROBES)
            evidence.right += not score.mismatches
            evidence.ratio = max(evidence.ratio or 0.0, score.ratio)
            evidence.undecided += score.undecided
            if score.mismatches:
                return replace(evidence, wrong=[*evidence.wrong, *score.mismatches])
        if prediction.error is None:
            return evidence
        ended = interrupted(Evidence(), prediction.error)
        wrong: list[Mismatch] = [replace(mismatch, sample=label or None) for mismatch in ended.wrong]
        return replace(evidence, wrong=evidence.wrong + wrong, not_run=evidence.not_run + ended.not_run)

    def _undecided(self, launched: Placement) -> list[str]:
        if not any(output.any() for _, truth in self._calls for output in truth.outputs):
            self._notes.append("to try: real inputs")
            return ["every true output is zero or empty, so a device that computes nothing would pass"]
        if not (vague := self._calls[0][1].vague()):
            return []
        unproven = self.ops.unverified(launched) if self.ops.steps else list(launched.device)
        if not unproven:
            self._notes.append("the model is too deep for its own budgets to decide, so its ops did")
            return []
        self._notes.append(f"to try: real inputs, or the rest alone, with parity run --parity-op {','.join(unproven)}")
        return [f"the budget is so wide that zeros would pass for {', '.join(vague)}"]

    def _unfused(self) -> list[str]:
        pattern, fired = self._deployment.fused_by, self.optimised.optimised.fired
        is_fused = not pattern or self.optimised.error or any(re.search(pattern, name) for name in fired)
        return [] if is_fused else ["no pass of this predictor fuses it"]

    def _with_details(self, evidence: Evidence) -> Evidence:
        shown = self.optimised.outputs[0] if self.optimised.outputs else []
        changed, total = top1_changes(shown, self._calls[0][1].outputs)
        details = {"passes": self.optimised.optimised.fired, "calls": len(self._calls)}
        notes = [f"top-1 answers that changed: {changed} of {total}"] if total else []
        if self.ops.steps and not self.ops.wrong:
            notes.append(f"verified: {self.ops.verified()}")
        details |= {"top1": {"changed": changed, "of": total}, "ops": self.ops.coverage()}
        return replace(evidence, notes=[*self._notes, *notes], details=details)

    @contextlib.contextmanager
    def _worker(self) -> Iterator[Worker]:
        """A pass or a fused kernel may damage a process, so each predictor has its own where that is cheap."""
        backend, is_legacy = self._target.backend, self._export.program.endswith(".pdmodel")
        if is_legacy or backend.forkable:
            with self._pool.fresh(backend, {"GLOG_vmodule": LEGACY_TRACE} if is_legacy else None) as worker:
                yield worker
        else:
            yield self._pool.worker(backend)

    def _reference(self, function: str, /, **arguments: Any) -> Any:
        return self._pool.reference().call(f"{_REFERENCE}:{function}", **arguments)


def _require_versions(check: InferenceCheck, pool: WorkerPool) -> None:
    reference, tested = (Version(pool.facts(backend).paddle_version) for backend in (REFERENCE, check.target.backend))
    if reference.major == 2:
        raise Unsupported(f"the reference needs Paddle 3 to run an export, and has {reference}")
    is_older = tested.major and tested.release[:2] < reference.release[:2]  # a build from source is 0.0.0
    if is_older and not isinstance(check.deployment.source, Export):
        raise Unsupported(
            f"the reference would export the model, and Paddle {tested} cannot read what {reference} writes"
        )


def _off_centre(calls: Sequence[Observation]) -> Iterator[Observation]:
    """Yields calls with shifted inputs.

    A shift leaves these ops' results the same, but breaks an unstable formula, as a later input of the model might.
    """
    for call in {call.name: call for call in calls if call.name in ("softmax", "log_softmax", "layer_norm")}.values():
        x, *others = call.arrays
        yield replace(call, arrays=[replace(x, data=x.data + np.float32(_SHIFT)), *others])


def _narrowed(values: np.ndarray) -> np.ndarray:
    """NumPy's floats are float64 by default, but a Layer's weights are float32."""
    return values.astype(np.float32) if values.dtype == np.float64 else values
