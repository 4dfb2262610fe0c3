"""The op checks of a run from a bundle: the same checks, with truths and the CPU's answers read instead of computed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from parity.bundles.folder import Bundle, key_of
from parity.bundles.records import IN_FLOAT32, Record
from parity.calls.truth import NoAnswer
from parity.cases.generators import is_named
from parity.cases.samples import Sample
from parity.checks.ops.check import OpCheck
from parity.checks.ops.plan import plan_ops
from parity.checks.ops.trial import Suspect, Trial
from parity.checks.selection import Selection
from parity.errors import UsageError
from parity.judge.compare import Expected
from parity.protocol import Answer
from parity.runner.lab import Lab
from parity.settings import Settings
from parity.verdict.evidence import Evidence

_RIGHT = Answer(values=[])  # no fault can be inherited from it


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
    records: Sequence[Record] = ()  # only while it runs

    def run(self, lab: Lab) -> Evidence:
        key = key_of(self, lab.settings)
        if key not in self.bundle.checks:
            why = f"the bundle does not hold {key}"
            return Evidence(not_run=[why], left_out=why, details={"left_out": why})
        return OpCheck.run(replace(self, records=self.bundle.read(key)), lab)

    def samples(self, settings: Settings) -> Iterable[Sample]:
        return [record.sample for record in self.records if is_named(record.sample.name, settings.sample)]

    def typical(self, settings: Settings) -> list[Sample]:
        return [record.sample for record in self.records[:1]]

    def trial(self, lab: Lab) -> Trial:
        return RecordedTrial(**vars(super().trial(lab)), records={record.sample: record for record in self.records})


@dataclass
class RecordedTrial(Trial):
    """A sample that was not recorded is one that the diagnosis of a failure has made up."""

    records: Mapping[Sample, Record] = field(default_factory=dict)

    def empty_copy(self) -> Trial:
        return RecordedTrial(**vars(super().empty_copy()), records=self.records)

    def expect(self, sample: Sample) -> list[Expected] | NoAnswer:
        if sample in self.records:
            return self.records[sample].wanted
        return super().expect(sample) if self.op.truth else NoAnswer.UNDEFINED

    def on_cpu(self, suspects: list[Suspect]) -> list[Answer]:
        return self._recorded(suspects, self.cpu_mode)

    def on_cpu_in_float32(self, suspects: list[Suspect]) -> list[Answer]:
        return self._recorded(suspects, self.cpu_mode + IN_FLOAT32)

    def _recorded(self, suspects: list[Suspect], key: str) -> list[Answer]:
        records = (self.records.get(each.sample) for each in suspects)
        return [record.cpu.get(key, _RIGHT) if record else _RIGHT for record in records]
