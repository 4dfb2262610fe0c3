"""What one check of an op has seen so far, batch by batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from parity.backends.base import Target
from parity.calls.allowances import past_int32
from parity.calls.answers import ask, fail_alike
from parity.calls.comparison import ACCEPTED, examine, inherits, refuses
from parity.calls.truth import Expect, NoAnswer, Truth, expect
from parity.calls.wording import in_words
from parity.cases.op import Op
from parity.cases.samples import INVALID, Array, Sample
from parity.checks.ops.accuracy import AccuracyMeter
from parity.checks.ops.missing_kernel import missing_kernel
from parity.judge.arithmetic import Arithmetic
from parity.judge.compare import Expected
from parity.judge.formats import numpy_dtype
from parity.known.entries import paddle_bugs
from parity.protocol import Answer, Answers, Placement, left_on_cpu
from parity.result import Failure, Mismatch, Subject
from parity.runner.lab import Lab
from parity.settings import Settings
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence, OfKernels
from parity.vocabulary import HALVES, kernel_of, split_kernel

# For as long as a sample lives, so that the next backend does not pay for its truth again.
_EXPECTED: WeakKeyDictionary[Sample, dict[tuple[Op, Arithmetic], Truth]] = WeakKeyDictionary()


class Suspect(NamedTuple):
    """A sample, its truth and the device's answer, before it is known who is at fault for the mismatches."""

    sample: Sample
    wanted: list[Expected]
    answer: Answer
    mismatches: list[Mismatch]


@dataclass
class Trial:
    op: Op
    target: Target
    lab: Lab
    kernels: Sequence[str]  # those under test
    arithmetic: Arithmetic
    must_launch: bool | None = None  # whether one of them has to run; by default, if Paddle has the main one
    placement: Placement = field(default_factory=Placement)
    right: int = 0
    ratio: float = 0.0
    wrong: list[Suspect] = field(default_factory=list)
    inherited: list[Suspect] = field(default_factory=list)
    stranded: list[Mismatch] = field(default_factory=list)  # wrong only because a kernel is missing
    unsupported: dict[str, Answer] = field(default_factory=dict)  # by sample
    untried: int = 0
    widened: bool = False  # by what is declared for a kernel that the op launches beside its own
    right_sizes: list[int] = field(default_factory=list)  # of the ordinary samples that were right
    crashes: list[Answer] = field(default_factory=list)  # of whole batches, which no one sample explains
    conclusive: dict[str, bool] = field(default_factory=dict)  # by tensor
    notes: list[str] = field(default_factory=list)
    parameters: Sequence[str] = ()  # the names of the function's positional ones
    meter: AccuracyMeter | None = None

    def empty_copy(self) -> Trial:
        return Trial(self.op, self.target, self.lab, self.kernels, self.arithmetic, self.must_launch)

    def one_order_lower(self) -> Trial:
        """A fresh trial of the kernels whose results these gradient kernels are handed."""
        variant = "grad" if split_kernel(self.kernels[0])[1] == "double_grad" else ""
        return replace(self.empty_copy(), kernels=[kernel_of(each, variant) for each in self.op.kernels])

    def add(self, batch: Sequence[Sample], repeats: int = 0, expect: Expect | None = None) -> None:
        if self.arithmetic.narrow_int64:  # they would not be judged, and a loop such as `gcd`'s never ends on them
            batch = [each for each in batch if not past_int32(each)]
        if safe := [each for each in batch if not each.not_on_cpu and each.style != INVALID]:
            self._add(safe, repeats, expect)
        for sample in (each for each in batch if each.style == INVALID):
            self._add_invalid(sample)
        for sample in (each for each in batch if each.not_on_cpu):
            if self._reaches_the_cpu():
                self.unsupported[sample.name] = Answer(unsupported=sample.not_on_cpu)
                continue
            # What makes the CPU write out of bounds may do so on a device too, and spoil the answers after it.
            right = self.right
            self._add([sample], 0, expect)
            if self.target.backend.simulated or self.right == right:
                self.lab.worker(self.target).close()

    def _add_invalid(self, sample: Sample) -> None:
        """Alone, and in a process that is then closed unless it raised, since a kernel may have left its memory."""
        if self.expect(sample) is NoAnswer.INVALID:
            wrong = len(self.wrong)
            self._add([sample], 0, None)
            if len(self.wrong) > wrong:
                self.lab.worker(self.target).close()

    def _reaches_the_cpu(self) -> bool:
        backend, kernel = self.target.backend, self.op.kernels[0]
        facts = self.lab.facts(backend)
        absent = kernel in facts.known_kernels and self.target.precision not in facts.kernels.get(kernel, ())
        return backend.device == "cpu" or (backend.dispatches_kernels and absent)

    def _add(self, batch: Sequence[Sample], repeats: int, expect: Expect | None) -> None:
        wait = ask(self.lab.worker(self.target), self.op, batch, self.target.mode, repeats)
        expect = expect if expect and not self.widened else self.expect
        expectations = list(map(expect, batch))  # while the device works
        reply = wait()
        self.placement |= reply.placement
        self.parameters = reply.parameters or self.parameters
        if self._take_on_declarations():
            expectations = list(map(self.expect, batch))
        if reply.crash and reply.crash.crashed and self.kernels[0] in self.placement.fallback:
            self.stranded.append(replace(_of_call("", None, reply.crash), kernel=self.kernels[0]))
        elif reply.crash:
            self.crashes.append(reply.crash)
        self.take(batch, reply.answers, expectations)
        if self.meter:
            self.meter.add(self, batch, expectations, reply.answers)

    def declared(self, settings: Settings) -> Arithmetic:
        """The arithmetic declared for the op's own kernels, and for those that it was seen to launch."""
        parts = [name for each in self.placement.device for name in (each, split_kernel(each)[0]) if name != "cast"]
        return arithmetic_of([*self.op.kernels, *self.kernels, *parts], self.target, settings)

    def _take_on_declarations(self) -> bool:
        """Whether a kernel that the op has launched brings one that had not been allowed for."""
        settings = self.lab.settings
        own, declared = arithmetic_of([*self.op.kernels, *self.kernels], self.target, settings), self.declared(settings)
        if settings.bundle or self.arithmetic != own or declared == own:
            return False
        self.arithmetic, self.widened = declared, True
        return True

    def take(self, samples: Sequence[Sample], answers: Sequence[Answer], wanted: Iterable[Truth] | None = None) -> None:
        """Judge answers that were fetched already."""
        examined = map(self._examine, samples, wanted or map(self.expect, samples), answers)
        if suspects := [each for each in examined if each]:
            self._blame(suspects)

    def alone(self, sample: Sample) -> Answers:
        """One sample's answer, with where its own kernels ran."""
        return ask(self.lab.worker(self.target), self.op, [sample], self.target.mode)()

    @property
    def judged(self) -> int:
        return self.right + len(self.wrong) + len(self.inherited)

    @property
    def tested(self) -> list[str]:
        """The kernels under test that were seen; or all that were, where the op has no kernel of its own."""
        return [each for each in self.kernels if each in self.placement.launched] or self.placement.launched

    @property
    def fell_back(self) -> list[str]:
        return [each for each in self.tested if each in self.placement.fallback]

    @property
    def kernel(self) -> str:
        return [*self.fell_back, *self.tested, *self.kernels][0]

    def evidence(self) -> Evidence:
        suspects = [*self.wrong, *self.inherited]
        calls = {each.sample.name: str(each.sample) for each in suspects}
        details = {"api": self.op.api, "samples": self.judged} | ({"calls": calls} if calls else {})
        details |= self.meter.details() if self.meter else {}
        notes, not_run = list(self.notes), []
        if self.judged and (why := self._why_typical_did_not_run()):
            not_run.append(f"it has tested nothing, since its typical call cannot run: {why}")
        if self.arithmetic:
            details["arithmetic"] = str(self.arithmetic)
            notes.append(f"the budget allows for {self.arithmetic}")
        # A call that this Paddle refuses on any device is no gap in the test of one, unless it is all there is.
        if on_device := {name: each for name, each in self.unsupported.items() if each.unsupported_on_device}:
            not_run.append(_not_run(on_device) if self.judged else next(iter(on_device.values())).unsupported)
        elif self.unsupported and not self.judged:
            not_run.append(next(iter(self.unsupported.values())).unsupported)
        elif self.unsupported:
            notes.append(_not_run(self.unsupported))
        if self.untried:
            notes.append(
                f"{self.untried} samples were not tried, since the first had cost processes and given no answer"
            )
        vague = ", ".join(name for name, conclusive in self.conclusive.items() if not conclusive)
        return Evidence(
            right=self.right,
            wrong=[
                *(x for each in self.wrong for x in each.mismatches),
                *(_of_call("", None, x) for x in self.crashes),
            ],
            inherited=[mismatch for each in self.inherited for mismatch in each.mismatches],
            stranded=self.stranded,
            not_run=not_run,
            undecided=[f"the budget of {vague} would let zeros pass"] if vague else [],
            placement=self.placement,
            under_test=OfKernels(self._own_kernels()),
            calls={name: f"{self.op.api}{call}" for name, call in calls.items()},
            ratio=self.ratio if self.judged else None,
            kernel=self.kernel,
            notes=notes,
            details=details,
            trial=self,
        )

    def _why_typical_did_not_run(self) -> str:
        """The odd samples that do run then, such as empty ones, say nothing of the op."""
        name = "/".join(filter(None, [next(iter(self.op.forms)), "typical"]))
        refused = (each.answer.raised for each in self.inherited if each.sample.name == name)
        return self.unsupported[name].unsupported if name in self.unsupported else next(refused, "")

    def faults(self) -> list[Suspect]:
        """What is wrong, and not among the bugs of Paddle's own that the suite lists."""
        backend = self.target.backend

        def is_fault(suspect: Suspect) -> bool:
            variant, paddle = suspect.sample.variant, self.lab.facts(backend).paddle_version
            subject = Subject(
                self.op.name, "op", variant, backend.name, self.target.mode, self.target.precision, paddle
            )
            return decide(subject, Evidence(wrong=suspect.mismatches), paddle_bugs().about(subject)).verdict.failed

        return list(filter(is_fault, self.wrong))

    def _own_kernels(self) -> list[str]:
        """The kernels of which one must run. If Paddle composes the op of others, only those that were launched."""
        exists = self.kernels[0] in self.lab.facts(self.target.backend).known_kernels
        required = exists if self.must_launch is None else self.must_launch
        return [each for each in self.kernels if required or each in self.placement.launched]

    def expect(self, sample: Sample) -> Truth:
        known, key = _EXPECTED.setdefault(sample, {}), (self.op, self.arithmetic)
        if key not in known:
            is_invalid = sample.style == INVALID
            known[key] = self._refusal(sample) if is_invalid else expect(self.op, sample, self.arithmetic, self._oracle)
        return known[key]

    def _refusal(self, sample: Sample) -> NoAnswer:
        (cpu,) = self._ask_cpu([sample], "eager")
        if not cpu.raised:  # it may have left its memory
            self.lab.reference().close()
        return NoAnswer.INVALID if refuses(cpu) else NoAnswer.REDUNDANT

    def _oracle(self, samples: Sequence[Sample]) -> list[list[np.ndarray] | None]:
        return [answer.values for answer in self._ask_cpu(samples, "eager")]

    def _ask_cpu(self, samples: Sequence[Sample], mode: str) -> list[Answer]:
        safe = [each for each in samples if not each.not_on_cpu]
        answers = iter(ask(self.lab.reference(), self.op, safe, mode)().answers if safe else ())
        return [Answer(unsupported=each.not_on_cpu) if each.not_on_cpu else next(answers) for each in samples]

    def _examine(self, sample: Sample, wanted: Truth, answer: Answer) -> Suspect | None:
        if wanted is NoAnswer.REDUNDANT or answer.absent or (wanted is NoAnswer.UNDEFINED and not answer.crashed):
            return None
        if answer.untried:
            self.untried += 1
            return None
        if self.target.backend.device != "cpu" and (why := left_on_cpu(answer.crashed)):
            answer = Answer(unsupported=why, unsupported_on_device=True)
        if answer.unsupported:
            self.unsupported[sample.name] = answer
            return None
        if wanted is NoAnswer.INVALID and not answer.crashed:
            accepted = Mismatch("call", sample=sample.name, note=ACCEPTED, edge=True)
            self.right += refuses(answer)
            return None if refuses(answer) else Suspect(sample, [], answer, [accepted])
        wanted = wanted if isinstance(wanted, list) else []
        if answer.values is None:
            return Suspect(
                sample, wanted, answer, [replace(_of_call("call", sample.name, answer), edge=sample.is_edge)]
            )
        ratio, mismatches = examine(self.op, sample, wanted, answer, self.arithmetic)
        self.ratio = max(self.ratio, ratio)
        for i, want in enumerate(wanted):
            if want.value.size and not self.conclusive.get(want.name):
                by_property = sample.upstream is None and self.op.is_free(i) and self.op.holds is not None
                # A linear op's second gradient is zero, and only that of its upstream can tell anything.
                is_zero = sample.second_order and i < len(wanted) - 1 and np.allclose(want.value, 0, atol=1e-8)
                self.conclusive[want.name] = by_property or is_zero or want.conclusive
        if mismatches:
            worded = (replace(x, in_words=in_words(x.tensor, sample, self.parameters)) for x in mismatches)
            return Suspect(sample, wanted, answer, [replace(each, edge=sample.is_edge) for each in worded])
        self.right += 1
        if not sample.is_edge:
            self.right_sizes.append(max([sample.size, *(each.value.size for each in wanted)]))
        return None

    def _blame(self, suspects: list[Suspect]) -> None:
        """Sort what is wrong into the device's own faults and those that it shares with the CPU."""
        is_the_cpu = self.target.backend.name == "cpu" and self.target.mode == "eager"
        on_cpu = [each.answer for each in suspects] if is_the_cpu else self.on_cpu(suspects)
        for suspect, cpu in zip(suspects, on_cpu, strict=True):
            if suspect.answer.raised and suspect.sample.empty and cpu.values is None:
                continue  # an API may refuse an empty tensor, if it says so
            if not is_the_cpu and self.is_shared(suspect, cpu):
                self.inherited.append(suspect)
            elif kernel := missing_kernel(self, suspect):
                self.stranded.append(replace(suspect.mismatches[0], kernel=kernel))
            else:
                self.wrong.append(suspect)

    def is_shared(self, suspect: Suspect, cpu: Answer) -> bool:
        if suspect.sample.style == INVALID:
            return False
        if inherits(self.op, *suspect, cpu, self.arithmetic):
            return True
        # The CPU's half-precision kernel may make the same mistake, but round it in its own way.
        if self.target.precision in HALVES and cpu.values and not self.is_right(suspect, cpu):
            return inherits(self.op, *suspect, self.on_cpu_in_float32([suspect])[0], self.arithmetic)
        return False

    def is_right(self, suspect: Suspect, answer: Answer) -> bool:
        """Whether `answer`, which came from elsewhere, is right for the suspect's sample."""
        sample, wanted = suspect.sample, suspect.wanted
        if sample.style == INVALID:
            return refuses(answer)
        return answer.values is not None and not examine(self.op, sample, wanted, answer, self.arithmetic)[1]

    @property
    def cpu_mode(self) -> str:
        """The CPU is asked in the same mode, unless it is itself under test."""
        return "eager" if self.target.backend.name == "cpu" else self.target.mode

    def on_cpu(self, suspects: list[Suspect]) -> list[Answer]:
        """The CPU's answers to the suspects' samples, from float32 if it lacks their dtype.

        In a graph, the CPU may show that it lacks a dtype by any exception, or by aborting.
        """
        answers = self._ask_cpu([each.sample for each in suspects], self.cpu_mode)

        def lacks(cpu: Answer, device: Answer) -> bool:
            return bool(cpu.unsupported) or (self.cpu_mode != "eager" and not (cpu.values or fail_alike(cpu, device)))

        to_widen = [i for i, each in enumerate(suspects) if lacks(answers[i], each.answer)]
        if to_widen and self.target.precision in HALVES:
            for i, answer in zip(to_widen, self.on_cpu_in_float32([suspects[i] for i in to_widen]), strict=True):
                answers[i] = answer
        return answers

    def eager_on_cpu(self, samples: Sequence[tuple[Sample, list[Expected]]]) -> list[Answer]:
        """The CPU's answers to samples with these truths. In half precision, those of float32 are rounded."""
        is_half = self.target.precision in HALVES
        answers = self._ask_cpu([in_float32(each) if is_half else each for each, _ in samples], "eager")
        return [
            replace(answer, values=_narrowed(answer.values, wanted, self.target.precision))
            if is_half and answer.values
            else answer
            for (_, wanted), answer in zip(samples, answers, strict=True)
        ]

    def on_cpu_in_float32(self, suspects: list[Suspect]) -> list[Answer]:
        answers = self._ask_cpu([in_float32(each.sample) for each in suspects], self.cpu_mode)
        return [
            replace(answer, values=answer.values and _narrowed(answer.values, each.wanted, self.target.precision))
            for each, answer in zip(suspects, answers, strict=True)
        ]


def arithmetic_of(kernels: Sequence[str], target: Target, settings: Settings) -> Arithmetic:
    """What is declared for any of these kernels, in the target's dtype. A cast meets every dtype."""
    dtypes = None if "cast" in kernels else [target.precision]
    return Arithmetic.declared(target.backend.declarations(settings), kernels, dtypes)


def _of_call(tensor: str, sample: str | None, answer: Answer) -> Mismatch:
    failure, note = (
        (Failure.CRASH, answer.crashed) if answer.crashed else (Failure.EXCEPTION, f"raised {answer.raised}")
    )
    return Mismatch(tensor, sample=sample, note=note, failure=failure, kernel=answer.kernel)


def _not_run(unsupported: dict[str, Answer]) -> str:
    return f"not run: {', '.join(unsupported)} ({next(iter(unsupported.values())).unsupported})"


def in_float32(sample: Sample) -> Sample:
    def widen(array: Array) -> Array:
        return replace(array, data=array.data.astype(np.float32)) if array.data.dtype.name == sample.dtype else array

    return sample.with_arrays(widen, upstream=sample.upstream and widen(sample.upstream))


def _narrowed(values: list[np.ndarray], wanted: list[Expected], dtype: str) -> list[np.ndarray]:
    """Float32 results in `dtype`, but for those that stay float32 beside it, as an optimizer's state does."""
    wide = {i for i, want in enumerate(wanted) if want.dtype == "float32"}
    with np.errstate(over="ignore"):
        return [x if x.dtype != np.float32 or i in wide else x.astype(numpy_dtype(dtype)) for i, x in enumerate(values)]
