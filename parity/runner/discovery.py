"""Finding backends: those that were named, or all that this machine has."""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from parity.backends.base import CAN_FORK, Backend
from parity.backends.cpu import PLAIN, cpu
from parity.backends.installation import locate, may_have_hardware
from parity.backends.plugin import plugin
from parity.backends.sim.backend import sim, stand_in
from parity.errors import Unavailable, UsageError, unknown
from parity.runner.pool import WorkerPool
from parity.settings import Settings
from parity.vocabulary import BACKENDS, BUILT_IN, WITHOUT_CARDS, card_of, compute_dtype, type_of

SOFTWARE = ("cpu", "onednn", "sim")
# Plug-ins that vendors publish. Naming one that is absent is no typing mistake.
_PUBLISHED = ("mlu", "gcu", "sdaa", "intel_hpu", "intel_gpu", "mps", "supa", "custom_cpu", "iluvatar_gpu", "metax_gpu")


@dataclass
class Discovery:
    backends: list[Backend] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  # the reason, by name


def find(pool: WorkerPool, names: Iterable[str]) -> Discovery:
    """The backends with these names, each `TYPE[:N]`. All start loading before any is waited for."""
    backends, absent, loading = [], {}, {}
    for name in dict.fromkeys(map(canonical, names)):
        try:
            loading[name] = _with_card(name, pool.settings)
            pool.warm(_as_started(loading[name]))
        except Unavailable as error:
            absent[name] = str(error)
    for name, backend in loading.items():
        try:
            backends.append(_present(pool, backend))
        except Unavailable as error:
            absent[name] = str(error)
    cards = Counter(backend.name for backend in backends)
    return Discovery([replace(backend, one_of_several=cards[backend.name] > 1) for backend in backends], absent)


def hardware(pool: WorkerPool) -> dict[str, int]:
    """The accelerator types that the Paddle under test can drive, each with its number of cards."""
    python = pool.settings.python
    # The CPU's worker hides all cards, but it is running anyway and knows whether there is any use in looking.
    if not locate(python).has_plugins and list(pool.ask(cpu(pool.settings), "parity.worker.device:cards")) == ["cpu"]:
        return {}
    survey = Backend("survey", "cpu", python)
    try:
        cards = pool.ask(survey, "parity.worker.device:cards")
        libraries = pool.ask(survey, "parity.worker.device:plugin_libraries")
    finally:
        pool.worker(survey).close()
    if libraries and set(cards) <= {"cpu", *BUILT_IN}:  # Paddle passes over such a library with a warning
        raise Unavailable(f"Paddle loaded no device from the plug-in {', '.join(libraries)}")
    return {name.lower(): count for name, count in cards.items() if name != "cpu"}


def canonical(name: str) -> str:
    device_type, colon, card = name.strip().lower().partition(":")
    if colon and (not card.isdecimal() or device_type in WITHOUT_CARDS):
        form = "has no numbered cards" if card.isdecimal() else "takes a card's number after the colon"
        raise UsageError(f"bad device {name!r}: {device_type} {form}")
    return f"{device_type}:{int(card)}" if colon else device_type


def as_declared(device_type: str, settings: Settings) -> Backend:
    """The backend as its file describes it, present or not. Nothing is started, and `sim` is not compiled."""
    return plugin(device_type, settings) if device_type == "sim" else _maker(device_type)(settings)


def _with_card(name: str, settings: Settings) -> Backend:
    locate(settings.python)  # one that is too old would only fail to import the worker
    backend = _maker(type_of(name))(settings)
    return replace(backend, device=backend.device + card_of(name))


def _maker(name: str) -> Callable[[Settings], Backend]:
    """A backend of our own is the function of its name, in the file of its name."""
    if name not in BACKENDS:
        return partial(plugin, name)
    return sim if name == "sim" else getattr(importlib.import_module(f"parity.backends.{name}"), name)


def _as_started(backend: Backend) -> Backend:
    """Hardware that this Paddle cannot have is looked for in a fork of the CPU's process, which saves an import."""
    if backend.name in SOFTWARE or backend.python or may_have_hardware():
        return backend
    return replace(backend, env=PLAIN, shell_flags=False, forkable=CAN_FORK)


def _present(pool: WorkerPool, backend: Backend) -> Backend:
    try:
        return _as_registered(pool, _as_started(backend))
    except Unavailable as error:
        if backend.name in SOFTWARE:
            raise
        if backend.name not in (*BACKENDS, *_PUBLISHED) and backend.name not in (installed := hardware(pool)):
            raise unknown("device", backend.name, [*BACKENDS, *installed, *_PUBLISHED]) from None
        if not pool.settings.simulate:
            simulate = "; or add --parity-simulate to stand sim in" if locate(backend.python).takes_plugins else ""
            raise Unavailable(f"{error}. To try: {backend.advice}{simulate}") from None
    return _as_registered(pool, stand_in(backend, pool.settings))


def _as_registered(pool: WorkerPool, backend: Backend) -> Backend:
    """The backend without the precisions in which its device has no kernel at all."""
    facts = pool.facts(backend)
    dtypes = {dtype for dtypes in facts.kernels.values() for dtype in dtypes}
    if facts.compute_capability and facts.compute_capability < 80:
        dtypes.discard("bfloat16")  # Paddle registers these kernels on any card, and supports them from 8.0 on
    if not backend.dispatches_kernels:
        return backend
    return replace(backend, precisions=tuple(name for name in backend.precisions if compute_dtype(name) in dtypes))
