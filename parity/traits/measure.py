"""From the probes' readings to traits of the device, each with its evidence and the declarations that allow it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from parity.judge.formats import FORMATS
from parity.traits.probes import MOST_ULPS, Compute, Prober, Readings
from parity.vocabulary import FLOATS, HALVES

_USUAL_ULPS = 8  # the budgets allow this much to every function that is probed
_HEADROOM = 1.25  # for the arguments that were not tried


@dataclass(frozen=True)
class Trait:
    """One property of a device's arithmetic.

    It has no `declarations` if the device follows IEEE 754, or if only one kernel does not.
    """

    name: str
    evidence: tuple[str, ...]
    declarations: tuple[str, ...] = ()
    only_at_edges: bool = False


@dataclass(frozen=True)
class Measurement:
    """The traits, as the kernels show them that are right on ordinary values."""

    traits: list[Trait]
    broken: dict[str, str]  # what went wrong in each of the other kernels
    sound: set[str]  # the kernels that are right in every dtype

    @property
    def cannot_compute(self) -> bool:
        """Whether so much is broken that nothing should be declared for the device."""
        return "add" in self.broken or len(self.broken) > len(self.sound)


def measure(compute: Compute, dtypes: Collection[str]) -> Measurement:
    probers = {dtype: Prober(compute, dtype) for dtype in (*FLOATS, "int64") if dtype in dtypes}

    def read(probe: Callable[[Prober], Readings], *among: str) -> dict[str, Readings]:
        by_dtype = {dtype: probe(probers[dtype]) for dtype in among if dtype in probers}
        return {dtype: readings for dtype, readings in by_dtype.items() if readings}

    narrow = _switch("float64 computed in float32", "narrow_float64", read(Prober.narrows, "float64"))
    floats = [dtype for dtype in FLOATS if not (dtype == "float64" and narrow.declarations)]  # it would seem to flush
    traits = [
        _flushing(read(Prober.flushes_inputs, *floats), read(Prober.flushes_results, *floats)),
        _switch("results cut towards zero", "round_to_zero", read(Prober.cuts, *floats)),
        _operands(read(Prober.operand_bits, "float32")),
        _accumulators(read(Prober.accumulator_bits, "float32", *HALVES)),
        narrow,
        _switch("int64 computed in int32", "narrow_int64", read(Prober.narrows, "int64")),
        _functions(read(Prober.function_ulps, "float32", *HALVES)),
        # One kernel alone keeps a running variance, so there can be no second witness.
        _switch("unbiased running variance", "unbiased_variance", read(Prober.unbiased_variance, "float32"), least=1),
        _switch("views that are copies", "copied_views", read(Prober.copies_views, "float32")),
    ]
    broken = {
        kernel: f"{dtype}, {fault}" for dtype in reversed(probers) for kernel, fault in probers[dtype].broken.items()
    }
    return Measurement(traits, broken, {kernel for prober in probers.values() for kernel in prober.sound} - set(broken))


def line_to_paste(traits: Iterable[Trait]) -> str:
    return " ".join(["parity_arithmetic =", *(declaration for trait in traits for declaration in trait.declarations)])


def _switch(name: str, declaration: str, by_dtype: Mapping[str, Readings], least: int = 2) -> Trait:
    evidence = tuple(f"{dtype}: {_seen_in(readings, least)}." for dtype, readings in by_dtype.items())
    dtypes = [dtype for dtype, readings in by_dtype.items() if sum(readings.values()) >= least]
    return Trait(name, evidence, _in_dtypes(declaration, dtypes, by_dtype))


def _flushing(inputs: Mapping[str, Readings], results: Mapping[str, Readings]) -> Trait:
    sides = {"inputs": inputs, "results": results}
    evidence = [
        f"{dtype} {side}: {_seen_in(seen)}." for side, by_dtype in sides.items() for dtype, seen in by_dtype.items()
    ]
    either = {dtype: {**inputs.get(dtype, {}), **results.get(dtype, {})} for dtype in {**inputs, **results}}
    for dtype, readings in inputs.items():
        either[dtype] |= {kernel: True for kernel, flushes in readings.items() if flushes}
    declarations = _switch("", "flush_to_zero", either).declarations
    return Trait("flushed subnormals", tuple(evidence), declarations, only_at_edges=True)


def _operands(by_dtype: Mapping[str, Readings]) -> Trait:
    readings = by_dtype.get("float32", {})
    short = {kernel: bits for kernel, bits in readings.items() if bits < FORMATS["float32"].bits}
    declaration = "tf32" if (bits := min(short.values(), default=0)) == FORMATS["tf32"].bits else f"operand_bits={bits}"
    declarations = _in_kernels(declaration, short, readings)
    return Trait("short operands in products", _listed(by_dtype, "bits"), declarations)


def _accumulators(by_dtype: Mapping[str, Readings]) -> Trait:
    declarations: list[str] = []
    for dtype in (half for half in HALVES if half in by_dtype):
        narrow = [kernel for kernel, bits in by_dtype[dtype].items() if bits <= FORMATS[dtype].bits + 1]
        declarations += _in_kernels(f"half_partials@{dtype}", narrow, by_dtype[dtype])
    return Trait("half-precision accumulators", _listed(by_dtype, "bits"), tuple(declarations))


def _functions(by_dtype: Mapping[str, Readings]) -> Trait:
    readings = by_dtype.get("float32", {})
    loose = {
        kernel: math.ceil(reading * _HEADROOM)
        for kernel, reading in readings.items()
        if _USUAL_ULPS < reading <= MOST_ULPS
    }
    if len(loose) > max(len(readings) / 2, 1):
        declarations = [f"ulps={max(loose.values())}@float32"]
    else:
        declarations = [f"{kernel}:ulps={ulps}@float32" for kernel, ulps in loose.items() if len(loose) > 1]
    return Trait("less accurate functions", _listed(by_dtype, "ULP"), tuple(declarations))


def _in_dtypes(declaration: str, dtypes: Sequence[str], measured: Collection[str]) -> tuple[str, ...]:
    return (
        (declaration,)
        if dtypes and len(dtypes) == len(measured)
        else tuple(f"{declaration}@{dtype}" for dtype in dtypes)
    )


def _in_kernels(declaration: str, kernels: Collection[str], measured: Collection[str]) -> tuple[str, ...]:
    """Declares it for the whole device, unless only one op and its gradient have the trait."""
    if len(kernels) < 2:
        return ()
    forward = dict.fromkeys(kernel.removesuffix("_grad") for kernel in kernels)
    if len(forward) > 1 or len(kernels) == len(measured):
        return (declaration,)
    return tuple(f"{kernel}:{declaration}" for kernel in forward)


def _seen_in(readings: Readings, least: int = 2) -> str:
    seen, not_seen = ([kernel for kernel, shows in readings.items() if shows is outcome] for outcome in (True, False))
    if not seen:
        return f"no, in {len(not_seen)} kernel{'s' if len(not_seen) > 1 else ''}"
    if len(seen) < least:
        return f"only in {seen[0]}, so it is that kernel's fault"
    return f"yes, in {', '.join(seen)}" + (f"; not in {', '.join(not_seen)}" if not_seen else "")


def _listed(by_dtype: Mapping[str, Readings], unit: str) -> tuple[str, ...]:
    return tuple(
        f"{dtype}, in {unit}: {', '.join(f'{kernel} {value:.3g}' for kernel, value in readings.items())}."
        for dtype, readings in by_dtype.items()
    )
