"""Whether a check that gave numbers was a test of the device, in the precision that was asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from parity.families import BOOKKEEPING, HEAVY
from parity.protocol.devices import Placement
from parity.result import Failure, Mismatch
from parity.verdict.evidence import OfKernels, OfModel
from parity.vocabulary import HALVES, compute_dtype


def gaps(
    under_test: OfKernels | OfModel | None, placement: Placement, precision: str, strict: bool
) -> Iterator[Mismatch]:
    """Yields what the placement leaves unproven. A model may fall back in part, but not in all of its products."""
    if under_test and not placement.launched:
        yield Mismatch("", note="no kernel was seen to run", failure=Failure.INCONCLUSIVE)
    elif isinstance(under_test, OfKernels):
        yield from _of_kernels(under_test.kernels, placement)
    elif isinstance(under_test, OfModel):
        yield from _of_model(under_test.harness, placement, compute_dtype(precision))
        yield from _fell_back(list(placement.fallback) if strict else [])


def _of_kernels(kernels: Sequence[str], placement: Placement) -> Iterator[Mismatch]:
    tested = [kernel for kernel in kernels if kernel in placement.launched]
    if kernels and not tested:
        why = f"{kernels[0]} was never launched: {', '.join(placement.launched)} stood in for it"
        yield Mismatch("", note=why, failure=Failure.INCONCLUSIVE, kernel=kernels[0])
    for kernel in (kernel for kernel in tested or placement.launched if kernel in placement.fallback):
        where = "partly on the CPU" if kernel in placement.device else "on the CPU"
        yield Mismatch("", note=f"{kernel} ran {where}", failure=Failure.FALLBACK, kernel=kernel)


def _of_model(harness: Sequence[str], placement: Placement, dtype: str) -> Iterator[Mismatch]:
    device, fallback = _computing(placement.device, harness), _computing(placement.fallback, harness)
    # Half precision is for the products. AMP quietly runs them in float32 where the device has no other kernel.
    products = [kernel for kernel in {**device, **fallback} if HEAVY.search(kernel)]
    heavy = products if products and dtype in HALVES else list(device)
    used = sorted({dtype for kernel in heavy for dtype in device.get(kernel, ())})
    if not (device or fallback):
        yield Mismatch("", note="the model launched no kernel that computes", failure=Failure.INCONCLUSIVE)
    elif not used or (products and not device.keys() & products):
        yield from _fell_back(products or list(fallback))
    elif dtype not in used:
        why = f"the device computed {', '.join(heavy)} in {', '.join(used)}, not in {dtype}"
        yield Mismatch("", note=why, failure=Failure.UNSUPPORTED, kernel=heavy[0])


def _fell_back(kernels: Sequence[str]) -> list[Mismatch]:
    return [
        Mismatch("", note=f"{kernel} fell back to the CPU", failure=Failure.FALLBACK, kernel=kernel)
        for kernel in kernels
    ]


def _computing(kernels: Mapping[str, list[str]], harness: Sequence[str]) -> dict[str, list[str]]:
    own = {
        kernel: dtypes for kernel, dtypes in kernels.items() if not (kernel in harness or BOOKKEEPING.fullmatch(kernel))
    }
    floats = {kernel: [dtype for dtype in dtypes if "float" in dtype] for kernel, dtypes in own.items()}
    return {kernel: dtypes for kernel, dtypes in floats.items() if dtypes}
