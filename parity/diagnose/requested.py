"""The reproducer of a sample that `--parity-sample` names, in a check that did not fail and so was not diagnosed."""

from __future__ import annotations

import re
from dataclasses import replace

from parity.calls.judge import judge
from parity.checks.base import INTERRUPTIONS
from parity.checks.ops.check import OpCheck
from parity.diagnose import reproducer
from parity.result import Result
from parity.runner.pool import WorkerPool


def with_reproducer(check: OpCheck, result: Result, pool: WorkerPool) -> Result:
    """The result with a reproducer of its first wrong sample, or else of its first sample.

    The script exits 1 while the device's answer is wrong.
    """
    wrong, trial = {mismatch.sample for mismatch in result.mismatches}, check.trial(pool)
    sample = next((sample for sample in check.samples(pool.settings) if sample.name in wrong or not wrong), None)
    if sample is None or sample.not_on_cpu:
        return result
    try:
        with pool.case():
            record = judge(trial.call(sample), trial.expect(sample), trial.alone(sample).answers[0])
    except INTERRUPTIONS:
        return result
    title = f"{result.title}, sample {sample.name}: {result.verdict}"
    if not (script := reproducer.script(trial, record, title, varies=False)):
        return replace(result, notes=[*result.notes, "no plain script can judge this sample"])
    name = re.sub(r"\W+", "_", check.id)
    return replace(result, repro=f"repro/{name}.py", details={**result.details, "diagnosis": {"script": script}})
