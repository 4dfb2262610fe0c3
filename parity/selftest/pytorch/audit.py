"""Holding PyTorch's kernels to our budgets, with no Paddle. They are taken to be honest, so an alarm is a false one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from parity.backends.base import Backend, Target
from parity.calls.judge import judge
from parity.calls.record import Call
from parity.calls.truth import expect
from parity.cases.op import Op
from parity.cases.samples import Sample
from parity.checks.ops.check import OpCheck, batches
from parity.checks.ops.plan import checks, selected
from parity.families import HEAVY
from parity.judge.arithmetic import Arithmetic
from parity.protocol.ops import Answer
from parity.selftest.pytorch.host import PyTorch
from parity.settings import Settings
from parity.traits.measure import Measurement, measure

FORMATS = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_PYTORCH = Backend("pytorch", "cpu")


@dataclass
class Row:
    """One format, forward or backward."""

    checks: int = 0
    samples: int = 0
    worst: float = 0.0  # error within budget, as a share of it
    alarms: list[str] = field(default_factory=list)


def plan(torch: PyTorch, settings: Settings) -> Iterator[tuple[str, OpCheck]]:
    for op, variants in selected(settings.ops).items():
        for format, dtype in FORMATS.items():
            applies = dtype in op.dtypes and (format != "tf32" or any(map(HEAVY.search, [op.name, *op.kernels])))
            if op.name in torch.ops and op.truth and applies and dtype in (settings.precisions or [dtype]):
                target = Target(_PYTORCH, "eager", dtype)
                yield from ((format, check) for check in checks(op, target) if check.variant in variants)


def audit(torch: PyTorch, settings: Settings, format: str, check: OpCheck, row: Row) -> None:
    """Add one check to its row. The samples on which PyTorch is listed as different are left out."""
    arithmetic, judged = Arithmetic(tf32=format == "tf32"), row.samples
    for batch in batches(check.samples(settings)):
        for sample, answer in zip(batch, torch.answers(check, False, batch, arithmetic.tf32), strict=True):
            if not answer.absent and isinstance(expected := expect(check.op, sample, arithmetic), list):
                record = judge(Call(check.op, sample, arithmetic), expected, answer)
                row.samples += 1
                row.worst = row.worst if record.mismatches else max(row.worst, record.ratio)
                row.alarms += [
                    f"{check.name} {check.variant} {format}: {mismatch}" for mismatch in record.mismatches[:1]
                ]
    row.checks += row.samples > judged


def traits(torch: PyTorch, tf32: bool) -> Measurement:
    def compute(op: Op, sample: Sample) -> Answer | None:
        values = None if sample.aliasing else torch.values(op, [sample], tf32)[0]
        return None if values is None else Answer(values)

    return measure(compute, ["float32"] if tf32 else ["float32", "float64", "float16", "bfloat16", "int64"])
