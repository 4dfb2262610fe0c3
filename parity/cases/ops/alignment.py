"""Losses that add up the probabilities of all the ways to align a label sequence with time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from parity.cases.declare import call, drawn, plain, tensor
from parity.cases.ops._losses import picked_class, reduced, unreduced
from parity.cases.ops.activations import log_softmax
from parity.cases.ops.losses import FINITE
from parity.cases.ops.sequences import STEPS, lengths_up_to


def merged(paths: Sequence[Any], possible: Sequence[np.ndarray]) -> tuple[Any, Any]:
    """The logarithm of the total probability of those paths that are possible, and whether any is."""
    logs, live = np.stack(paths), np.stack(possible)
    reached = live.any(0)
    top = np.where(reached, np.where(live, plain(logs), -np.inf).max(0), 0)
    total = np.where(live, np.exp(np.where(live, logs - top, 0)), 0).sum(0)
    return top + np.log(np.where(reached, total, 1)), reached


def shifted(x: Any, by: int) -> Any:
    return np.pad(x, [(0, 0), (by, 0)])[:, : x.shape[1]]


def ctc(logits: Any, labels: Any, steps: Any, counts: Any, reduction: str, blank: int = 0) -> Any:
    """Paddle takes logits of [time, batch, classes], and applies the softmax itself."""
    if not logits.size or not labels.size:
        raise ValueError("there is nothing to align")
    symbols = np.full((len(labels), 2 * labels.shape[1] + 1), blank)
    symbols[:, 1::2] = labels
    places, may_skip = np.indices(symbols.shape)[1], symbols != shifted(symbols, 2)
    emitted = np.take_along_axis(log_softmax(logits), symbols[None], 2)
    alpha, live = emitted[0], places < 2
    for step in range(1, len(logits)):
        ways = [live, shifted(live, 1), shifted(live, 2) & may_skip]
        arrived, reached = merged([alpha, shifted(alpha, 1), shifted(alpha, 2)], ways)
        going = step < steps[:, None]
        alpha, live = np.where(going, arrived + emitted[step], alpha), np.where(going, reached, live)
    # A path ends on the last blank, or on the last label if there is one.
    losses = -merged(
        *([picked_class(way, 2 * counts) for way in (table, shifted(table, 1))] for table in (alpha, live))
    )[0]
    return reduced(losses / counts if reduction == "mean" else losses, reduction)


def rnnt(
    logs: Any, labels: Any, steps: Any, counts: Any, reduction: str, fastemit_lambda: float, blank: int = 0
) -> Any:
    """`logs` are [batch, time, labels + 1, classes]. The lattice is filled one diagonal at a time."""
    if not logs.size or not labels.size:
        raise ValueError("there is nothing to align")
    (n, times, width, _), rows = logs.shape, np.arange(len(logs))
    waits = logs[..., blank]
    emits = np.take_along_axis(logs, np.pad(labels, [(0, 0), (0, 1)])[:, None, :, None], 3)[..., 0]
    said = np.arange(width)
    alphas, live = [np.zeros_like(logs, shape=(n, width))], np.broadcast_to(said == 0, (n, width))
    for diagonal in range(times + width - 2):
        time = np.clip(diagonal - said, 0, times - 1)
        paths = [alphas[-1] + waits[:, time, said], shifted(alphas[-1] + emits[:, time, said], 1)]
        alpha, live = merged(paths, [live & (time < times - 1), shifted(live, 1)])
        alphas.append(alpha)
    total = np.stack(alphas)[steps - 1 + counts, rows, counts] + waits[rows, steps - 1, counts]
    # A gradient kernel divides every path by the total, even the last step, which all paths take.
    return reduced(-merged([total], [np.ones(n, bool)])[0], reduction)


def transcripts(n: int, count: int, classes: int, blank: int) -> Any:
    others = np.delete(np.arange(max(classes, blank + 1)), blank)
    return tensor(n, count, domain=drawn(lambda random, shape: random.choice(others, shape), "int32"))


def frames(n: int = 3, steps: int = 7, count: int = 2, classes: int = 4, labelled: int = 1, *, blank: int = 0) -> Any:
    """The batch of labels is a size of its own: it is `labelled` times the batch of logits."""
    if labelled > 1 or steps > STEPS or 0 < steps < 2 * count or 0 < classes < max(2, blank + 1):
        return None
    lengths = lengths_up_to(steps, n, "int64", least=2 * count), lengths_up_to(count, n, "int64")
    return tensor(steps, n, classes), transcripts(n * labelled, count, classes, blank), *lengths


def lattice(n: int = 3, steps: int = 4, count: int = 2, classes: int = 4, *, blank: int = 0) -> Any:
    """Paddle's CPU kernel takes log-probabilities and its GPU kernel logits; these are both."""
    if max(steps, count) > STEPS or 0 < classes < max(2, blank + 1):
        return None
    logs = drawn(lambda random, shape: log_softmax(random.normal(size=shape)))
    lengths = lengths_up_to(steps, n, "int32"), lengths_up_to(count, n, "int32")
    x = tensor(n, steps, count + 1, classes, domain=logs)
    return call(x, transcripts(n, count, classes, blank), *lengths, fastemit_lambda=0.0)


unreduced("ctc_loss", ctc, frames, {"blank": [3]}, kernel="warpctc", largest=1025, without=FINITE)
unreduced("rnnt_loss", rnnt, lattice, {"blank": [3]}, kernel="warprnnt", largest=1025)
