"""Finding the IR pass that makes a right graph wrong."""

from __future__ import annotations

import bisect

from parity.checks.inference.check import Trial
from parity.result import Action, Blame


def faulty_passes(trial: Trial) -> Blame | None:
    """For a predictor that is wrong, and right with its passes off. None if deleting passes does not mend it."""
    names = trial.optimised.optimised.ran
    guilty: list[str] = []
    while not guilty or trial.is_wrong(mended := trial.predict(deleted=guilty)):
        left = [name for name in names if name not in guilty]
        # The shortest beginning of the list with which it goes wrong ends with the pass.
        count = bisect.bisect(range(len(left)), False, key=lambda n: _is_wrong_without(trial, [*guilty, *left[n:]]))
        if not count:
            return None
        guilty.append(left[count - 1])
    made = [each for each in trial.optimised.placement.device if each not in mended.placement.launched]
    lines = "; ".join(f'config.delete_pass("{name}")' for name in guilty)
    why = "The graph is right with the passes off, and with all but that."
    why += f" It brings in {', '.join(made)}." * bool(made)
    return Blame(
        Action.MEND, made[0] if len(made) == 1 else None, f"the pass {guilty[0]}; work around it with {lines}", why
    )


def _is_wrong_without(trial: Trial, deleted: list[str]) -> bool:
    return trial.is_wrong(trial.predict(deleted=deleted))
