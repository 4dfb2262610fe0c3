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


def with_commands(program: Sequence[str], test: str, check: Check, result: Result, settings: Settings) -> Result:
    """The result with a command for each of its blames, which runs the sample that the blame shows."""
    first = next((mismatch.sample for mismatch in result.faults or result.mismatches if mismatch.sample), None)

    def command(sample: str | None) -> str:
        return shlex.join([*program, test, *_narrowed(settings, check, result, sample).arguments()])

    blames = [replace(blame, rerun=command(blame.sample)) for blame in result.blames]
    return replace(result, blames=blames, rerun=blames[0].rerun if result.cause and blames else command(first))


def _narrowed(settings: Settings, check: Check, result: Result, sample: str | None) -> Settings:
    """The settings of a rerun. Its report goes into a folder of its own, or it would replace the whole run's."""
    backend = check.target.backend  # its card is in the test's name only beside others of its type
    devices = settings.devices if backend.one_of_several else (backend.name + card_of(backend.device),)
    report = settings.report and (settings.report if settings.report.name == _FOLDER else settings.report / _FOLDER)
    alone = replace(settings, devices=devices, report=report, shard=None, continue_run=False)
    alone = replace(
        alone, precisions=settings.precisions and (result.precision,), modes=settings.modes and (result.mode,)
    )
    if isinstance(check, OpCheck) and check.given is None and is_shipped(check.op) and not settings.bundle:
        alone = replace(alone, ops=(check.op.name,))
        # A sample that was found by a search, or a repeated call, has no name to ask for.
        alone = narrowed if sample and check.has_sample(narrowed := replace(alone, sample=sample)) else alone
    return alone
