"""`first/` holds what the first release wrote, and a user's tests of that time. None of it may be edited."""

import json
import shutil
from pathlib import Path

import pytest

import parity
from parity.cli import main
from parity.known.entries import load
from parity.report.document import Report

FIRST = Path(__file__).with_name("first")
# The device of the stored report.
FAULTS = "sin:scale,above=1000;cos:crash,above=1000;exp:raise,above=1000;tanh_grad:scale"


@pytest.fixture
def old(project):
    shutil.copytree(FIRST, project.path, dirs_exist_ok=True)
    return project


def run_users_tests(old, faults):
    options = ("-m", "sim", "--parity-strict", "--parity-known=known.toml", "--parity-report=report")
    return old.pytest("users_tests.py", *options, PARITY_SIM_FAULTS=faults, PARITY_SIM_WITHOUT="abs")


def test_its_report_opens_whole(old, holds):
    stored = json.loads((FIRST / "report.json").read_text())["results"]
    results = Report.load(old.path).results
    assert holds([result.to_json() for result in results], stored)
    failures = [result.mismatches[0].failure for result in results if result.verdict.failed]
    assert failures == ["value", "value", "crash", "exception", "fallback"]
    assert main(["report", str(old.path)]) == 0
    assert "tanh_grad" in (old.path / "report.html").read_text(encoding="utf-8")


def test_its_known_failures_keep_their_meaning_and_can_be_narrowed(old, capsys):
    run = run_users_tests(old, FAULTS)
    assert [result["verdict"] for result in old.results()] == ["fail", *["known"] * 4, "pass"], run.stdout
    # That release did not judge a training run's ops alone, so its entry does not list them.
    new = {mismatch["tensor"] for mismatch in old.results()[0]["mismatches"] if not mismatch["known"]}
    assert new == {"tanh_grad gradient 0"}
    ids = [result.id.partition("::")[2] for result in Report.load(old.path).results]
    assert [result["id"].partition("::")[2] for result in old.results()] == ids

    update = ["known", "update", str(old.path / "report"), "--file", str(old.path / "known.toml")]
    assert main(update) == 1
    assert capsys.readouterr().out.count("--narrow narrows it") == 5
    assert (old.path / "known.toml").read_bytes() == (FIRST / "known.toml").read_bytes()
    assert main([*update, "--narrow", "--accept"]) == 0
    assert all(entry.is_narrow for entry in load(old.path / "known.toml"))

    run_users_tests(old, FAULTS.replace("exp:raise", "exp:raise,text=another error"))
    assert [result["verdict"] for result in old.results()] == ["known"] * 3 + ["fail", "known", "pass"]


@pytest.mark.parametrize(("faults", "status", "verdict"), [("", 0, "inherited"), ("hard_shrink:scale", 1, "fail")])
def test_its_bundle_judges_a_device_under_a_later_version(old, faults, status, verdict):
    assert json.loads((FIRST / "ops.bundle/bundle.json").read_text())["parity"] != parity.__version__
    options = ("-m", "sim", "--parity-bundle=ops.bundle", "--parity-report=report")
    run = old.parity("run", *options, PARITY_SIM_FAULTS=faults)
    assert (run.returncode, old.results()[0]["verdict"]) == (status, verdict), run.stdout
