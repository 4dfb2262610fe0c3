"""What to fix about a shrunk program: a kernel that is wrong alone, or the chain and the first mode that has it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.cases.ops import catalogue
from parity.checks.programs.check import Fault, ProgramTrial
from parity.diagnose.examination import Examination, Examiner
from parity.diagnose.locate import Locator
from parity.diagnose.reproducer import environment
from parity.diagnose.source import standalone
from parity.judge.compare import excess
from parity.judge.formats import FORMATS
from parity.programs.ground import inapplicable
from parity.programs.program import JIT_LOAD, PREDICTOR
from parity.programs.truth import parts_of_history
from parity.protocol.ops import POISON
from parity.result import Action, Blame, Result
from parity.vocabulary import kernel_of

# From the way that does least to a program to the one that does most, each with its name in a sentence.
_WAYS = {
    ("eager", ""): "eager mode",
    ("static", ""): "static mode",
    ("to_static", ""): "to_static",
    ("sot", ""): "SOT",
    ("to_static", JIT_LOAD): "jit.load",
    ("to_static", PREDICTOR): "the predictor",
}
_OF_ONE_CALL = {"grad", "broadcast", "0-D", "reread", "frozen", "parameter"}  # the parts that a single op may have


def examine(result: Result, trial: ProgramTrial, locator: Locator, examiner: Examiner) -> Iterator[Examination]:
    samples, backend = {mismatch.sample for mismatch in result.faults}, trial.check.target.backend
    for fault in (fault for fault in trial.faults if fault.mismatches[0].sample in samples):
        launched = fault.attempt.reply.placement.device
        culprits = [culprit for culprit in locator.run_alone(backend, launched) if culprit.on_ordinary_inputs]
        for examination in examiner.examined(result, culprits) or [Examination(_of_chain(fault, trial))]:
            yield replace(examination, blame=examination.blame.showing(fault.mismatches[0]))


def _of_chain(fault: Fault, trial: ProgramTrial) -> Blame:
    backend, program = trial.check.target.backend, fault.attempt.program
    right, first = _first_wrong_way(fault, trial)
    kernel = _only_kernel(fault) if first == _WAYS["eager", ""] else None
    cause = f"{', '.join(sorted(fault.shape - {program.export})) or 'any program'}, first in {first}"
    why = f"It is right in {' and '.join(right)}. " * bool(right) + "Each of its kernels passes its own checks."
    title = f"a program on {backend.label}{' (simulated)' * backend.simulated}: {cause}"
    name = re.sub(r"\W+", "_", f"{fault.mismatches[0].sample}_{backend.label}_{fault.attempt.mode}")
    script = "\n".join(
        [f"# {title}", *environment(backend, bool(fault.attempt.answer.crashed)), *_reproducer(fault, backend.device)]
    )
    repro = f"repro/{name}.py" if trial.pool.settings.report else None
    smallest = "; ".join(line.strip() for line in str(program).splitlines())
    return Blame(Action.FIX, kernel, cause, why, smallest=smallest, script=f"{script}\n", repro=repro)


def _first_wrong_way(fault: Fault, trial: ProgramTrial) -> tuple[list[str], str]:
    """The ways before it in which the program is right, and the first in which it is not."""
    attempt, right = fault.attempt, list[str]()
    own = attempt.mode, attempt.program.export
    for (mode, export), name in _WAYS.items():
        program = replace(attempt.program, export=export, open_sizes=attempt.program.open_sizes and mode != "eager")
        shape = fault.shape - {own[1], "open-sizes"} | set(parts_of_history(program))
        if (mode, export) == own:
            break
        if mode in trial.check.target.backend.modes and not any(
            closed <= shape for closed in inapplicable(mode, export)
        ):
            other = trial.attempt(program, attempt.truth, mode)
            if trial.own_mismatches(other):
                return right, name
            right += [name] if other.results and not other.mismatches else []
    return right, _WAYS[own]


def _only_kernel(fault: Fault) -> str | None:
    """The kernel of a program that is one call of one op. Its own checks lack this call, but it is to blame."""
    op, *others = [catalogue().get(part) for part in fault.shape - _OF_ONE_CALL] or [None]
    if op is None or others or "\n" in fault.attempt.program.body:
        return None
    variant = "grad" if all(mismatch.tensor.startswith("gradient") for mismatch in fault.mismatches) else ""
    kernels = (kernel_of(kernel, variant) for kernel in op.kernels)
    return next((kernel for kernel in kernels if kernel in fault.attempt.reply.placement.device), None)


def _reproducer(fault: Fault, device: str) -> Iterator[str]:
    """The program's own script, which then exits 1 if its first wrong result is still wrong."""
    attempt, name = fault.attempt, fault.mismatches[0].tensor
    yield from ["os.environ['MIN_GRAPH_SIZE'] = '0'  # SOT would leave so short a program to eager mode"] * (
        attempt.mode == "sot"
    )
    yield from (attempt.script, f"paddle.set_device({device!r})")
    if not attempt.results:
        helpers = standalone("parity.worker.memory", "poisoned") if attempt.answer.crashed else []
        yield from [*helpers, f"with poisoned({POISON:#x}, 0): run()"] if helpers else ["run()"]
        return
    want, got = attempt.results[name]
    yield f"got = run()[{name!r}]"
    yield f"got = paddle.zeros({list(want.value.shape)}, {want.dtype!r}) if got is None else paddle.to_tensor(got)"
    if (got.shape, got.dtype.name) != (want.value.shape, want.dtype):
        yield f"got, want = (list(got.shape), got.dtype), ({list(want.value.shape)}, paddle.{want.dtype})"
        test = "got != want"
    else:
        with np.errstate(all="ignore"):
            place = int(excess(want, got)[1].argmax())
        budget = 0.0 if want.budget is None else float(want.budget.flat[place])
        widened = ".cpu().astype('float64')" * (want.dtype in FORMATS)
        yield f"got, want = got{widened}.numpy().flat[{place}], {want.value.flat[place].item()!r}"
        test = f"not abs(got - want) <= {budget * 1.01:.3g}" if budget else "got != want"
    yield from (f"print({name!r}, 'is', got, 'and should be', want)", f"sys.exit(int({test}))")
