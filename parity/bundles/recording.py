"""Working out everything that op checks would ask of the definitions and of the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.backends.base import Backend
from parity.bundles.folder import key_of
from parity.bundles.records import IN_FLOAT32, StoredCall
from parity.calls.judge import is_right
from parity.calls.record import Record
from parity.calls.reference import LiveCpu
from parity.cases.samples import Sample
from parity.checks.ops.check import OpCheck, batches
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.errors import Unsupported
from parity.protocol.ops import Answer
from parity.runner.discovery import as_declared
from parity.runner.pool import WorkerPool
from parity.runner.process import WorkerLost
from parity.settings import Settings

_ANY_DEVICE = Backend("device", "device")


def planned(settings: Settings) -> list[OpCheck]:
    """What a run with these settings would check. The device need not be here."""
    backends = [backend for name in settings.devices or [""] for backend in _planned_as(name, settings)]
    checks = (check for check in plan_ops(Selection(settings, backends)) if not check.target.lacks)
    return list({key_of(check, settings): check for check in checks}.values())


def _planned_as(device: str, settings: Settings) -> list[Backend]:
    """All devices get the same checks, except the CPU and those that compile whole programs."""
    backend = as_declared(device.lower(), settings)
    if backend.name == "cpu" or not backend.dispatches_kernels:
        return [backend]
    return [_ANY_DEVICE, replace(_ANY_DEVICE, tf32=settings.tf32)]


def record(check: OpCheck, pool: WorkerPool) -> list[StoredCall]:
    return [call for batch in batches(check.samples(pool.settings)) for call in _stored_calls(check, pool, batch)]


def _stored_calls(check: OpCheck, pool: WorkerPool, batch: Sequence[Sample]) -> Iterator[StoredCall]:
    trial = check.trial(pool)
    with pool.case():
        records = [Record(trial.call(sample), trial.expect(sample)) for sample in batch]
    # A device is compared with the CPU in its own mode, and the cpu backend's graphs with its eager mode.
    answers = {mode: _cpu_answers(pool, records, mode) for mode in dict.fromkeys([check.target.mode, "eager"])}
    for index, record in enumerate(records):
        wrong = {
            mode + suffix: answer
            for mode, by_record in answers.items()
            if not is_right(record, by_record[index][0])
            for suffix, answer in zip(("", IN_FLOAT32), by_record[index], strict=False)
        }
        if any(answer.values is not None for answer in wrong.values()):
            pool.reference().close()  # a wrong kernel may have written out of bounds
        yield StoredCall(record.sample, record.truth, wrong)


def _cpu_answers(pool: WorkerPool, records: Sequence[Record], mode: str) -> list[list[Answer]]:
    try:
        with pool.case():
            return LiveCpu(pool).answers(records, mode)
    except (WorkerLost, Unsupported) as error:
        if len(records) == 1:
            return [[Answer(unsupported=str(error))]]
        return [answers for record in records for answers in _cpu_answers(pool, [record], mode)]
