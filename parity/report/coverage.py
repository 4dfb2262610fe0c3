"""What a run's results show of each kernel of a device, in each dtype."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from parity.cases.scope import vendor_kernels
from parity.families import VIEWS
from parity.result import Result, Verdict
from parity.vocabulary import COPY, FLOATS, compute_dtype, split_kernel

# Where results differ, the earlier state stands.
STATES = {
    "FAILING": "the suspect of a failed check",
    "known": "wrong, but as listed or as on Paddle's CPU",
    "checked": "ran on the device in an op check that passed",
    "launched": "ran on the device, but in no op check that passed",
    "fallback": "ran on the CPU instead",
    "registered": "the device has it, and nothing launched it",
}
Coverage = dict[str, dict[str, str]]  # the state, by kernel and dtype


def measure(results: Iterable[Result], registered: Mapping[str, Sequence[str]]) -> Coverage:
    seen = [(kernel, dtype, "registered") for kernel, dtypes in registered.items() for dtype in dtypes]
    seen += [cell for result in results for cell in _shown_by(result)]
    coverage: Coverage = {}
    for kernel, dtype, state in sorted(seen, key=lambda cell: list(STATES).index(cell[2])):
        coverage.setdefault(kernel, {}).setdefault(dtype, state)
    return dict(sorted(coverage.items()))


def unlaunched(results: Iterable[Result], registered: Mapping[str, Sequence[str]]) -> list[str]:
    """The registered kernels that were launched in no dtype, whatever the verdicts were."""
    states = measure(results, registered)
    return [kernel for kernel in sorted(registered) if {*states[kernel].values()} <= {"registered", "fallback"}]


def _shown_by(result: Result) -> Iterator[tuple[str, str, str]]:
    device, fallback = result.placement.device, result.placement.fallback
    makes_views = result.mode == "eager" and not result.name.endswith(COPY)
    computed = {name: device[name] for name in device if not makes_views or split_kernel(name)[0] not in VIEWS}
    passed = result.verdict is Verdict.PASS and result.kind == "op"
    for state, kernels in (("checked" if passed else "launched", computed), ("fallback", fallback)):
        yield from ((kernel, dtype, state) for kernel, dtypes in kernels.items() for dtype in dtypes)
    # Under --parity-strict a kernel fails for not being there, which is not being wrong.
    is_gap = any(not mismatch.failure.of_device for mismatch in result.mismatches[:1])
    wrong = (result.verdict.failed or result.verdict.excused) and not is_gap
    if wrong and result.kernel and (result.kernel in device or result.kernel not in fallback):
        own = compute_dtype(result.precision)
        dtypes = device.get(result.kernel, [own])  # a crash leaves no placement
        for dtype in [own] if own in dtypes else dtypes:
            yield result.kernel, dtype, "FAILING" if result.verdict.failed else "known"


def table(coverage: Coverage) -> Iterator[str]:
    present = {dtype for states in coverage.values() for dtype in states}
    dtypes = [*(dtype for dtype in FLOATS if dtype in present), *sorted(present - set(FLOATS))]
    width = max(map(len, ["kernel", *coverage]))
    rows = {kernel: [states.get(dtype, "-") for dtype in dtypes] for kernel, states in coverage.items()}
    for kernel, cells in {"kernel": dtypes, **rows}.items():
        yield "  ".join([kernel.ljust(width), *(cell.ljust(len("registered")) for cell in cells)]).rstrip()


def summary(coverage: Coverage) -> Iterator[str]:
    counts = Counter(state for states in coverage.values() for state in states.values())
    yield from (f"{counts[state]:>6}  {state:<10}  {meaning}" for state, meaning in STATES.items())
    vendors = vendor_kernels()
    ran = [kernel for kernel in vendors if set(coverage.get(kernel, {}).values()) - {"fallback", "registered"}]
    yield f"Of the {len(vendors)} kernels that vendors commonly implement, {len(ran)} ran on the device."
