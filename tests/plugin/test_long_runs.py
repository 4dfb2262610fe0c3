"""What a vendor's CI meets: several cards, kills, dead devices and full disks."""

import json

import pytest

from parity.backends.sim.backend import sim
from parity.report.folder import Folder


@pytest.fixture(scope="module")
def plugin_env():
    """`sim` as a plug-in that the suite has never heard of."""
    return dict(sim(type="mydev", devices="2").env)


@pytest.mark.slow
def test_each_xdist_worker_takes_its_own_card(scripted, plugin_env):
    project = scripted(*"abcdefgh")
    cards = ["--parity-device=mydev:0", "--parity-device=MyDev:1"]
    run = project.pytest("--tx=popen", "--tx=popen", "--dist=load", *cards, "--parity-report=report", **plugin_env)
    assert run.returncode == 0, run.stdout
    assert len(project.results()) == 8
    assert {result["device"] for result in project.results()} == {"mydev:0", "mydev:1"}


def test_after_a_kill_the_report_opens_and_the_run_goes_on_from_there(scripted):
    project = scripted("fail", "a", "b", "c")
    arguments = ("-m", "cpu", "--parity-report=report", "--parity-continue")
    assert project.pytest(*arguments, KILL_AT="b").returncode == -9
    document = json.loads((project.path / "report/report.json").read_text())
    assert ([result["name"] for result in document["results"]], document["finished"]) == (["fail", "a"], False)

    other = project.pytest(*arguments, "--parity-seed=1")
    assert (other.returncode, "seed is 0 in one and 1 in the other" in other.stdout) == (4, True)

    assert project.pytest(*arguments, "-n1").returncode == 1  # the earlier failure still counts
    assert (project.path / "ran.txt").read_text().split() == ["fail", "a", "b", "b", "c"]
    assert [result["name"] for result in project.results()] == ["fail", "a", "b", "c"]


@pytest.mark.parametrize(("faults", "ran"), [("add:crash", 3), ("add:crash;multiply:crash;relu:crash", 1)])
def test_a_dead_device_ends_the_run_and_one_crashing_kernel_does_not(scripted, faults, ran):
    project = scripted("crash", "a", "b")
    run = project.pytest("-m", "sim", PARITY_SIM_FAULTS=faults)
    assert run.returncode == 1
    assert len((project.path / "ran.txt").read_text().split()) == ran
    assert ("failed a health check" in run.stdout) == (ran == 1)


def test_a_report_that_cannot_be_written_is_never_a_pass(scripted):
    project = scripted("a", "b")
    (project.path / "report").mkdir()
    (project.path / "report/report.json.part").symlink_to("/dev/full")
    run = project.pytest("-m", "cpu", "--parity-report=report")
    assert run.returncode == 1
    assert "cannot write the report" in run.stdout


@pytest.mark.slow
def test_shards_share_the_tests_out_and_an_empty_one_is_no_error(scripted):
    project = scripted("a", "b")
    for index in (1, 2, 3):
        assert project.pytest("-m", "cpu", f"--parity-shard={index}/3", f"--parity-report={index}").returncode == 0
    missing = project.parity("merge", "1", "3")
    assert (missing.returncode, "shard 2/3 is missing" in missing.stdout) == (4, True)
    assert project.parity("merge", "1", "2", "3", "-o", "report").returncode == 0
    assert [result["name"] for result in project.results()] == ["a", "b"]


def test_a_second_run_leaves_the_report_of_one_that_is_running_alone(scripted):
    project = scripted("a")
    folder = Folder(project.path / "report")
    folder.clear()
    run = project.pytest("-m", "cpu", "--parity-report=report")
    folder.close()
    assert (run.returncode, "another run is writing" in run.stdout, project.results()) == (4, True, [])
