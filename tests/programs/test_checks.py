"""Generated programs on the CPU and on sim: what they find, and what is then said of it."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.sim.backend import sim
from parity.checks.base import execute
from parity.checks.programs.check import ProgramCheck
from parity.checks.programs.plan import plan_programs
from parity.checks.selection import Selection
from parity.known.entries import Known, paddle_bugs
from parity.report.findings import findings
from parity.result import Verdict
from parity.session import Session
from parity.settings import Settings

CPU = cpu(Settings())
LISTED = [entry for entry in paddle_bugs() if "program" in entry.patterns.get("kind", ())]


def check(theme, backend=CPU, mode="eager", count=40, dtype="float32", **fields):
    return ProgramCheck(name=theme, target=Target(backend, mode, dtype), count=count, **fields)


def unlisting(pattern):
    (entry,) = [entry for entry in LISTED if entry.patterns["sample"][0] == pattern]
    return entry, Known(other for other in paddle_bugs() if other is not entry)


@pytest.mark.parametrize(
    ("pattern", "theme", "mode", "count"),
    [
        ("view-write/grad", "views", "eager", 60),
        ("index-array/index-none", "indexing", "eager", 60),
        ("to/integer-buffer", "histories", "eager", 60),
        ("if/alias", "control", "to_static", 25),
        ("no_grad-first", "histories", "to_static", 25),
    ],
)
def test_the_generator_finds_a_bug_that_it_is_not_told_of(pattern, theme, mode, count, pool):
    entry, others = unlisting(pattern)
    result = execute(check(theme, mode=mode, count=count, bugs=others), pool)
    assert result.verdict is Verdict.KNOWN and any(entry.covers(mismatch, "fail") for mismatch in result.mismatches)


def test_a_bug_that_the_cpu_shares_is_inherited(pool):
    result = execute(check("views", sim(), count=60, bugs=unlisting("view-write/grad")[1]), pool)
    assert result.verdict is Verdict.INHERITED and "view-write" in result.mismatches[0].sample


@pytest.mark.parametrize(
    ("fault", "theme", "parts"),
    [
        ("relu:fused_away", "fusions", {"relu"}),
        ("tanh:reused_early", "fusions", {"tanh"}),
        ("matmul:stale_plan", "fusions", {"matmul", "other-sizes"}),
        ("add:missed_alias", "views", {"add", "view-write"}),
    ],
)
def test_a_fault_of_a_chain_is_caught_and_shrunk(fault, theme, parts, pool):
    result = execute(check(theme, sim(faults=fault), count=80), pool)
    assert result.verdict is Verdict.FAIL and parts <= set(result.faults[0].sample.split("/"))
    assert len(result.details["shrunk"][result.faults[0].sample].splitlines()) <= 5


def test_one_cause_is_one_finding_with_a_script_that_stands_alone(pool, tmp_path, monkeypatch):
    device = sim(faults="matmul:stale_plan")
    results = [Session(pool).run(check("fusions", device, dtype=dtype)) for dtype in ("float32", "float16")]
    (finding,) = findings(results)
    assert finding.title == "a chain of ops on sim (simulated)" and len(finding.results) == 2
    assert finding.blame.cause.endswith("first in eager mode") and "parity." not in finding.blame.script
    (tmp_path / "repro.py").write_text(finding.blame.script)
    for faults, status in (("matmul:stale_plan", 1), ("", 0)):
        monkeypatch.setenv("PARITY_SIM_FAULTS", faults)
        done = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True)
        assert (done.returncode, "and should be" in done.stdout) == (status, True), done.stderr


def test_a_kernel_that_is_wrong_alone_gets_the_blame(pool):
    result = Session(pool).run(check("fusions", sim(faults="sigmoid:scale"), count=20))
    assert (result.kernel, result.cause) == ("sigmoid", "a constant factor")


def test_an_exception_that_only_the_device_raises_fails(pool):
    assert execute(check("fusions", sim(faults="relu:raise"), count=20), pool).verdict is Verdict.FAIL


def test_a_write_that_a_fallback_loses_names_the_missing_kernel(pool):
    result = execute(check("views", sim(without="set_value_with_tensor"), count=60), pool)
    assert (result.verdict, result.kernel) == (Verdict.FALLBACK, "set_value_with_tensor")


def test_hypothesis_searches_for_as_long_as_it_is_given(pool):
    planned = list(plan_programs(Selection(Settings(search=60), [CPU])))
    assert sum(check.seconds for check in planned) == pytest.approx(60) and all(check.searches for check in planned)
    result = execute(replace(planned[0], name="control", count=5, seconds=1), pool)
    assert result.seconds >= 1 and result.details["programs"]["right"] >= 5


@pytest.mark.slow
def test_plain_paddle_shows_each_listed_bug(pool):
    version = pool.facts(CPU).paddle_version
    of_cpu = [entry for entry in LISTED if entry.patterns.get("backend") == ("cpu",) and version in entry.paddle]
    names = [re.sub(r"\W", "_", entry.patterns["sample"][0]) for entry in of_cpu]
    script = Path(__file__).with_name("paddle_bugs.py")
    done = subprocess.run([sys.executable, script, *names], capture_output=True, text=True)
    outcomes = dict(line.split() for line in done.stdout.splitlines())
    assert {name: outcomes[name] for name in names if outcomes[name] not in ("wrong", "crashed")} == {}
