"""The command that runs one check again, alone."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace

from parity.cases.ops import is_shipped
from parity.checks.base import Check
from parity.checks.ops.check import OpCheck
from parity.result import Result
from parity.settings import Settings
from parity.vocabulary import card_of

_FOLDER = "rerun"


def command(program: Sequence[str], test: str, check: Check, result: Result, settings: Settings) -> str:
    """A shell command. Its report goes into a folder of its own, since it would replace that of the whole run."""
    backend = check.target.backend  # its card is in the test's name only beside others of its type
    devices = settings.devices if backend.one_of_several else (backend.name + card_of(backend.device),)
    report = settings.report and (settings.report if settings.report.name == _FOLDER else settings.report / _FOLDER)
    alone = replace(settings, devices=devices, report=report, shard=None, continue_run=False)
    alone = replace(
        alone, precisions=settings.precisions and (result.precision,), modes=settings.modes and (result.mode,)
    )
    if isinstance(check, OpCheck) and check.given is None and is_shipped(check.op) and not settings.bundle:
        alone = replace(alone, ops=(check.op.name,))
        sample = next((each.sample for each in result.faults or result.mismatches if each.sample), None)
        # A sample that was found by a search, or a repeated call, has no name to ask for.
        alone = narrowed if sample and check.has_sample(narrowed := replace(alone, sample=sample)) else alone
    return shlex.join([*program, test, *alone.arguments()])
