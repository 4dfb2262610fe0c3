"""Which op checks a run makes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from parity.backends.base import Target
from parity.cases.generators import recipes
from parity.cases.op import Op
from parity.cases.ops import bare_name, catalogue, most_direct, naming_rank
from parity.cases.scope import left_out, names_of
from parity.checks.ops.check import FEWEST_REPEATS, OpCheck
from parity.checks.selection import Selection
from parity.errors import UsageError, unknown
from parity.families import HELPERS, VIEWS
from parity.judge.arithmetic import Arithmetic
from parity.settings import Settings
from parity.vocabulary import FLOATS, HALVES, VARIANTS, kernel_of

# What an unnamed quick run tries: the dtypes that accelerators are used in, and a few ops of each sort in graphs.
QUICK_DTYPES = ("float32", "float16", "bfloat16", "int64", "bool")
SMOKE_DTYPES = QUICK_DTYPES[:4]
QUICK_IN_GRAPHS = ("add", "matmul", "softmax")
# The CPU and sim leave these out when they accompany other backends: the checks are many, and sim has no such kernels.
NOT_IN_COMPANY = ("sparse.", "distribution.")
QUICK_ON_SIM = (*QUICK_IN_GRAPHS, "conv2d", "cross_entropy", "embedding", "exp", "gelu", "layer_norm", "mean", "sum")
# Eager mode makes a view, calls another kernel or composes the result, so only a graph launches these kernels.
ONLY_IN_GRAPHS = {
    *(kernel_of(kernel, variant) for kernel in VIEWS for variant in VARIANTS),
    *(kernel_of(kernel, "double_grad") for kernel in ("log", "matmul", "multiply", "subtract")),
    *("arange", "fused_feedforward", "fused_feedforward_grad"),
}
_OTHER_RESULT = {"argsort": "sort"}  # the op that shows what a kernel's most direct one does not return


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
        if variants >= {"", "grad"} and not (settings.level == "quick" and settings.ops):
            variants = set(op.variants)
        for target in map(_with_halves_on_cpu, selection.targets(op.modes, op.dtypes)):
            if target.mode in target.backend.op_modes or target.lacks:
                planned = (check for check in checks(op, target, variants) if _is_in_level(check, selection))
                yield from (_with_effort(check, selection) for check in planned)


def checks(op: Op, target: Target, variants: Collection[str] = ("", "grad")) -> Iterator[OpCheck]:
    """The op's checks on this target, for those of `variants` that it has."""
    has = {"": True, "grad": target.precision in FLOATS and target.backend.gradients}
    modes = ("eager", "static") if kernel_of(op.name, "double_grad") in ONLY_IN_GRAPHS else ("eager",)
    # Finite differences are too coarse to judge float64.
    has["double_grad"] = has["grad"] and target.mode in modes and target.precision != "float64"
    for variant in (variant for variant in op.variants if variant in variants and has[variant]):
        yield OpCheck(name=op.name, target=target, op=op, variant=variant)


def _no_such_sample(planned: Sequence[OpCheck], settings: Settings) -> UsageError:
    assert settings.sample
    if settings.level != "full" and any(check.has_sample(replace(settings, level="full")) for check in planned):
        return UsageError(f"the sample {settings.sample!r} needs --parity-level full")
    return unknown(
        "sample", settings.sample, dict.fromkeys(recipe.name for recipe in recipes(planned[0].op, settings.level))
    )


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


def _is_in_level(check: OpCheck, selection: Selection) -> bool:
    """Each level contains the one below. An op that is named is checked at smoke in the same ways as at quick."""
    settings, target = selection.settings, check.target
    if check.op.if_registered and not _is_registered(check, target.precision, selection):
        return False
    if settings.level == "full":
        return True
    if settings.ops:
        is_eager = target.mode == "eager" or "eager" not in target.backend.modes
        return is_eager or bool(settings.modes) or target.precision == check.op.usual_dtype
    if check.op.name.startswith(NOT_IN_COMPANY) and selection.only_accompanies(target.backend):
        return False
    if settings.level == "smoke" and not target.lacks:
        return any(_is_check_of(kernel, check, selection) for kernel in check.kernels)
    return _is_at_quick(check, selection) or any(_is_check_of(kernel, check, selection) for kernel in check.kernels)


def _is_registered(check: OpCheck, dtype: str, selection: Selection) -> bool:
    return dtype in selection.kernels.get(check.target.backend, {}).get(check.kernels[0], ())


def _with_effort(check: OpCheck, selection: Selection) -> OpCheck:
    """The most crossed samples and the many repeats go to the backend that is under test."""
    settings, backend = selection.settings, check.target.backend
    others = {other.name for other in selection.backends} - {"cpu"}
    if selection.only_accompanies(backend) and others != {backend.name} and settings.level != "full":
        return replace(check, leads=False, repeats=None if settings.ops or settings.sample else FEWEST_REPEATS)
    return replace(check, leads=_leads(check, selection))


def _leads(check: OpCheck, selection: Selection) -> bool:
    """Whether its dtype is the one that gets the most crossed samples."""
    precisions = selection.settings.precisions or check.target.backend.precisions
    dtypes = [dtype for dtype in (check.op.usual_dtype, *QUICK_DTYPES, *check.op.dtypes) if dtype in check.op.dtypes]
    dtypes = [dtype for dtype in dtypes if dtype in precisions]
    registered = [dtype for dtype in dtypes if _is_registered(check, dtype, selection)]
    return [check.target.precision] == (registered or dtypes)[:1]


def _is_at_quick(check: OpCheck, selection: Selection) -> bool:
    settings, op, target = selection.settings, check.op, check.target
    if check.second_order:
        return False
    if target.mode != "eager" and "eager" in target.backend.modes and not settings.modes:
        return target.precision == op.usual_dtype and op.name in QUICK_IN_GRAPHS
    if settings.precisions or target.precision == op.usual_dtype:
        return True
    # Beside other backends sim is only a demonstration, and its other dtypes would double the run.
    is_brief = target.backend.name == "sim" and selection.only_accompanies(target.backend)
    return target.precision in QUICK_DTYPES and (not is_brief or op.name in QUICK_ON_SIM)


def _is_check_of(kernel: str, check: OpCheck, selection: Selection) -> bool:
    """Whether it is the check that stands for this kernel of the device. The smoke level consists of these."""
    op, target = check.op, check.target
    needs_graph = kernel in ONLY_IN_GRAPHS or "eager" not in op.modes
    modes = selection.settings.modes or [target.backend.modes[0], *["static"] * needs_graph]
    if target.mode not in modes or target.precision not in _dtypes_to_try(kernel, check, selection):
        return False
    is_direct = most_direct(kernel, target.precision) in (op, None) or _OTHER_RESULT.get(kernel) == op.name
    return is_direct or (op.random and kernel == op.kernels[0])


def _dtypes_to_try(kernel: str, check: OpCheck, selection: Selection) -> Collection[str]:
    backend, usual = check.target.backend, check.op.usual_dtype
    common = [usual] if selection.only_accompanies(backend) else [usual, *SMOKE_DTYPES]
    if not (table := selection.kernels.get(backend)):  # the device is not here, or has no table of kernels
        return selection.settings.precisions or common
    registered = table.get(kernel, ())
    offered = [dtype for dtype in backend.precisions if dtype in registered]
    if registered and not offered:  # Paddle looks it up by another operand, such as a complex or a float8 one
        return [usual]
    if selection.settings.precisions or (
        selection.settings.level == "quick" and not selection.only_accompanies(backend)
    ):
        return registered
    return [dtype for dtype in common if dtype in offered] if {*offered} & {*SMOKE_DTYPES} else offered[:1]
