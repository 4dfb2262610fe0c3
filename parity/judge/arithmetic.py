"""What a device may legitimately do with numbers, and the formats that follow from it for one dtype."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from parity.errors import UsageError, unknown
from parity.judge.formats import FLOAT32, FLOAT64, FORMATS, TF32, Format


@dataclass(frozen=True)
class Arithmetic:
    """A vendor's declaration. The default is IEEE arithmetic, with float32 inside half-precision kernels."""

    tf32: bool = False  # float32 products in matmul and convolution keep 11 bits of each operand
    normwise: bool = False  # Winograd, FFT or Strassen: a product's error scales with the largest, not with its own
    flush_to_zero: bool = False  # subnormal inputs and results count as zero
    half_steps: bool = False  # half-precision kernels round after every step
    half_partials: bool = False  # ... and accumulate in half precision
    ulps: float = 0  # the error of maths functions, where that is more than CUDA documents

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        declared = [(each.name, getattr(self, each.name)) for each in fields(self)]
        return ", ".join(name if value is True else f"{name}={value:g}" for name, value in declared if value)

    @classmethod
    def declared(cls, declarations: Sequence[str], kernels: Sequence[str] = ()) -> Arithmetic:
        """From `--parity-arithmetic`: each `[KERNEL:]NAME[=NUMBER]` that is for the device or one of these kernels."""
        names = {each.name: each.type for each in fields(cls)}
        allowed: dict[str, Any] = {}
        for declaration in declarations:
            pattern, setting = _split(declaration)
            name, equals, number = setting.replace("-", "_").partition("=")
            if name not in names:
                raise unknown("kind of arithmetic", name, names)
            if (names[name] == "bool") == bool(equals) or (equals and not re.fullmatch(r"\d+(\.\d+)?", number)):
                spelling = name if names[name] == "bool" else f"{name}=NUMBER"
                raise UsageError(f"--parity-arithmetic: write {spelling}, not {setting!r}")
            if not pattern or any(fnmatchcase(kernel, pattern) for kernel in kernels):
                allowed[name] = float(number) if equals else True
        return cls(**allowed)

    @classmethod
    def by_kernel(cls, declarations: Sequence[str]) -> dict[str, Arithmetic]:
        """What is declared for some kernels alone, by the pattern of their names."""
        pairs = [pair for pair in map(_split, declarations) if pair[0]]
        return {pattern: cls.declared([setting for each, setting in pairs if each == pattern]) for pattern, _ in pairs}

    def working(self, dtype: str, stepwise: bool = False, averaged: bool = False) -> Working:
        """`stepwise` says that intermediate results may be stored, as between the kernels of a composite op."""
        storage = FORMATS.get(dtype, FLOAT32)  # integer inputs to a real function give float32
        wide = FLOAT64 if storage is FLOAT64 else FLOAT32
        return Working(
            storage=storage,
            wide=wide,
            step=storage if stepwise or self.half_steps else wide,
            partial=storage if self.half_partials else wide,
            operand=TF32 if self.tf32 and storage is FLOAT32 else None,
            declared=self,
            averaged=averaged,
        )


def _split(declaration: str) -> tuple[str, str]:
    pattern, _, setting = declaration.lower().replace(" ", "").rpartition(":")
    return pattern, setting


@dataclass(frozen=True)
class Working:
    storage: Format  # of tensors in memory
    wide: Format  # of maths functions
    step: Format  # of each intermediate result
    partial: Format  # of the partial sums in an accumulation
    operand: Format | None  # to which the operands of a matrix product are cut
    declared: Arithmetic
    averaged: bool = False  # bounds are on the mean error of many elements, in which their own roundings cancel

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
