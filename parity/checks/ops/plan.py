"""Which op checks a run makes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from parity.backends.base import Target
from parity.cases.generators import recipes
from parity.cases.op import Op
from parity.cases.ops import bare_name, catalogue, most_direct, naming_rank
from parity.cases.scope import left_out, names_of
from parity.checks.ops.check import OpCheck
from parity.checks.selection import Selection
from parity.errors import UsageError, unknown
from parity.judge.arithmetic import Arithmetic
from parity.settings import Settings
from parity.vocabulary import FLOATS, HALVES, HELPERS, kernel_of

# What an unnamed quick run tries: the dtypes that accelerators are used in, and a few ops of each sort in graphs.
QUICK_DTYPES = ("float32", "float16", "bfloat16", "int64", "bool")
SMOKE_DTYPES = QUICK_DTYPES[:4]
QUICK_IN_GRAPHS = ("add", "matmul", "softmax")
# The CPU and sim leave these out when they accompany other backends: the checks are many, and sim has no such kernels.
NOT_IN_COMPANY = ("sparse.", "distribution.")
QUICK_ON_SIM = (*QUICK_IN_GRAPHS, "conv2d", "cross_entropy", "embedding", "exp", "gelu", "layer_norm", "mean", "sum")


def plan_ops(selection: Selection) -> Iterator[OpCheck]:
    settings = selection.settings
    Arithmetic.declared(settings.arithmetic)  # a misspelt declaration is bad usage, before anything runs
    planned = _planned(selection)
    if settings.sample:
        of_ops = list(planned)
        if of_ops and not (planned := [check for check in of_ops if check.has_sample(settings)]):
            raise _no_such_sample(of_ops, settings)
    return iter(planned)


def _planned(selection: Selection) -> Iterable[OpCheck]:
    settings = selection.settings
    ops = selected(settings.ops)
    for op in sorted(ops, key=lambda op: (naming_rank(op.name, settings.ops), op.kernels[0] not in HELPERS)):
        variants = ops[op]
        if settings.level != "quick" and variants >= {"", "grad"}:
            variants = set(op.variants)
        for target in map(_with_halves_on_cpu, selection.targets(op.modes, op.dtypes)):
            if _worth_trying(op, target, selection):
                yield from (each for each in checks(op, target, variants) if _is_in_level(each, selection))


def checks(op: Op, target: Target, variants: Collection[str] = ("", "grad")) -> Iterator[OpCheck]:
    """The op's checks on this target, for those of `variants` that it has."""
    has = {"": True, "grad": target.precision in FLOATS and target.backend.gradients}
    # Finite differences are too coarse to judge float64.
    has["double_grad"] = has["grad"] and target.mode == "eager" and target.precision != "float64"
    for variant in (each for each in op.variants if each in variants and has[each]):
        yield OpCheck(name=op.name, target=target, op=op, variant=variant)


def _no_such_sample(planned: Sequence[OpCheck], settings: Settings) -> UsageError:
    assert settings.sample
    if settings.level != "full" and any(check.has_sample(replace(settings, level="full")) for check in planned):
        return UsageError(f"the sample {settings.sample!r} needs --parity-level full")
    return unknown("sample", settings.sample, dict.fromkeys(x.name for x in recipes(planned[0].op, settings.level)))


def selected(names: Sequence[str]) -> dict[Op, set[str]]:
    """The ops that these API or kernel names mean, each with its variants. No name means all."""
    if not names:
        return {op: {"", "grad"} for op in catalogue().values()}
    index: dict[str, list[tuple[Op, set[str]]]] = {}
    for op in catalogue().values():
        for name in names_of(op):
            index.setdefault(name.lower(), []).append((op, {"", "grad"}))
            for variant in op.variants[1:]:
                index.setdefault(kernel_of(name.lower(), variant), []).append((op, {variant}))
    variants_by_op: dict[Op, set[str]] = {}
    for name in names:
        key = bare_name(name)
        if key not in index:
            raise left_out(name, key) or unknown("op", name, index)
        for op, variants in index[key]:
            variants_by_op.setdefault(op, set()).update(variants)
    return variants_by_op


def _with_halves_on_cpu(target: Target) -> Target:
    """The CPU has too few half-precision kernels to offer those dtypes, but they are audited when asked for."""
    return replace(target, lacks="") if target.backend.name == "cpu" and target.lacks in HALVES else target


def _worth_trying(op: Op, target: Target, selection: Selection) -> bool:
    settings = selection.settings
    if target.mode not in target.backend.op_modes and not target.lacks:
        return False
    if settings.level == "full":
        return True
    backend, usual = target.backend, op.usual_dtype
    if settings.level == "smoke" and not (settings.ops or settings.precisions):
        is_brief = backend.name in ("cpu", "sim") and len(selection.backends) > 1  # they only accompany others
        dtypes = [usual] if is_brief else [usual, *SMOKE_DTYPES]
        return target.precision in dtypes and (bool(settings.modes) or target.mode == backend.modes[0])
    if target.mode != "eager" and "eager" in backend.modes and not settings.modes:
        return target.precision == usual and (bool(settings.ops) or op.name in QUICK_IN_GRAPHS)
    if op.name.startswith(NOT_IN_COMPANY) and backend.name in ("cpu", "sim") and len(selection.backends) > 1:
        return bool(settings.ops)
    if settings.ops or settings.precisions or target.precision == usual:
        return True
    # Beside other backends sim is only a demonstration, and its other dtypes would double the run.
    brief = backend.name == "sim" and len(selection.backends) > 1
    return target.precision in QUICK_DTYPES and (not brief or op.name in QUICK_ON_SIM)


def _is_in_level(check: OpCheck, selection: Selection) -> bool:
    """The smoke level has one check of each kernel that the device registers. A named op is checked in any case."""
    backend, dtype = check.target.backend, check.target.precision
    if selection.settings.level != "smoke" or selection.settings.ops or check.target.lacks:
        return True
    registered = selection.kernels.get(backend)
    kernels = [each for each in check.kernels if not registered or dtype in registered.get(each, ())]
    return any(most_direct(kernel, dtype) in (check.op, None) for kernel in kernels)
