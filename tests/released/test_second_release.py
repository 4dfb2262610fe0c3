"""`second/` holds what version 0.2 wrote, on sim. None of it may be edited."""

import json
import shutil
import struct
from pathlib import Path

import pytest

from parity import wire
from parity.bundles.folder import Bundle
from parity.cli import main
from parity.report.document import Report
from parity.watch.recording import Recording

SECOND = Path(__file__).with_name("second")
# The device of the stored report, from which `parity known update` made the known failures.
FAULTS = "rsqrt:scale,above=500;celu_double_grad:crash"
CHECKS = ("--parity-op=rsqrt,celu", "--parity-dtype=fp32", "--parity-mode=eager", "--parity-level=smoke")


@pytest.fixture
def old(project):
    shutil.copytree(SECOND, project.path, dirs_exist_ok=True)
    return project


def test_its_report_opens_whole(old, holds):
    stored = json.loads((SECOND / "report.json").read_text())
    report = Report.load(old.path)
    assert holds([result.to_json() for result in report.results], stored["results"])
    assert holds(report.environment, stored["environment"])
    assert main(["diff", str(old.path), str(old.path)]) == main(["report", str(old.path)]) == 0
    assert "celu_double_grad" in (old.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("faults", "status", "verdict"), [(FAULTS, 0, "known"), (FAULTS.replace("scale", "scale,factor=9"), 1, "fail")]
)
def test_its_known_failures_excuse_what_they_did_and_no_more(old, faults, status, verdict):
    options = ("-m", "sim", *CHECKS, "--parity-known=known.toml", "--parity-report=report")
    run = old.parity("run", *options, PARITY_SIM_FAULTS=faults)
    verdicts = {(result["name"], result["variant"]): result["verdict"] for result in old.results()}
    assert (run.returncode, verdicts["rsqrt", ""], verdicts["celu", "double_grad"]) == (status, verdict, "known")


@pytest.mark.parametrize(("faults", "status", "verdict"), [("", 0, "pass"), ("rsqrt_grad:scale", 1, "fail")])
def test_its_bundle_judges_a_device_on_every_sample(old, faults, status, verdict):
    run = old.parity("run", "-m", "sim", "--parity-bundle=ops.bundle", "--parity-report=r", PARITY_SIM_FAULTS=faults)
    assert (run.returncode, [result["verdict"] for result in old.results("r")]) == (status, ["pass", verdict])
    assert [result["details"]["samples"] for result in old.results("r")] == [2, 2]
    records = Bundle.open(old.path / "ops.bundle").read("rsqrt-static-float32")
    assert [record.sample.unknown_axes for record in records] == [(), ((0,),)]


def stored_entries(data):
    """The JSON of each entry in a recording's file. It lists the fields of a message by position."""
    while data:
        length, of_json, _ = struct.unpack_from("<QQQ", data)
        yield json.loads(data[24 : 24 + of_json])
        data = data[8 + length :]


def begins_with(new, stored):
    """Whether each stored field is still in its place. A message may have gained fields at its end."""
    if isinstance(stored, dict):
        return new.keys() == stored.keys() and all(begins_with(new[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        kept = new[: len(stored)] if stored[:1] == ["message"] else new
        return len(kept) == len(stored) and all(map(begins_with, kept, stored))
    return new == stored


def test_its_recording_opens_whole():
    recording = Recording.open(SECOND / "honest.recording")
    entries = [entry for _, entry in recording.unread_entries()]
    (process,), (file,) = recording.processes.values(), (SECOND / "honest.recording").glob("*.calls")
    encoded = (bytes(wire.encode(entry)[0]) for entry in [process, *entries])
    written_again = [json.loads(data[16 : 16 + struct.unpack_from("<Q", data)[0]]) for data in encoded]
    assert begins_with(written_again, list(stored_entries(file.read_bytes())))
    assert (recording.about.status, recording.about.simulated) == (0, True)


@pytest.mark.parametrize(("name", "status", "blamed"), [("honest", 5, []), ("faulty", 1, ["tanh_grad"])])
def test_its_recordings_are_judged(old, name, status, blamed):
    run = old.parity("watch", "--from", f"{name}.recording", "--report", "report")
    report = json.loads((old.path / "report/report.json").read_text(encoding="utf-8"))
    assert (run.returncode, [finding["kernel"] for finding in report["findings"]]) == (status, blamed), run.stdout
    passed = {result["kernel"] for result in report["results"] if result["verdict"] == "pass"}
    assert passed >= {"tanh", "dropout", "mean", "mean_grad", "momentum"}
    # That version did not record the ones from which a backward pass starts.
    assert [result["kernel"] for result in report["results"] if result["gaps"]] == ["full"]
