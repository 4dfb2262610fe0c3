import contextlib
import json
import pstats
import re

import pytest

from parity.cli import main
from parity.commands import bench


@pytest.fixture(autouse=True)
def warm_workers(pool, monkeypatch):
    """Each command would otherwise import Paddle twice."""

    def shared(settings):
        monkeypatch.setattr(pool, "settings", settings)
        return contextlib.nullcontext(pool)

    monkeypatch.setattr(bench, "WorkerPool", shared)


def test_it_gives_the_devices_figures_beside_the_references(capsys):
    assert main(["bench", "ngram", "--device", "sim", "--mode", "static", "--dtype", "fp16", "--steps", "4"]) == 0
    out, err = capsys.readouterr()
    rows = re.findall(r"^(\S.*?) +([\d.]+) +([\d.]+) +(\d+) +([\d.]+)x *(.*)$", out, re.MULTILINE)
    assert [row[0] for row in rows] == ["sim-static-float16", "reference-static-float32"]
    for _, reader, step, samples, _, _ in rows:
        assert int(samples) == pytest.approx(16_000 / (float(reader) + float(step)), rel=0.02, abs=1)
    assert "simulated" in rows[0][-1]
    assert "step 9 of 9, 0 s left" in err


def test_it_writes_a_python_profile(tmp_path):
    assert main(["bench", "ngram", "--steps", "3", "--profile", "cprofile", "--output", str(tmp_path / "p")]) == 0
    calls = {name: counts[0] for (_, _, name), counts in pstats.Stats(str(tmp_path / "p")).stats.items()}
    assert calls["take_step"] == 3


def test_it_writes_a_paddle_trace(tmp_path):
    arguments = ["bench", "ngram", "--device", "cpu", "--steps", "2", "--profile", "paddle"]
    assert main([*arguments, "--output", str(tmp_path / "t.json")]) == 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert any("embedding" in event.get("name", "") for event in events)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lnet", "Did you mean 'lenet'"),
        ("lenet --steps 0", "at least 1"),
        ("lenet --output x", "needs --profile"),
        ("lenet --profile paddle --output no/such/folder", "a folder that exists"),
        ("lenet --device cpu --dtype O1", "does not run as cpu-eager-O1"),
        ("lenet-sharded --device cpu", "does not run on cpu"),
    ],
)
def test_bad_usage_is_named(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 4
    assert message in capsys.readouterr().err
