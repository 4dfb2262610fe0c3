"""The op checks of a run from a bundle: the same checks, with truths and the CPU's answers read instead of computed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from parity.bundles.folder import Bundle, key_of
from parity.bundles.records import IN_FLOAT32, StoredCall
from parity.calls.record import Call, Record
from parity.calls.reference import SHARES_NOTHING, Reference
from parity.calls.truth import Truth
from parity.cases.recipes import is_named
from parity.cases.samples import Sample
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.errors import UsageError
from parity.protocol.ops import Answer
from parity.runner.pool import WorkerPool
from parity.settings import Settings
from parity.verdict.evidence import Evidence


def plan_recorded(selection: Selection) -> list[RecordedCheck]:
    settings = selection.settings
    assert settings.bundle
    bundle = Bundle.open(settings.bundle)
    checks = [RecordedCheck(**vars(check), bundle=bundle) for check in plan_ops(selection)]
    held = sorted({key_of(check, settings) for check in checks} & bundle.checks.keys())
    if checks and not held:
        raise UsageError(f"the bundle {bundle.folder} holds none of the selected checks, such as {checks[0].id}")
    for key in held:
        bundle.require_whole(key)
    return checks


@dataclass(frozen=True, kw_only=True)
class RecordedCheck(OpCheck):
    bundle: Bundle = field(repr=False)
    stored: Sequence[StoredCall] = ()  # only while it runs

    def run(self, pool: WorkerPool) -> Evidence:
        key = key_of(self, pool.settings)
        if key not in self.bundle.checks:
            why = f"the bundle does not hold {key}"
            return Evidence(not_run=[why], left_out=why, details={"left_out": why})
        return OpCheck.run(replace(self, stored=self.bundle.read(key)), pool)

    def samples(self, settings: Settings) -> Iterable[Sample]:
        return [call.sample for call in self.stored if is_named(call.sample.name, settings.sample)]

    def typical(self, settings: Settings) -> list[Sample]:
        return [call.sample for call in self.stored[:1]]

    def reference(self, pool: WorkerPool) -> Reference:
        return _StoredReference(self.stored)


class _StoredReference(Reference):
    """A sample that was not stored is one that the diagnosis of a failure has made up."""

    def __init__(self, calls: Iterable[StoredCall]) -> None:
        self._calls = {call.sample: call for call in calls}

    def truth(self, call: Call) -> Truth:
        return self._calls[call.sample].expected if call.sample in self._calls else super().truth(call)

    def answers(self, records: Sequence[Record], mode: str) -> list[list[Answer]]:
        stored = (self._calls[record.sample].cpu if record.sample in self._calls else {} for record in records)
        return [[cpu[key] for key in (mode, mode + IN_FLOAT32) if key in cpu] or [SHARES_NOTHING] for cpu in stored]
