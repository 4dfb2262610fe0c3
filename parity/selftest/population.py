"""The kernels that can be planted in sim, faulty or honest, and a seeded sample of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from parity.backends.sim.faults import KINDS
from parity.cases.op import Op
from parity.cases.ops import by_kernel
from parity.selftest.split import held_out, lot
from parity.vocabulary import split_kernel

Registered = Mapping[str, Collection[str]]  # dtypes by kernel, as in `pool.facts(sim()).kernels`

_POOL = 1 / 12  # of the kernels and dtypes; a kind draws from these first, so that kinds share their truths


@dataclass(frozen=True)
class Planted:
    """One kind in one kernel and dtype. `ops` are those that test the kernel, the most direct first."""

    kind: str
    kernel: str
    dtype: str
    ops: tuple[Op, ...]

    @property
    def spec(self) -> str:
        """The text that plants it, for `sim(faults=...)`."""
        return KINDS[self.kind].spec(self.kernel, self.dtype)

    @property
    def cause(self) -> str | None:
        """What a diagnosis should name."""
        return KINDS[self.kind].cause

    @property
    def variant(self) -> str:
        return split_kernel(self.kernel)[1]

    @property
    def held_out(self) -> bool:
        return held_out(self.kernel, self.kind)


def plantable(registered: Registered) -> Iterator[Planted]:
    """Every kind, faulty or honest, in each of these kernels where it makes sense."""
    kinds = [kind for kind in KINDS.values() if kind.scored]
    for kernel, dtypes in sorted(registered.items()):
        for dtype in dtypes:
            ops = tuple(op for op in by_kernel().get(kernel, ()) if dtype in op.dtypes)
            yield from (Planted(kind.name, kernel, dtype, ops) for kind in kinds if kind.applies(kernel, dtype))


def faulty_kernels(registered: Registered) -> list[Planted]:
    """Every fault that sim can plant in a kernel that some op tests. Some of them change no output."""
    return [planted for planted in plantable(registered) if planted.ops and not KINDS[planted.kind].honest]


def honest_kernels(registered: Registered) -> list[Planted]:
    return [planted for planted in plantable(registered) if planted.ops and KINDS[planted.kind].honest]


def drawn(planted: Iterable[Planted], per_kind: int, seed: int) -> list[Planted]:
    def order(implementation: Planted) -> tuple[bool, float]:
        return lot(seed, implementation.kernel, implementation.dtype) >= _POOL, lot(
            seed, implementation.kernel, implementation.dtype, implementation.kind
        )

    by_kind = defaultdict(list)
    for implementation in sorted(planted, key=order):
        by_kind[implementation.kind].append(implementation)
    return [implementation for group in by_kind.values() for implementation in group[:per_kind]]
