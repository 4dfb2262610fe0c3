"""Finding the IR pass that makes a right graph wrong, and the op at which a predictor gives up."""

from __future__ import annotations

import bisect
from dataclasses import replace

from parity.backends.base import ONE_THREAD, Backend
from parity.checks.inference.check import InferenceTrial
from parity.result import Action, Blame


def faulty_passes(trial: InferenceTrial) -> Blame | None:
    """Blames the passes of a predictor that is right only with passes off. None if deleting them does not help."""
    # Some run even with the passes off, and the predictor cannot do without them.
    names = [name for name in trial.optimised.optimised.ran if name not in trial.plain.optimised.ran]
    guilty: list[str] = []
    while not guilty or trial.is_wrong(without_guilty := trial.predict(deleted=guilty)):
        left = [name for name in names if name not in guilty]
        # The shortest beginning of the list with which it goes wrong ends with the pass.
        count = bisect.bisect(range(len(left)), False, key=lambda n: _is_wrong_without(trial, [*guilty, *left[n:]]))
        if not count:
            return None
        guilty.append(left[count - 1])
    made = [kernel for kernel in trial.optimised.placement.device if kernel not in without_guilty.placement.launched]
    remedies = [
        f'config.delete_pass("{name}")' if name not in trial.added else f"a list without {name}" for name in guilty
    ]
    cause = f"the pass {guilty[0]}; work around it with {' and '.join(remedies)}"
    why = "The graph is right with the passes off, and with all but that."
    if made:
        why += f" It brings in {', '.join(made)}."
    return Blame(Action.FIX, made[0] if len(made) == 1 else None, cause, why)


def with_instruction(blame: Blame, trial: InferenceTrial, backend: Backend) -> Blame:
    """For a predictor that raises or crashes: the op in which it does, and a script that shows it."""
    if trial.optimised.error is None or blame.script:
        return blame
    kernel, lines = blame.subject or trial.first_op_to_fail(), trial.reproducer()
    if lines is None:
        return replace(blame, subject=kernel)
    settings = {name: value for name, value in backend.env.items() if name not in ONE_THREAD and value}
    title = (
        f'"""Paddle\'s predictor raises or crashes in {kernel or "this model"}. This exits with 0 once it does not."""'
    )
    script = "\n".join([title, "import os", f"os.environ.update({settings!r})", *lines, ""])
    return replace(blame, subject=kernel, script=script, repro=f"repro/{kernel or 'predictor'}_{backend.name}_infer.py")


def _is_wrong_without(trial: InferenceTrial, deleted: list[str]) -> bool:
    return trial.is_wrong(trial.predict(deleted=deleted))
