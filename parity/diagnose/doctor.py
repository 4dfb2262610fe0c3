"""Adding to each failure what there is to do about it: a kernel with its cause and reproducer, or a declaration."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from parity.backends.base import Backend, Target
from parity.calls.answers import is_poisoned
from parity.checks.base import Check, execute
from parity.checks.collectives.check import CollectiveCheck
from parity.checks.fallback import NO_MEMORY
from parity.checks.inference.check import InferenceTrial
from parity.checks.ops.audit import Audit
from parity.checks.ops.check import REPEATS
from parity.checks.ops.trial import Trial as OpTrial
from parity.checks.programs.check import ProgramTrial
from parity.checks.runtime.check import RuntimeCheck
from parity.checks.training import statements
from parity.checks.training.check import TrainingTrial
from parity.checks.training.ops import RECORD
from parity.diagnose import programs
from parity.diagnose.blames import BEYOND_THE_KERNELS, as_logged, blamed, no_culprit, of_statement, unfinished
from parity.diagnose.collectives import CollectiveFaults
from parity.diagnose.examination import Examination, Examiner
from parity.diagnose.leniency import Leniency
from parity.diagnose.locate import Culprit, Launched, Locator
from parity.diagnose.observed import Retrial
from parity.diagnose.passes import faulty_passes, with_instruction
from parity.diagnose.poison import Hunter
from parity.diagnose.repeatability import with_unrepeatable_marked
from parity.diagnose.root_cause import RootCauses
from parity.diagnose.runtime import RuntimeFaults, has_ranks, own_blames
from parity.diagnose.symptoms import by_symptom, with_lost_nans
from parity.families import ENTRIES, HELPERS
from parity.judge.causes import CAUSES
from parity.protocol.devices import Launch
from parity.result import Action, Blame, Failure, Result, Severity
from parity.runner.pool import WorkerPool
from parity.vocabulary import compute_dtype


class Doctor:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._locator = pool, Locator(pool)
        self._causes, self._hunter = RootCauses(pool, self._locator), Hunter(pool)
        self._leniency, self._examiner = Leniency(pool), Examiner()
        self._retrial = Retrial(self._locator, self._causes, self._leniency, self._examiner)
        self._thorough = Locator(pool, repeats_graphs=True)  # a predictor has no eager run to compare with
        self._runtime, self._collectives = RuntimeFaults(pool), CollectiveFaults(pool)
        self._confirmed: set[tuple[Backend, str | None, Failure]] = set()

    def diagnose(self, check: Check, result: Result) -> Result:
        """The runtime is probed last, since that would disturb a process that a kernel has spoilt."""
        bare = replace(result, trial=None, preceded_by=[])
        if not result.faults:
            return bare
        if isinstance(check, RuntimeCheck):
            self._runtime.remember(check, result)
            entry = self._runtime.find_entry(check, result)
            return blamed(bare, list(map(Examination, [entry] if entry else own_blames(result))))
        if not (entry := self._runtime.find_entry(check, result, may_probe=False)):
            diagnosed = self._diagnose_safely(check, result, bare)
            if not (entry := self._runtime.find_entry(check, result)):
                return diagnosed
        return blamed(_put_down_to(entry, bare), [Examination(_as_relied_on(entry))])

    def confirm_missing_kernels(self, check: Check, result: Result) -> Result:
        """A fallback copies its tensors to the host and back, so a broken copy looks like a kernel to register."""
        entry = self._runtime.find_entry(check, result)
        return replace(_put_down_to(entry, result), blames=[_as_relied_on(entry)]) if entry else result

    def _diagnose_safely(self, check: Check, result: Result, bare: Result) -> Result:
        began, requests = time.monotonic(), self._pool.worker(check.target).requests
        try:
            with self._pool.case():
                diagnosed = with_unrepeatable_marked(check, self._diagnose(check, result), self._pool)
            seconds = round(result.seconds + time.monotonic() - began, 4)
            return replace(diagnosed, trial=None, preceded_by=[], seconds=seconds)
        except Exception as error:  # the failure itself must be reported, whatever becomes of this
            return unfinished(bare, error)
        finally:
            self._clear_up(check, result, requests)

    def diagnose_observed(self, result: Result, backend: Backend | None) -> Result:
        """A result that no check gave, such as a watched kernel's. With no device, wrong calls are only described."""
        bare, audit = replace(result, trial=None), result.trial
        if not result.faults:
            return bare
        own = Launch(result.kernel or "", result.precision, on_device=True)
        calls = audit.scores[own].wrong if audit else []
        try:
            with self._pool.case(), self._leniency.towards(backend) if backend else contextlib.nullcontext():
                if all(fault.shared for fault in result.faults):
                    return blamed(bare, self._of_shared(result))
                if not calls:  # it crashed, or raised in a backward pass
                    return blamed(bare, [Examination(as_logged(result))])
                if not backend:
                    return blamed(bare, [self._examiner.describe(Culprit.of_call(calls[0]))])
                return blamed(bare, self._retrial.of_calls(result, calls, audit))
        except Exception as error:  # the failure itself must be reported, whatever becomes of this
            return unfinished(bare, error)

    def _of_shared(self, result: Result) -> list[Examination]:
        """No experiment on the device can tell more of a fault that the CPU has too."""
        trial, cause, kernels = result.trial, CAUSES["shared"], {fault.kernel for fault in result.faults}
        if isinstance(trial, TrainingTrial) and trial.wrong_statement:
            return [Examination(of_statement(trial.wrong_statement, "autograd", "Finite differences disagree with it"))]
        if isinstance(trial, OpTrial):
            culprits = [Culprit(trial.kernel, _with_faults_alone(replace(trial, wrong=trial.inherited), result))]
        else:
            scores = (trial if isinstance(trial, Audit) else trial.ops).scores.values()
            culprits = [
                Culprit.of_call(call) for score in scores for call in score.inherited[:1] if call.kernel in kernels
            ]
        return [self._examiner.describe(culprit, cause) for culprit in culprits] or [
            Examination(Blame(Action.FIX, None, cause))
        ]

    def _clear_up(self, check: Check, result: Result, requests_before: int) -> None:
        """The experiments have run faulty kernels, whose damage must not reach the next check."""
        worker = self._pool.worker(check.target)
        wrong = result.trial.wrong if isinstance(result.trial, OpTrial) else []
        # A process is kept where it can be, since the damage of a kernel that passed shows only while it lives.
        harmless = worker.requests == requests_before and wrong and all(record.answer.raised for record in wrong)
        if (worker.forked and not harmless) or any(record.answer.sticky for record in wrong):
            worker.close()

    def _diagnose(self, check: Check, result: Result) -> Result:
        if isinstance(check, CollectiveCheck):
            return blamed(result, self._of_collective(check, result))
        if in_entries := [fault for fault in result.faults if ENTRIES.match(fault.kernel or "")]:
            return blamed(result, list(map(Examination, own_blames(replace(result, mismatches=in_entries)))))
        if all(fault.shared for fault in result.faults):
            return blamed(result, self._of_shared(result))
        if has_ranks(check) and (entries := self._collectives.under_training(check.target.backend)):
            return blamed(result, list(map(Examination, entries)))
        if result.faults[0].failure is Failure.TIMEOUT:  # each experiment might hang too
            return blamed(result, list(map(Examination, self._ending_hang(check) or [as_logged(result)])))
        if isinstance(result.trial, ProgramTrial):
            with self._leniency.towards(check.target.backend):
                return blamed(result, self._of_programs(check, result))
        crashed = any(fault.failure is Failure.CRASH for fault in result.faults)
        if not (crashed and self._crashing_copy(check)) and not self._recurs(check, result):
            if copy := [copy for visit in result.preceded_by for copy in self._crashing_copy(visit.check)]:
                return blamed(result, self._examiner.examined(result, copy[:1]))
            if kernel := self._hunter.poisoner(check, result.preceded_by):
                why = f"{result.title} is right in a new process, and goes wrong after {kernel} has run."
                return blamed(result, [Examination(Blame(Action.FIX, kernel, CAUSES["damages_process"], why))])
            result = replace(result, notes=[*result.notes, "it did not go wrong again in a new process"])
        with self._leniency.towards(check.target.backend):
            if isinstance(result.trial, OpTrial) and (faulty := _with_faults_alone(result.trial, result)).wrong:
                return self._of_op(result, faulty)
            if isinstance(result.trial, InferenceTrial):
                return blamed(result, self._of_inference(check, result, result.trial))
            if isinstance(result.trial, TrainingTrial) and result.faults[0].failure.has_result:
                return self._of_training(check, result)
            return blamed(result, self._of_interruption(check.target, result))

    def _of_collective(self, check: Check, result: Result) -> list[Examination]:
        """Its entry is innocent if it goes wrong only where Paddle also launches a kernel that is wrong alone."""
        if result.trial and all(sample.around for sample in result.trial):
            launched = {kernel: dtypes for sample in result.trial for kernel, dtypes in sample.around.items()}
            self._pool.turn_to(check.target.backend, keeps_ranks=False)
            if culprits := _catalogued(self._locator, check.target.backend, launched, in_graph=False):
                return self._examiner.examined(result, _without_echoes(culprits))
        return list(map(Examination, self._collectives.blames(check.target.backend, result)))

    def _ending_hang(self, check: Check) -> list[Blame]:
        """The one trait that can make a loop run for ever, if the check ends once that is declared."""
        if check.target.precision != "int64":
            return []
        with self._leniency.towards(check.target.backend):
            narrow = self._leniency.declaring("narrow_int64")
            return narrow if narrow and not execute(check, self._pool).faults else []

    def _crashing_copy(self, check: Check) -> list[Culprit]:
        return [transfer for transfer in self._locator.transfers(check.target) if transfer.symptom.cause == "crashes"]

    def _recurs(self, check: Check, result: Result) -> bool:
        """Whether the failure is the check's own, and not the work of an earlier one in its process."""
        worker, fault, trial = self._pool.worker(check.target), result.faults[0], result.trial
        faulty = _with_faults_alone(trial, result).wrong if isinstance(trial, OpTrial) else []
        key = check.target.backend, fault.kernel, fault.failure
        if not result.preceded_by or (faulty and key in self._confirmed):
            return True
        # With no wrong sample to show, it went wrong only in a batch or a run, and that may have been another's doing.
        doubtful = not fault.failure.has_result and (
            not faulty or any(record.answer.crashed or record.answer.sticky for record in faulty)
        )
        if faulty and not doubtful and all(record.answer.raised for record in faulty):
            return True  # the canary was tried after each exception
        if not (doubtful or (worker.forked and faulty) or (worker.alive and worker.canary and is_poisoned(worker))):
            return True
        worker.close()
        recurs = False
        if faulty:  # one sample is usually enough
            (repeated := trial.empty_copy()).add([faulty[0].sample], REPEATS["quick"])
            recurs = bool(repeated.wrong)
        recurs = recurs or bool(execute(check, self._pool).faults)
        if recurs and fault.kernel:
            self._confirmed.add(key)
        return recurs

    def _of_op(self, result: Result, trial: OpTrial) -> Result:
        declarations, trial = self._leniency.explain(trial)
        examinations = []
        for group in by_symptom(trial).values():
            at_edges = all(record.sample.is_edge for record in group.wrong)
            late = list(map(Examination, self._hunter.blames_for_late_crash(group)))
            culprits = [] if late else self._causes.find(group)
            examined = late or self._examiner.examined(result, culprits)
            for examination in examined or [Examination(no_culprit(group.target.backend, result))]:
                severity = Severity.from_edges([at_edges or examination.blame.severity is Severity.EDGE])
                own = with_lost_nans(group).wrong if examination.blame.cause == CAUSES["nan_handling"] else []
                blame = replace(examination.blame, severity=severity).showing((own or group.wrong)[0].mismatches[0])
                examinations.append(replace(examination, blame=blame))
            in_graph = culprits and result.mode != "eager" and culprits[0].trial.target.mode == result.mode
            if in_graph and "eager" in trial.target.backend.modes:
                result = replace(
                    result, notes=[*result.notes, f"it is right in eager mode, so look at {BEYOND_THE_KERNELS}"]
                )
        return blamed(result, [*examinations, *map(Examination, declarations)])

    def _sufficient_declarations(self, check: Check) -> list[Examination]:
        """The traits of the device's arithmetic, if the check passes once they are declared."""
        declarations = self._leniency.relevant(check.target)
        return list(map(Examination, declarations)) if declarations and not execute(check, self._pool).faults else []

    def _of_programs(self, check: Check, result: Result) -> list[Examination]:
        if declarations := self._sufficient_declarations(check):
            return declarations
        examinations = programs.examine(result, result.trial, self._locator, self._examiner)
        return list(examinations) or self._of_interruption(check.target, result)

    def _of_training(self, check: Check, result: Result) -> Result:
        backend, judged = check.target.backend, result
        if declarations := self._leniency.relevant(check.target):
            judged = execute(check, self._pool)
            if not judged.faults:
                return blamed(result, list(map(Examination, declarations)))
        if isinstance(judged.trial, TrainingTrial) and judged.trial.ops.wrong:
            return blamed(result, self._retrial.of_run(result, judged.trial.ops))
        culprits = list(self._culprits_of_training(backend, judged)) if isinstance(judged.trial, TrainingTrial) else []
        examinations = self._examiner.examined(result, _without_echoes(culprits))
        examinations = [
            replace(examination, blame=replace(examination.blame, severity=Severity.ORDINARY))
            for examination in examinations
        ]
        may_locate = not examinations and check.users_own and "eager" in backend.modes
        if may_locate and (wrong := statements.in_graph(result.trial.job, check.target, self._pool)):
            blame = of_statement(
                wrong, "to_static", f"Each op is right alone, but {wrong.what} differs from eager mode"
            )
            return blamed(replace(result, details=result.details | statements.details_of(wrong)), [Examination(blame)])
        return blamed(result, examinations or [Examination(no_culprit(backend, result))])

    def _of_inference(self, check: Check, result: Result, trial: InferenceTrial) -> list[Examination]:
        backend = check.target.backend
        if trial.ops.wrong:
            return self._retrial.of_run(result, trial.ops)
        if declarations := self._sufficient_declarations(check):
            return declarations
        if trial.optimised.optimised.ran and not trial.is_wrong(trial.plain) and (blame := faulty_passes(trial)):
            return [Examination(with_instruction(blame, trial, backend))]
        if not result.faults[0].failure.has_result:
            first, *others = self._of_interruption(check.target, result)
            return [replace(first, blame=with_instruction(first.blame, trial, backend)), *others]
        alone = _catalogued(self._thorough, backend, trial.plain.placement.device, in_graph=True)
        return self._examiner.examined(result, _without_echoes(alone)) or [Examination(no_culprit(backend, result))]

    def _culprits_of_training(self, backend: Backend, result: Result) -> Iterator[Culprit]:
        launched, trial = result.placement.device, result.trial
        at: tuple[int, Any] = min(
            trial.suspects.items(), key=lambda observed: observed[0] != result.faults[0].step, default=(0, {})
        )
        replayed = self._locator.in_model(backend, launched, trial.job, at)
        catalogued = _catalogued(self._locator, backend, launched, in_graph=not replayed and result.mode != "eager")
        # The catalogue's samples say more of the cause; the model's own calls say which kernel comes first, and where.
        by_name = {culprit.kernel: culprit for culprit in reversed(catalogued)}
        for culprit in (
            *(replace(by_name.get(culprit.kernel, culprit), layer=culprit.layer) for culprit in replayed),
            *catalogued,
        ):
            yield from (replace(root_cause, layer=culprit.layer) for root_cause in self._causes.confirm(culprit))
        if not (replayed or catalogued):
            yield from filter(_could_mislead, self._causes.helpers.broken(backend, compute_dtype(result.precision)))

    def _of_interruption(self, target: Target, result: Result) -> list[Examination]:
        """Diagnose an exception or a crash outside any one sample. The worker's log may have named the kernel."""
        backend, fault, dtype = target.backend, result.faults[0], compute_dtype(result.precision)
        error = fault.note.removeprefix("raised ") if fault.failure is Failure.EXCEPTION else ""
        if helpers := self._causes.helpers.raising(backend, dtype, error, fault.kernel):
            return self._examiner.examined(result, helpers)
        like = ("crashes",) if fault.failure is Failure.CRASH else ("raises", "sticky")
        dtypes = list(dict.fromkeys([dtype, "float32"]))

        def alone() -> Iterator[Culprit]:
            logged = {fault.kernel: dtypes} if fault.kernel else {}
            yield from self._locator.run_alone(backend, logged)
            yield from self._locator.transfers(target)
            if target.mode != "eager" and "static" in backend.modes:
                yield from self._locator.run_alone(backend, logged, "static")

        if NO_MEMORY.search(error):
            earlier = self._locator.run_alone(backend, result.placement.device)
            if hollow := [culprit for culprit in earlier if culprit.symptom.cause == "unwritten"]:
                return self._examiner.examined(result, [min(hollow, key=lambda culprit: culprit.kernel in HELPERS)])
        culprits = list(
            islice((culprit for culprit in alone() if culprit.on_ordinary_inputs and culprit.symptom.cause in like), 1)
        )
        if not culprits and isinstance(result.trial, TrainingTrial):  # it may have raised at what another handed it
            replayed = self._locator.in_model(backend, {"": dtypes}, result.trial.job, (0, {}))
            culprits = [culprit for culprit in replayed if culprit.trial.wrong[0].answer.values is None]
        root_causes = [
            replace(root_cause, layer=culprit.layer)
            for culprit in culprits[:1]
            for root_cause in self._causes.confirm(culprit)
        ]
        is_unexplained = not root_causes and fault.failure is Failure.CRASH
        if is_unexplained and (late := self._hunter.damaging(target, self._kernels(result))):
            return list(map(Examination, late))
        return self._examiner.examined(result, root_causes) or [Examination(as_logged(result))]

    def _kernels(self, result: Result) -> list[str]:
        """The kernels of a check that crashed. A training run may have died before it could list them."""
        if result.placement.device or not isinstance(result.trial, TrainingTrial):
            return list(result.placement.device)
        calls = self._pool.reference().call(RECORD, job=result.trial.job, step=0, state={})
        return list({launch.kernel + end: None for end in ("", "_grad") for call in calls for launch in call.launches})


def _catalogued(locator: Locator, backend: Backend, launched: Launched, in_graph: bool) -> list[Culprit]:
    """The kernels that their own checks find wrong. A reshape, say, has a kernel only in a graph."""
    suspected = list(filter(_could_mislead, locator.run_alone(backend, launched)))
    if not suspected and in_graph and "eager" in backend.modes:
        suspected = list(filter(_could_mislead, locator.run_alone(backend, launched, "static")))
    return suspected


def _could_mislead(culprit: Culprit) -> bool:
    """Whether its fault could give a model wrong numbers."""
    return culprit.on_ordinary_inputs and culprit.trial.wrong[0].answer.values is not None


def _with_faults_alone(trial: OpTrial, result: Result) -> OpTrial:
    """The trial without the samples whose mismatches are all known failures."""
    samples = {fault.sample for fault in result.faults}
    return replace(
        trial,
        wrong=[record for record in trial.wrong if any(mismatch.sample in samples for mismatch in record.mismatches)],
    )


def _without_echoes(culprits: list[Culprit]) -> list[Culprit]:
    """A gradient check runs the forward kernel too, and other ops may launch a faulty kernel beside their own."""
    kernels = {culprit.kernel for culprit in culprits}

    def echoes(culprit: Culprit) -> bool:
        used = {*culprit.trial.placement.device, culprit.kernel.removesuffix("_grad")}
        return bool(used & kernels - {culprit.kernel})

    return [culprit for culprit in culprits if not echoes(culprit)] or culprits


def _put_down_to(entry: Blame, result: Result) -> Result:
    note = f"no kernel can be judged until {entry.subject} is fixed, which this check relies on"
    return replace(result, notes=[*result.notes, note], blames=[])


def _as_relied_on(entry: Blame) -> Blame:
    return replace(entry, seen=f"it relies on this entry, whose own check shows {entry.seen}")
