"""Generated programs on one target. Each that goes wrong is shrunk, and its shape is avoided from then on."""

from __future__ import annotations

import itertools
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from parity.backends.cpu import REFERENCE
from parity.calls.comparison import fail_alike
from parity.cases.ops import catalogue
from parity.checks.base import INTERRUPTIONS, Check, interrupted
from parity.checks.programs.attempt import Attempt, begin
from parity.judge.arithmetic import Arithmetic
from parity.known.entries import Known, paddle_bugs, signature
from parity.programs.generate import THEMES, generate
from parity.programs.ground import Ground
from parity.programs.program import Program, Shape
from parity.programs.shrink import neighbours, shrink
from parity.programs.truth import Truth
from parity.protocol.devices import Placement
from parity.result import Mismatch, Subject
from parity.runner.pool import WorkerPool
from parity.verdict.evidence import Evidence, OfModel
from parity.vocabulary import PROGRAM, split_kernel

_TRIES = 3  # programs for each one that is to be judged, since Paddle refuses some
_NEIGHBOURS = 3  # of a wrong program, that are run without its fault
_MOST_FAULTS = 20
_IN_ANY = re.compile(
    r"add|add_n|assign.*|cast|contiguous|full.*|multiply|scale|sum"
)  # the script or the shrinker adds them


@dataclass(frozen=True, kw_only=True)
class ProgramCheck(Check):
    """`name` is a theme and `variant` an export. It judges `count` programs, and more until `seconds` are over."""

    kind: str = PROGRAM
    count: int
    seconds: float = 0.0
    searches: bool = False  # Hypothesis makes the choices, in the place of a seeded generator
    bugs: Known = field(default_factory=paddle_bugs, repr=False)  # those to keep away from

    def run(self, pool: WorkerPool) -> Evidence:
        return ProgramTrial(self, pool).run()


@dataclass(frozen=True)
class Fault:
    """A shrunk program that goes wrong."""

    attempt: Attempt
    mismatches: list[Mismatch]
    is_inherited: bool

    @property
    def shape(self) -> Shape:
        return self.attempt.truth.shape

    @property
    def missing_kernel(self) -> str | None:
        """A kernel that fell back, and that the program could not be shrunk past, if that explains the fault.

        A fallback writes to a copy in the place of its tensor, and in a graph it may raise.
        """
        if not (self.attempt.answer.raised or self.shape & {"in-place", "setitem"}):
            return None
        own = {kernel for part in self.shape if part in catalogue() for kernel in catalogue()[part].kernels}
        fallback = ((kernel, split_kernel(kernel)[0]) for kernel in self.attempt.reply.placement.fallback)
        return next((kernel for kernel, forward in fallback if forward in own or not _IN_ANY.fullmatch(forward)), None)


class ProgramTrial:
    def __init__(self, check: ProgramCheck, pool: WorkerPool) -> None:
        target, backend = check.target, check.target.backend
        self.check, self.pool, self._worker = check, pool, pool.worker(target)
        facts = pool.facts(backend)
        subject = Subject(
            check.name, PROGRAM, check.variant, backend.name, target.mode, target.precision, facts.paddle_version
        )
        # An error passes from one op to the next, so what is declared for any kernel holds for the whole program.
        arithmetic = Arithmetic.declared(backend.declarations(pool.settings), list(facts.kernels))
        if target.mode != "eager":  # a graph keeps Python's numbers as float32
            arithmetic = replace(arithmetic, narrow_float64=True)
        not_on_cpu = frozenset(facts.kernels.keys() - pool.facts(REFERENCE).kernels.keys())
        self.ground = Ground(subject, arithmetic, backend.precisions, check.variant, check.bugs, not_on_cpu)
        self.faults: list[Fault] = []
        self._is_the_cpu = backend.name == "cpu" and backend.python is None
        self._right, self._ratio, self._placement = 0, 0.0, Placement()
        self._discarded, self._refused = Counter[str](), Counter[str]()
        self._without_kernels: list[Mismatch] = []

    def run(self) -> Evidence:
        programs, end = self._programs(), time.monotonic() + self.check.seconds
        waiting = deque([next(programs)])
        try:
            for tries in itertools.count(1):
                generated = waiting.popleft()
                if generated and self.ground.is_open(generated[1].shape):
                    self._judge(*generated, meanwhile=lambda: waiting.append(next(programs)))
                else:
                    waiting.append(next(programs))
                has_enough = self._right >= self.check.count or tries >= _TRIES * self.check.count
                if (has_enough and time.monotonic() >= end) or len(self.faults) >= _MOST_FAULTS:
                    break
        except INTERRUPTIONS as error:
            return interrupted(self._evidence(), error)
        return self._evidence()

    def attempt(
        self, program: Program, truth: Truth, mode: str = "", meanwhile: Callable[[], None] = lambda: None
    ) -> Attempt:
        """Each program has the whole of the timeout. The host calls `meanwhile` while the device is busy."""
        with self.pool.case():
            wait = begin(self._worker, program, truth, mode or self.check.target.mode)
            meanwhile()
            return wait()

    def own_mismatches(self, attempt: Attempt) -> list[Mismatch]:
        """Those that the device does not have from Paddle's CPU. An exception that the CPU raises too is a refusal."""
        if not attempt.mismatches or self._is_the_cpu:
            return [] if attempt.answer.raised else attempt.mismatches
        if attempt.answer.raised and not attempt.not_shared_with(self._on_cpu(attempt, attempt.program)):
            return []  # Paddle's Python may refuse a half precision alone
        return attempt.not_shared_with(self._on_cpu(attempt, attempt.program.in_float32()))

    def _on_cpu(self, attempt: Attempt, program: Program) -> Attempt:
        cpu = begin(self.pool.reference(), program, attempt.truth, attempt.mode)()
        if cpu.mismatches and not cpu.answer.raised:  # it may have written outside its memory
            self.pool.reference().close()
        return cpu

    def _programs(self) -> Iterator[tuple[Program, Truth] | None]:
        check = self.check
        seed = f"{self.pool.settings.seed} {check.name}"

        def drawn(random: Random) -> tuple[Program, Truth] | None:
            return generate(THEMES[check.name], self.ground, random, self._discarded)

        if check.searches:
            from parity.checks.programs.search import searched  # Hypothesis is slow to import

            return searched(drawn, seed)
        return (drawn(Random(f"{seed} {number}")) for number in itertools.count())

    def _judge(self, program: Program, truth: Truth, meanwhile: Callable[[], None] = lambda: None) -> None:
        attempt = self.attempt(program, truth, meanwhile=meanwhile)
        answer = attempt.answer
        self._placement |= attempt.reply.placement
        if answer.values is not None and not attempt.mismatches:
            self._right, self._ratio = self._right + 1, max(self._ratio, attempt.ratio)
        elif answer.missing:
            self._without_kernels += [replace(mismatch, kernel=answer.missing) for mismatch in attempt.mismatches]
        elif not (own := self.own_mismatches(attempt)) and (answer.unsupported or answer.raised):
            self._refused[signature(answer.unsupported or answer.raised)] += 1
        else:
            self._shrink(attempt, own)
            rest = (pair for pair in neighbours(program, self.ground.arithmetic) if self.ground.is_open(pair[1].shape))
            for neighbour in itertools.islice(rest, _NEIGHBOURS if len(self.faults) < _MOST_FAULTS else 0):
                self._judge(*neighbour)

    def _shrink(self, attempt: Attempt, own: list[Mismatch]) -> None:
        """Add its fault. A wrong result of the device's own must stay so, and an exception or a crash the same."""
        self.faults.append(Fault(attempt, own or attempt.mismatches, not own))

        def is_wrong(program: Program, truth: Truth) -> bool:
            smaller = self.attempt(program, truth)
            if not (smaller.results if attempt.results else fail_alike(smaller.answer, attempt.answer)):
                return False
            if mismatches := self.own_mismatches(smaller) if own and attempt.results else smaller.mismatches:
                self.faults[-1] = Fault(smaller, mismatches, not own)
            return bool(mismatches)

        if self._worker.forked or not attempt.answer.crashed:  # each crash of a real device costs a process
            self._renew()
            shrink(attempt.program, attempt.truth, self.ground.arithmetic, is_wrong)
            self._renew()
        shrunk = self.faults[-1].attempt
        self.ground.found.append(shrunk.truth.shape)
        if shrunk.answer.raised and not self.own_mismatches(shrunk):  # the CPU had stopped at an op that is gone now
            self._refused[signature(shrunk.answer.raised)] += 1
            self.faults.pop()

    def _renew(self) -> None:
        """A wrong program may have written outside its memory, and a reproducer must not need those before it."""
        if self._worker.forked:
            self._worker.close()

    def _evidence(self) -> Evidence:
        count, refused = self.check.count, sum(self._refused.values())
        counts: dict[str, Any] = {
            "right": self._right,
            "refused": dict(self._refused),
            "discarded": dict(self._discarded),
        }
        is_device = self.check.target.backend.device != "cpu"
        own = [(fault, fault.missing_kernel if is_device else None) for fault in self.faults if not fault.is_inherited]
        shortfall = f"only {self._right} of {count} programs could be judged; Paddle refused {refused}"
        return Evidence(
            right=self._right,
            wrong=[mismatch for fault, kernel in own if not kernel for mismatch in fault.mismatches],
            inherited=[mismatch for fault in self.faults if fault.is_inherited for mismatch in fault.mismatches],
            missing_kernel=[
                *self._without_kernels,
                *(replace(fault.mismatches[0], kernel=kernel) for fault, kernel in own if kernel),
            ],
            undecided=[shortfall] if 2 * self._right < count else [],
            placement=self._placement,
            under_test=OfModel(),
            ratio=self._ratio,
            details={
                "programs": counts,
                "shrunk": {fault.mismatches[0].sample: str(fault.attempt.program) for fault in self.faults},
            },
            trial=self,
        )
