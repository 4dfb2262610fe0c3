"""From the audit of each rank to results, one for each kernel and dtype, and to what was and was not verified."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parity.backends.base import Backend
from parity.cases.kernels import main_launch, where
from parity.checks.audit import Audit, KernelScore
from parity.known.entries import Known
from parity.protocol import DRAWS, Launch, Placement, Watched
from parity.result import Failure, Mismatch, Result, Subject
from parity.runner.lab import Lab
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence, OfKernels
from parity.vocabulary import abridged
from parity.watch.recording import Recording

_MOST_NAMED = 12


class Verdicts:
    def __init__(self, lab: Lab, backend: Backend, recording: Recording) -> None:
        self._lab, self._backend, self._recording = lab, backend, recording
        self.audits: dict[Watched, Audit] = {}

    def catch_up(self) -> Iterator[str]:
        """Judge what has been recorded since the last call. Yields a line for each kernel when it first goes wrong."""
        for process, entry in self._recording.unread_entries():
            audit = self.audits.setdefault(process, Audit(self._lab, self._backend))
            reported, before = {each.kernel for each in audit.wrong}, len(audit.wrong)
            with self._lab.case():
                audit.add([entry])
            for wrong in (each for each in audit.wrong[before:] if each.kernel not in reported):
                yield f"{wrong.kernel} went wrong: {_with_rank(wrong.mismatches[0], process)}"

    def results(self, known: Known | None) -> Iterator[Result]:
        """Yields the wrong kernels' results first, in the order of running. Each has its audit as its `trial`."""
        for process, audit in sorted(self.audits.items(), key=lambda each: each[0].rank or 0):
            for launch in dict.fromkeys([*(main_launch(each.seen) for each in audit.wrong), *audit.scores]):
                score = audit.scores[launch]
                if _deserves_result(launch, score):
                    yield self._result(process, launch, _evidence(process, launch, score, audit), known)
        if kernel := self._recording.about.last_kernel:
            crash = Mismatch("", note=f"the script died in {kernel}", failure=Failure.CRASH, kernel=kernel)
            process = next(iter(self.audits), Watched(0, None, ""))
            yield self._result(replace(process, rank=None), Launch(kernel, "", True), Evidence(wrong=[crash]), known)

    def account(self) -> dict[str, Any]:
        """What was and was not judged on each rank, as the report stores it."""
        ranks = [
            {
                "rank": process.rank,
                "steps": audit.steps,
                **audit.coverage(),
                "not_judged": audit.unjudged(),
                "on_the_cpu": {x.kernel: score.seen for x, score in audit.scores.items() if not x.on_device},
                "graphs": dict(audit.graphs),
                "first_not_finite": _first_overflow(audit),
            }
            for process, audit in self.audits.items()
        ]
        return {"command": self._recording.about.command, "status": self._recording.about.status, "ranks": ranks}

    def _result(self, process: Watched, launch: Launch, evidence: Evidence, known: Known | None) -> Result:
        name, backend = launch.kernel.removesuffix("_grad"), self._backend
        variant = "grad" if name != launch.kernel else ""
        subject = Subject(name, "watch", variant, backend.name, "eager", launch.dtype or "float32", process.paddle)
        outcome = decide(subject, evidence, known.about(subject) if known else (), self._lab.settings.strict)
        parts = [
            launch.kernel,
            launch.dtype,
            "" if launch.on_device else "cpu",
            "" if process.rank is None else f"rank{process.rank}",
        ]
        id = f"watch:{'-'.join(filter(None, parts))}"
        return Result(**vars(outcome), **subject._asdict(), id=id, device=backend.device, simulated=backend.simulated)


def _deserves_result(launch: Launch, score: KernelScore) -> bool:
    """Random draws, and what the script itself put on the CPU, get no result. Only the account lists them."""
    if not launch.on_device:
        return score.fell_back
    return bool(score.judged or score.raised) or ("float" in launch.dtype and score.unjudged_because != DRAWS)


def _evidence(process: Watched, launch: Launch, score: KernelScore, audit: Audit) -> Evidence:
    wrong, inherited = (
        [_with_rank(x, process) for each in calls for x in each.mismatches] for calls in (score.wrong, score.inherited)
    )
    wrong += [_with_rank(score.raised, process)] if score.raised else []
    details: dict[str, Any] = {"rank": process.rank, "launches": max(score.seen, score.judged), "judged": score.judged}
    details["truth"] = "the CPU in float64" if score.by_the_cpu else "the definition" if score.judged else None
    for first in (*score.wrong, *score.inherited)[:1]:
        details |= vars(first.seen.site)
    undecided = ["its budget would let zeros pass"] if score.judged and not (score.conclusive or wrong) else []
    if launch.on_device and not (score.judged or wrong):
        undecided = [f"it was not judged: {audit.unjudged().get(launch.kernel)}"]
    return Evidence(
        right=score.right or not launch.on_device,
        wrong=wrong if launch.on_device else [],
        stranded=[] if launch.on_device else wrong,
        inherited=inherited,
        undecided=undecided,
        placement=Placement.of([launch]),
        under_test=OfKernels([launch.kernel]),
        ratio=score.ratio if score.judged else None,
        kernel=launch.kernel,
        details=details,
        trial=audit,
    )


def _with_rank(mismatch: Mismatch, process: Watched) -> Mismatch:
    if process.rank is None:
        return mismatch
    return replace(mismatch, sample=", ".join(filter(None, [f"rank {process.rank}", mismatch.sample])))


def _first_overflow(audit: Audit) -> dict[str, Any] | None:
    if not audit.first_overflow:
        return None
    seen, honest = audit.first_overflow
    kernel = main_launch(seen).kernel
    scaled = honest and audit.loss_scaled and seen.in_backward
    return {"kernel": kernel, **vars(seen.site), "where": where(seen), "honest": honest, "under_loss_scaler": scaled}


def summary_lines(account: dict[str, Any]) -> Iterator[str]:
    """The account, for the terminal."""
    for rank in account["ranks"]:
        steps = rank["steps"] or [0]
        whose = "" if rank["rank"] is None else f"rank {rank['rank']}, "
        yield (
            f"{whose}steps {steps[0]} to {steps[-1]}: judged {rank['judged']:,} of {rank['launches']:,} floating-point "
            f"launches on the device, in {rank['kernels_judged']} of their {rank['kernels']} kernels"
        )
        for why in dict.fromkeys(rank["not_judged"].values()):
            kernels = [kernel for kernel, reason in rank["not_judged"].items() if reason == why]
            yield f"  not judged, since {why}: {abridged(kernels, _MOST_NAMED)}"
        if on_cpu := rank["on_the_cpu"]:
            yield f"  {sum(on_cpu.values()):,} more ran on the CPU: {abridged(list(on_cpu), _MOST_NAMED)}"
        if graphs := [f"{name} ({count} calls)" for name, count in rank["graphs"].items()]:
            named = abridged(graphs, _MOST_NAMED)
            yield f"  not judged, since the ops inside to_static or a program cannot be seen: {named}"
        if first := rank["first_not_finite"]:
            yield f"  the first NaN or infinity came from {first['kernel']} (step {first['step']}, {first['where']})"
            yield f"    {_meaning(first)}"


def _meaning(first: dict[str, Any]) -> str:
    if first["under_loss_scaler"]:
        return "It is an honest overflow of a scaled gradient. The loss scaler skips such a step."
    if first["honest"]:
        return "Honest arithmetic gives one too on those inputs, so look at the model or its precision."
    return "Its inputs were finite, and the result was not shown to be right."
