"""List the backends that can run here, and say why the rest cannot."""

from __future__ import annotations

import argparse
import contextlib

from parity.backends.base import Backend
from parity.commands._options import add_settings, settings_from
from parity.errors import Unavailable
from parity.runner import discovery
from parity.runner.pool import WorkerPool
from parity.vocabulary import BACKENDS, OTHER_DTYPES


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "python", "simulate")


def run(args: argparse.Namespace) -> int:
    with WorkerPool(settings_from(args)) as pool:
        discovery.find(pool, discovery.SOFTWARE)  # these load side by side, and the survey needs the CPU's
        cards: dict[str, int] = {}
        with contextlib.suppress(Unavailable):  # each backend's own line will say why
            cards = discovery.hardware(pool)
        discovered = discovery.find(pool, [*BACKENDS, *cards])
        lines = {backend.name: _present(pool, backend, cards) for backend in discovered.backends}
    lines |= {name: f"absent     {why}" for name, why in discovered.absent.items()}
    width = max(map(len, lines))
    for name, line in lines.items():
        print(f"{name:<{width}}  {line}")
    return 0


def _present(pool: WorkerPool, backend: Backend, cards: dict[str, int]) -> str:
    facts = pool.facts(backend)
    parts = [
        f"{cards[backend.name]} card(s)" if cards.get(backend.name) else "",
        f"Paddle {facts.paddle_version}, {len(facts.kernels)} kernels",
        " ".join(backend.modes),
        " ".join(name for name in backend.precisions if name not in OTHER_DTYPES),
        "runs only when named" if backend.name == "onednn" else "",
    ]
    return f"{'simulated' if backend.simulated else 'found':<9}  {'; '.join(filter(None, parts))}"
