"""What a device may legitimately do with numbers, and the formats that follow from it for one dtype."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any

from parity.errors import UsageError, unknown
from parity.judge.formats import FLOAT32, FLOAT64, FORMATS, TF32, Format
from parity.vocabulary import PRECISIONS, precision_named


@dataclass(frozen=True)
class Arithmetic:
    """A vendor's declaration. The default is IEEE arithmetic, with float32 inside half-precision kernels."""

    tf32: bool = False  # float32 products in matmul and convolution keep 11 bits of each operand
    normwise: bool = False  # Winograd, FFT or Strassen: a product's error scales with the largest, not with its own
    flush_to_zero: bool = False  # subnormal inputs and results count as zero
    half_steps: bool = False  # half-precision kernels round after every step
    half_partials: bool = False  # ... and accumulate in half precision
    ulps: float = 0  # the error of maths functions, where that is more than CUDA documents
    operand_bits: float = 0  # the bits that a product keeps of each operand, where that is not TF32's 11
    round_to_zero: bool = False  # results are cut, not rounded
    narrow_float64: bool = False  # float64 is computed in float32
    narrow_int64: bool = False  # int64 is computed in int32
    unbiased_variance: bool = False  # a batch norm's running variance divides by n - 1, as cuDNN's does
    causal_at_last_key: bool = False  # flash attention's diagonal ends at the last key, as it does in version 3
    copied_views: bool = False  # a view is a copy, and misses a later write to its base

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        declared = [(field.name, getattr(self, field.name)) for field in fields(self)]
        return ", ".join(name if value is True else f"{name}={value:g}" for name, value in declared if value)

    @classmethod
    def declared(
        cls, declarations: Sequence[str], kernels: Sequence[str] = (), dtypes: Collection[str] | None = None
    ) -> Arithmetic:
        """Combines each `[KERNEL:]NAME[=NUMBER][@DTYPE]` that holds for one of these kernels and dtypes."""
        names = {field.name: field.type for field in fields(cls)}
        allowed: dict[str, Any] = {}
        for declaration in declarations:
            pattern, setting = _split(declaration)
            setting, at, dtype = setting.partition("@")
            in_dtype = not at or precision_named(dtype) in (PRECISIONS if dtypes is None else dtypes)
            name, equals, number = setting.replace("-", "_").partition("=")
            if name not in names:
                raise unknown("kind of arithmetic", name, names)
            if (names[name] == "bool") == bool(equals) or (equals and not re.fullmatch(r"\d+(\.\d+)?", number)):
                spelling = name if names[name] == "bool" else f"{name}=NUMBER"
                raise UsageError(f"--parity-arithmetic: write {spelling}, not {setting!r}")
            if in_dtype and (not pattern or any(fnmatchcase(kernel, pattern) for kernel in kernels)):
                allowed[name] = float(number) if equals else True
        return cls(**allowed)

    @classmethod
    def by_kernel(cls, declarations: Sequence[str], dtypes: Collection[str] | None = None) -> dict[str, Arithmetic]:
        """What is declared for some kernels alone, by the pattern of their names."""
        pairs = [pair for pair in map(_split, declarations) if pair[0]]
        by_pattern = {
            name: cls.declared([key for value, key in pairs if value == name], dtypes=dtypes) for name, _ in pairs
        }
        return {pattern: own for pattern, own in by_pattern.items() if own}

    def working(self, dtype: str, stepwise: bool = False, averaged: bool = False, ordered: bool = False) -> Working:
        """`stepwise` says that intermediate results may be stored, as between the kernels of a composite op."""
        storage = FORMATS.get(dtype, FLOAT32)  # integer inputs to a real function give float32
        storage = FLOAT32 if storage is FLOAT64 and self.narrow_float64 else storage
        operand = TF32 if self.tf32 and storage is FLOAT32 else None
        if 0 < self.operand_bits < (operand or storage).bits:
            operand = replace(TF32, bits=int(self.operand_bits))
        wide = FLOAT64 if storage is FLOAT64 else FLOAT32
        return Working(
            storage=storage,
            wide=wide,
            step=storage if stepwise or self.half_steps else wide,
            partial=storage if self.half_partials else wide,
            operand=operand,
            declared=self,
            averaged=averaged,
            ordered=ordered,
        )


def _split(declaration: str) -> tuple[str, str]:
    pattern, _, setting = declaration.lower().replace(" ", "").rpartition(":")
    return pattern, setting


@dataclass(frozen=True)
class Working:
    """The formats in which a kernel is taken to work, for one dtype and one declared arithmetic."""

    storage: Format  # of tensors in memory
    wide: Format  # of maths functions
    step: Format  # of each intermediate result
    partial: Format  # of the partial sums in an accumulation
    operand: Format | None  # to which the operands of a matrix product are cut
    declared: Arithmetic
    averaged: bool = False  # bounds are on the mean error of many elements, in which their own roundings cancel
    ordered: bool = False  # the terms of a sum may come in runs of one sign, as a model's do and drawn ones do not

    def underflow(self, format: Format) -> float:
        """The largest absolute error of a result too small to be normal."""
        return format.smallest_normal if self.declared.flush_to_zero else format.smallest_subnormal

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)


_ACTIVE = ContextVar("working", default=Arithmetic().working("float64"))  # noqa: B039 (it is frozen)
working = _ACTIVE.get
