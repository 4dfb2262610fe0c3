"""How much of Paddle the catalogue reaches, measured by running each op's plainest samples on the CPU or on sim."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from parity.backends.base import Target
from parity.backends.cpu import REFERENCE
from parity.backends.sim.backend import sim
from parity.calls.answers import ask
from parity.cases.generators import recipes
from parity.cases.op import Op
from parity.cases.ops import catalogue
from parity.cases.recipes import Recipe, realize, suits, typical_sizes
from parity.cases.samples import Sample
from parity.cases.scope import unchecked
from parity.runner.pool import WorkerPool
from parity.vocabulary import FLOATS


@dataclass
class Census:
    """Each public function, by its first name, is in one of the lists; but `defined` is a part of `checked`."""

    paddle: str
    launched: set[str] = field(default_factory=set)  # kernels
    checked: list[str] = field(default_factory=list)
    defined: list[str] = field(default_factory=list)  # by NumPy code that owes nothing to Paddle
    in_place: list[str] = field(default_factory=list)  # run as a sample of a checked function
    listed: list[str] = field(default_factory=list)  # with a reason, or the in-place variant of one that is
    forgotten: list[str] = field(default_factory=list)


def take_census(pool: WorkerPool) -> Census:
    census = Census(pool.facts(REFERENCE).paddle_version)
    answered: dict[str, list[Op]] = {}
    answered_in_place: set[str] = set()
    for op in catalogue().values():
        ran, launched = _run_somewhere(op, pool)
        census.launched.update(launched)
        answered.setdefault(op.api, []).extend([op] if ran else [])
        answered_in_place.update(op.api for sample in ran if sample.aliasing)

    functions = pool.reference().call("parity.worker.ops.public:functions")
    names_of = {path: paths for paths in functions for path in paths}
    listed = {api for entry in unchecked() for api in entry.apis}
    for paths in functions:
        out_of_place = {name for path in paths if path.endswith("_") for name in names_of.get(path[:-1], ())}
        if ops := [op for path in paths for op in answered.get(path, ())]:
            census.checked.append(paths[0])
            census.defined += paths[:1] if any(op.truth for op in ops) else []
        elif out_of_place & answered_in_place:
            census.in_place.append(paths[0])
        else:
            (census.listed if listed & {*paths, *out_of_place} else census.forgotten).append(paths[0])
    return census


def _run_somewhere(op: Op, pool: WorkerPool) -> tuple[list[Sample], set[str]]:
    """The samples that gave a result, and the kernels that they launched. What the CPU cannot run is tried on sim."""
    for on_sim, mode in itertools.product((False, True), [mode for mode in ("eager", "static") if mode in op.modes]):
        ran, launched = list[Sample](), set[str]()
        for samples in _plainest(op, on_sim):
            with pool.case():
                worker = pool.worker(Target(sim(pool.settings), mode, op.usual_dtype)) if on_sim else pool.reference()
                reply = ask(worker, op, samples, mode)()
            launched.update(reply.placement.device)
            ran += [sample for sample, answer in zip(samples, reply.answers, strict=True) if answer.values is not None]
        if ran:
            return ran, launched
    return [], set()


def _plainest(op: Op, on_sim: bool) -> Iterator[list[Sample]]:
    """A batch for the forward call and one for the gradient, in one dtype."""
    dtype = op.usual_dtype
    chosen = [recipe for recipe in recipes(op, "quick") if _is_plain(op, recipe)]
    for grad in (False, True) if op.grad and not op.random and dtype in FLOATS else (False,):
        drawn = (realize(op, recipe, dtype, 0, grad) for recipe in chosen if suits(recipe, dtype, grad))
        if samples := [sample for sample in drawn if sample and (on_sim or not sample.not_on_cpu)]:
            yield samples


def _is_plain(op: Op, recipe: Recipe) -> bool:
    """Whether it is its form's typical call, with any attributes, or that call in place."""
    typical = Recipe(recipe.name, recipe.form, typical_sizes(op, recipe.form), recipe.attrs)
    return recipe in (typical, replace(typical, aliasing="in-place"))
