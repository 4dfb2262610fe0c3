"""From the audit of each rank to evidence: for each kernel and dtype, and for all that ran and was not judged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parity.backends.base import Backend
from parity.cases.kernels import main_launch
from parity.checks.collectives.joining import Joined
from parity.checks.ops.audit import Audit
from parity.families import BOOKKEEPING, DRAWING, HEAVY
from parity.protocol.collectives import Exchange
from parity.protocol.devices import Launch, Placement
from parity.protocol.recording import IN_GRAPH, Losses, Unseen, Watched
from parity.result import Failure, Mismatch, Result, Subject, Verdict
from parity.session import Session
from parity.verdict.evidence import Evidence, OfKernels
from parity.vocabulary import abridged, split_kernel
from parity.watch.recording import Recording

_MOST_NAMED = 6
_WHOLE = Launch("model", "", on_device=True)  # stands for the script, in a result that is of no one kernel


class Verdicts:
    def __init__(self, session: Session, backend: Backend, recording: Recording) -> None:
        self._session, self._backend, self._recording = session, backend, recording
        self.audits: dict[Watched, Audit] = {}
        self.losses: dict[Watched, dict[int, float]] = {}  # by step
        self._unseen: dict[Watched, dict[str, str]] = {}  # why each thing that ran could not be seen, by its name
        self._collectives, self._wrong_entries = Joined(), set[str | None]()

    def catch_up(self) -> Iterator[str]:
        """Judge what has been recorded since the last call. Yields a line for each kernel when it first goes wrong."""
        pool = self._session.pool
        for name, entry in self._recording.unread_entries():
            process = self._recording.processes[name]
            audit = self.audits.setdefault(process, Audit(pool, self._backend))
            if isinstance(entry, Unseen):
                self._unseen.setdefault(process, {})[entry.name] = entry.why
            elif isinstance(entry, Exchange):
                for first in (
                    mismatch
                    for mismatch in self._collectives.add([entry])[:1]
                    if mismatch.kernel not in self._wrong_entries
                ):
                    self._wrong_entries.add(first.kernel)
                    yield f"{first.kernel} went wrong: {first}"
            elif isinstance(entry, Losses):
                self.losses.setdefault(process, {}).update(zip(entry.steps, entry.values.tolist(), strict=False))
            else:
                reported, before = {call.kernel for call in audit.wrong}, len(audit.wrong)
                with pool.case():
                    audit.add([entry], name)
                for call in (call for call in audit.wrong[before:] if call.kernel not in reported):
                    first = replace(call.trial.wrong[0].mismatches[0], step=call.seen.site.step)
                    yield f"{call.kernel} went wrong: {_with_rank(first, process)}"

    def results(self, has_device: bool) -> Iterator[Result]:
        """Yields the wrong kernels' results first, in the order of running."""
        for process, launch, evidence in (*self._of_collectives(True), *self._evidence(), *self._of_the_end()):
            id, subject = self._named(process, launch)
            yield self._labelled(self._session.conclude(id, subject, evidence, self._backend if has_device else None))

    def results_so_far(self) -> Iterator[Result]:
        """While the script runs, with no diagnosis."""
        for process, launch, evidence in (*self._of_collectives(False), *self._evidence()):
            yield self._labelled(self._session.decide(*self._named(process, launch), evidence))

    def _named(self, process: Watched, launch: Launch) -> tuple[str, Subject]:
        (name, variant), rank = split_kernel(launch.kernel), "" if process.rank is None else f"rank{process.rank}"
        id = "watch:" + "-".join(filter(None, [launch.kernel, launch.dtype, "cpu" * (not launch.on_device), rank]))
        return id, Subject(
            name, "watch", variant, self._backend.name, "eager", launch.dtype or "float32", process.paddle
        )

    def _labelled(self, result: Result) -> Result:
        return replace(result, device=self._backend.device, simulated=self._backend.simulated)

    def _evidence(self) -> Iterator[tuple[Watched, Launch, Evidence]]:
        for process, audit in sorted(self.audits.items(), key=lambda pair: pair[0].rank or 0):
            for launch in dict.fromkeys([*(main_launch(call.seen) for call in audit.wrong), *audit.scores]):
                if _deserves_result(launch, audit):
                    yield process, launch, _of_kernel(process, launch, audit)
            for name, why in (dict.fromkeys(audit.graphs, IN_GRAPH) | self._unseen.get(process, {})).items():
                yield process, replace(_WHOLE, kernel=name), Evidence(undecided=[f"it was not judged: {why}"])
            if elsewhere := _work_done_elsewhere(audit):
                why = f"the model ran on the CPU: {abridged(elsewhere, _MOST_NAMED)}"
                yield process, _WHOLE, Evidence(undecided=[why], placement=Placement.from_launches(audit.scores))

    @property
    def _all_ranks(self) -> Watched:
        return replace(next(iter(self.audits), Watched(0, None, "")), rank=None)

    def _of_collectives(self, is_final: bool) -> Iterator[tuple[Watched, Launch, Evidence]]:
        for entry, dtype, evidence in self._collectives.evidence(is_final):
            yield self._all_ranks, Launch(entry, dtype, on_device=True), evidence

    def _of_the_end(self) -> Iterator[tuple[Watched, Launch, Evidence]]:
        any_process = self._all_ranks
        if stops := self._recording.stops():
            why = f"watching had to stop while the script went on: {'; '.join(stops)}"
            yield any_process, replace(_WHOLE, kernel="the rest of the run"), Evidence(undecided=[why])
        for kernel, how in self._recording.deaths().items():
            crash = Mismatch("", note=how, failure=Failure.CRASH, kernel=kernel or None)
            yield any_process, replace(_WHOLE, kernel=kernel or "script"), Evidence(wrong=[crash])


def must_be_tested(result: Result) -> bool:
    """The device computed nothing in a kernel that fell back, so that leaves no gap."""
    return result.verdict is not Verdict.FALLBACK


def _deserves_result(launch: Launch, audit: Audit) -> bool:
    """Launches that cannot matter, and what the script itself put on the CPU, are only listed in the account."""
    score = audit.scores[launch]
    return (
        bool(score.summary.judged or score.raised or audit.count.gaps[launch]) if launch.on_device else score.fell_back
    )


def _of_kernel(process: Watched, launch: Launch, audit: Audit) -> Evidence:
    score, count = audit.scores[launch], audit.count
    evidence, launches = score.summary.evidence(), max(count.launched[launch], count.judged[launch])
    raised = [score.raised] if score.raised else []
    if not launch.on_device:
        evidence.right, evidence.missing_kernel = evidence.right or 1, [*evidence.missing_kernel, *raised]
    elif raised:
        evidence.wrong += raised
    elif gaps := count.gaps[launch]:
        evidence.undecided.append(f"{gaps} of its {launches} launches were not judged: {count.reasons[launch]}")
    truth = "the CPU in float64" if score.by_the_cpu else "the definition" if score.summary.judged else None
    details: dict[str, Any] = {"rank": process.rank, "launches": launches, "judged": count.judged[launch]}
    details |= {"truth": truth} | next((vars(call.seen.site) for call in (*score.wrong, *score.inherited)), {})
    return replace(
        evidence,
        wrong=[_with_rank(mismatch, process) for mismatch in evidence.wrong],
        inherited=[_with_rank(mismatch, process) for mismatch in evidence.inherited],
        placement=Placement.from_launches([launch]),
        under_test=OfKernels([launch.kernel]),
        users_own=True,
        kernel=launch.kernel,
        details=details,
        trial=audit,
    )


def _work_done_elsewhere(audit: Audit) -> list[str]:
    """The model's heavy kernels that ran on the CPU, if what the device did was no more than a stray part.

    They are its products, or if it has none, all that compute. Some may fall back, but not all. And the script itself
    must not put more of them on the CPU than on the device.
    """
    launched = audit.count.launched
    floats = (launch for launch in launched if "float" in launch.dtype)
    computing = [
        launch for launch in floats if not (BOOKKEEPING.fullmatch(launch.kernel) or DRAWING.match(launch.kernel))
    ]
    heavy = [launch for launch in computing if HEAVY.search(launch.kernel)] or computing
    on_cpu = [launch for launch in heavy if not launch.on_device]
    on_device = sum(launched[launch] for launch in heavy if launch.on_device)
    by_choice = sum(launched[launch] for launch in on_cpu if not audit.scores[launch].fell_back)
    return list(dict.fromkeys(launch.kernel for launch in on_cpu)) if not on_device or by_choice > on_device else []


def _with_rank(mismatch: Mismatch, process: Watched) -> Mismatch:
    if process.rank is None:
        return mismatch
    return replace(mismatch, sample=", ".join(filter(None, [f"rank {process.rank}", mismatch.sample])))
