"""Putting one op's samples to a device, batch by batch, and having each answer judged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from parity.backends.base import Target
from parity.calls.allowances import past_int32
from parity.calls.answers import ask
from parity.calls.judge import interruption, is_right, judge
from parity.calls.record import Call, Record, Status
from parity.calls.reference import Reference
from parity.calls.summary import Summary
from parity.calls.truth import Expect, NoAnswer, Truth
from parity.cases.op import Op
from parity.cases.samples import INVALID, Sample
from parity.checks.ops.missing_kernel import missing_kernel
from parity.judge.arithmetic import Arithmetic
from parity.known.entries import paddle_bugs
from parity.known.excuse import Excuses
from parity.protocol.devices import Placement
from parity.protocol.log import left_on_cpu
from parity.protocol.ops import Answer, Answers
from parity.result import Subject
from parity.runner.pool import WorkerPool
from parity.settings import Settings
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence, OfKernels
from parity.vocabulary import kernel_of, split_kernel


@dataclass
class Trial:
    """The verdict follows from its `summary`. It keeps the `wrong` and `inherited` records for a diagnosis."""

    op: Op
    target: Target
    pool: WorkerPool
    reference: Reference
    kernels: Sequence[str]  # those under test
    arithmetic: Arithmetic
    must_launch: bool | None = None  # whether one of them has to run; by default, if Paddle has the main one
    placement: Placement = field(default_factory=Placement)
    planned: int = 0  # samples, counted before anything runs
    summary: Summary = field(default_factory=Summary)
    wrong: list[Record] = field(default_factory=list)
    inherited: list[Record] = field(default_factory=list)
    widened: bool = False  # by what is declared for a kernel that the op launches beside its own
    right_sizes: list[int] = field(default_factory=list)  # of the ordinary samples that were right
    crashes: list[Answer] = field(default_factory=list)  # of whole batches, which no one sample explains
    notes: list[str] = field(default_factory=list)
    unprobed: str = ""  # what a guarded call raised, though the same call works when it is not guarded
    parameters: Sequence[str] = ()  # the names of the function's positional ones
    custom: Sequence[str] = ()  # the user's own ops that it calls, which are the same code on the CPU

    def empty_copy(self) -> Trial:
        copy = Trial(self.op, self.target, self.pool, self.reference, self.kernels, self.arithmetic, self.must_launch)
        return replace(copy, custom=self.custom)

    def one_order_lower(self) -> Trial:
        """A fresh trial of the kernels whose results these gradient kernels are handed."""
        variant = "grad" if split_kernel(self.kernels[0])[1] == "double_grad" else ""
        return replace(self.empty_copy(), kernels=[kernel_of(kernel, variant) for kernel in self.op.kernels])

    def call(self, sample: Sample) -> Call:
        return Call(self.op, sample, self.arithmetic, self.parameters)

    def expect(self, sample: Sample) -> Truth:
        return self.reference.truth(self.call(sample))

    def add(self, batch: Sequence[Sample], repeats: int = 0, expect: Expect | None = None) -> list[Record]:
        """Run and judge the samples, and return a record for each."""
        self.planned += len(batch)
        withheld = self._withhold(batch)
        batch = [sample for sample in batch if sample not in withheld]
        # A loop such as `gcd`'s never ends on integers that the device has cut short.
        too_wide = [sample for sample in batch if self.arithmetic.narrow_int64 and past_int32(sample)]
        risky = [
            sample for sample in batch if (sample.not_on_cpu or sample.style == INVALID) and sample not in too_wide
        ]
        safe = [sample for sample in batch if sample not in too_wide and sample not in risky]
        records = self.take(too_wide, [Answer(absent=True)] * len(too_wide), [NoAnswer.REDUNDANT] * len(too_wide))
        records += self._run(safe, repeats, expect) if safe else []
        for sample in risky:
            records += self._run_invalid(sample) if sample.style == INVALID else self._run_unsafe(sample, expect)
        return [*records, *withheld.values()]

    def _withhold(self, batch: Sequence[Sample]) -> dict[Sample, Record]:
        """The records of the samples on which Paddle writes out of bounds, or the like, on every device."""
        if not batch:
            return {}
        subject = self.subject(batch[0])
        excuses = Excuses(subject, paddle_bugs().about(subject))
        reasons = {sample: why for sample in batch if (why := excuses.why_withheld(sample.name))}
        return {sample: self.take([sample], [Answer(unsupported=why)], [[]])[0] for sample, why in reasons.items()}

    def _run_invalid(self, sample: Sample) -> list[Record]:
        """Alone, and in a process that is then closed unless it raised, since a kernel may have left its memory."""
        if self.expect(sample) is not NoAnswer.INVALID:
            return self.take([sample], [Answer(absent=True)])
        (record,) = self._run([sample], 0, None)
        if record.status is Status.WRONG:
            self.pool.worker(self.target).close()
        return [record]

    def _run_unsafe(self, sample: Sample, expect: Expect | None) -> list[Record]:
        """What makes the CPU write out of bounds may do so on a device too, and spoil the answers after it."""
        if self._reaches_the_cpu():
            return self.take([sample], [Answer(unsupported=sample.not_on_cpu)], [[]])
        (record,) = self._run([sample], 0, expect)
        if self.target.backend.simulated or record.status is not Status.RIGHT:
            self.pool.worker(self.target).close()
        return [record]

    def _reaches_the_cpu(self) -> bool:
        backend, kernel = self.target.backend, self.op.kernels[0]
        facts = self.pool.facts(backend)
        absent = kernel in facts.known_kernels and self.target.precision not in facts.kernels.get(kernel, ())
        return backend.device == "cpu" or (backend.dispatches_kernels and absent)

    def _run(self, batch: Sequence[Sample], repeats: int, expect: Expect | None) -> list[Record]:
        wait = ask(self.pool.worker(self.target), self.op, batch, self.target.mode, repeats)
        truths = list(map(expect if expect and not self.widened else self.expect, batch))  # while the device works
        reply = wait()
        self.placement |= reply.placement
        self.custom = reply.custom or self.custom
        self.parameters = reply.parameters or self.parameters
        self.crashes += [reply.crash] if reply.crash else []
        return self.take(batch, reply.answers, None if self._take_on_declarations() else truths)

    def declared(self, settings: Settings) -> Arithmetic:
        """The arithmetic declared for the op's own kernels, and for those that it was seen to launch."""
        parts = [
            name for kernel in self.placement.device for name in (kernel, split_kernel(kernel)[0]) if name != "cast"
        ]
        return arithmetic_of([*self.op.kernels, *self.kernels, *parts], self.target, settings)

    def _take_on_declarations(self) -> bool:
        """Whether a kernel that the op has launched brings one that had not been allowed for."""
        settings = self.pool.settings
        own, declared = arithmetic_of([*self.op.kernels, *self.kernels], self.target, settings), self.declared(settings)
        if not self.pool.has_reference or self.arithmetic != own or declared == own:
            return False
        self.arithmetic, self.widened = declared, True
        return True

    def take(
        self, samples: Sequence[Sample], answers: Sequence[Answer], truths: Iterable[Truth] | None = None
    ) -> list[Record]:
        """Judge answers that were fetched already. The CPU is asked only about the wrong ones, in one batch."""
        answers = list(map(self._unless_left_on_cpu, answers))
        records = list(map(judge, map(self.call, samples), truths or map(self.expect, samples), answers))
        wrong = [record for record in records if record.status is Status.WRONG]
        is_the_cpu = (self.target.backend.name, self.target.mode) == ("cpu", "eager") or self.custom
        on_cpu = {} if is_the_cpu else dict(zip(wrong, self.reference.answers(wrong, self.cpu_mode), strict=True))
        records = [self._attributed(record, on_cpu.get(record, [])) for record in records]
        for record in records:
            self.keep(record)
        return records

    def keep(self, record: Record) -> None:
        self.summary.add(record)
        self.unprobed = self.unprobed or record.answer.unprobed
        if record.status in (Status.WRONG, Status.INHERITED):
            (self.wrong if record.status is Status.WRONG else self.inherited).append(record)
        elif record.status is Status.RIGHT and not record.sample.is_edge:
            self.right_sizes.append(max([record.sample.size, *(want.value.size for want in record.expected)]))

    def _unless_left_on_cpu(self, answer: Answer) -> Answer:
        why = self.target.backend.device != "cpu" and left_on_cpu(answer.crashed)
        return Answer(unsupported=why, unsupported_on_device=True) if why else answer

    def _attributed(self, record: Record, cpu: Sequence[Answer]) -> Record:
        if record.status is Status.WRONG:
            record = judge(record.call, record.truth, record.answer, cpu)
        if record.status is not Status.WRONG:
            return record
        kernel = missing_kernel(record, self.pool, self.target, self.kernels, self.placement)
        return judge(record.call, record.truth, record.answer, cpu, kernel) if kernel else record

    def alone(self, sample: Sample) -> Answers:
        """One sample's answer, with where its own kernels ran."""
        return ask(self.pool.worker(self.target), self.op, [sample], self.target.mode)()

    @property
    def cpu_mode(self) -> str:
        """The CPU is asked in the same mode, unless it is itself under test."""
        return "eager" if self.target.backend.name == "cpu" else self.target.mode

    def is_right_on_cpu(self, record: Record) -> bool:
        return is_right(record, self.reference.answers([record], self.cpu_mode)[0][0])

    @property
    def right(self) -> int:
        return self.summary.counts[Status.RIGHT]

    @property
    def tested(self) -> list[str]:
        """The kernels under test that were seen; or all that were, where the op has no kernel of its own."""
        return [kernel for kernel in self.kernels if kernel in self.placement.launched] or self.placement.launched

    @property
    def fell_back(self) -> list[str]:
        return [kernel for kernel in self.tested if kernel in self.placement.fallback]

    @property
    def kernel(self) -> str:
        return [*self.fell_back, *self.custom_kernels, *self.tested, *self.kernels][0]

    @property
    def custom_kernels(self) -> list[str]:
        return [kernel_of(name, split_kernel(self.kernels[0])[1]) for name in self.custom]

    def evidence(self) -> Evidence:
        evidence = self.summary.evidence(self.planned)
        for crash in self.crashes:
            if crash.crashed and self.kernels[0] in self.placement.fallback:
                evidence.missing_kernel.append(replace(interruption(crash), kernel=self.kernels[0]))
            else:
                evidence.wrong.append(interruption(crash))
        if self.summary.judged and (why := self._why_typical_did_not_run()):
            evidence.not_run.insert(0, f"it has tested nothing, since its typical call cannot run: {why}")
        if self.unprobed:
            evidence.undecided.append(
                f"an overrun, a leak or a missing wait would pass: a guarded call raised {self.unprobed}"
            )
        calls = {record.sample.name: str(record.sample) for record in (*self.wrong, *self.inherited)}
        details = {"api": self.op.api, "samples": self.summary.judged} | ({"calls": calls} if calls else {})
        allowed = [f"the budget allows for {self.arithmetic}"] if self.arithmetic else []
        return replace(
            evidence,
            placement=self.placement,
            under_test=OfKernels(self._own_kernels()),
            calls={name: f"{self.op.api}{call}" for name, call in calls.items()},
            kernel=self.kernel,
            notes=[*self.notes, *allowed, *evidence.notes],
            details=details | ({"arithmetic": str(self.arithmetic)} if self.arithmetic else {}),
            trial=self,
        )

    def _why_typical_did_not_run(self) -> str:
        """The odd samples that do run then, such as empty ones, say nothing of the op."""
        name = "/".join(filter(None, [next(iter(self.op.forms)), "typical"]))
        refused = (record.answer.raised for record in self.inherited if record.sample.name == name)
        return self.summary.unsupported.get(name) or next(refused, "")

    def subject(self, sample: Sample) -> Subject:
        target, paddle = self.target, self.pool.facts(self.target.backend).paddle_version
        return Subject(self.op.name, "op", sample.variant, target.backend.name, target.mode, target.precision, paddle)

    def faults(self, with_known: bool = False) -> list[Record]:
        """What is wrong, and is no listed bug of Paddle's. The user's known failures count only `with_known`."""

        def is_fault(record: Record) -> bool:
            subject = self.subject(record.sample)
            known = [*(() if with_known else self.pool.known.about(subject)), *paddle_bugs().about(subject)]
            return decide(subject, Evidence(wrong=[*record.mismatches]), known).verdict.failed

        return list(filter(is_fault, self.wrong))

    def _own_kernels(self) -> list[str]:
        """The kernels of which one must run. If Paddle composes the op of others, only those that were launched."""
        exists = self.kernels[0] in self.pool.facts(self.target.backend).known_kernels
        required = exists if self.must_launch is None else self.must_launch
        return [kernel for kernel in self.kernels if required or kernel in self.placement.launched]


def arithmetic_of(kernels: Sequence[str], target: Target, settings: Settings) -> Arithmetic:
    """What is declared for any of these kernels, in the target's dtype. A cast meets every dtype."""
    dtypes = None if "cast" in kernels else [target.precision]
    return Arithmetic.declared(target.backend.declarations(settings), kernels, dtypes)
