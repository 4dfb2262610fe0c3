import pytest

from parity.cli import main
from parity.report.compare import compare
from parity.report.document import Report
from parity.result import Placement


def in_ulps(worst, typical):
    return {"details": {"ulps": {"device": {"worst": worst, "typical": typical}, "cpu": None}}}


@pytest.mark.parametrize(
    ("old", "new", "heading"),
    [
        ({}, {"verdict": "crash"}, "Newly failing"),
        (None, {"verdict": "fail"}, "Newly failing"),
        ({"verdict": "known"}, {"verdict": "fail"}, "Newly failing"),
        ({}, {"verdict": "known"}, "Newly failing"),
        ({"verdict": "known"}, {}, "Fixed"),
        ({"ratio": 0.1}, {"ratio": 0.6}, "Less accurate"),
        ({"ratio": 0.01}, {"ratio": 0.05}, None),
        (in_ulps(0.5, 0.25), in_ulps(1.5, 0.3), "Less accurate"),
        (in_ulps(40, 0.4), in_ulps(45, 0.9), "Less accurate"),
        (in_ulps(0, 0), in_ulps(0.9, 0.3), None),
        ({}, {"verdict": "fallback"}, "Newly falling back"),
        ({}, {"placement": Placement({}, {"tanh": ["float32"]})}, "Newly falling back"),
        ({"verdict": "fail"}, {"verdict": "unsupported"}, "No longer run"),
        ({}, {"simulated": True}, "No longer run"),
        ({}, None, "No longer run"),
        ({"verdict": "fail"}, {"verdict": "fail"}, None),
        (None, {}, None),
    ],
)
def test_each_change_has_its_heading(make_result, old, new, heading):
    before, after = ([] if fields is None else [make_result(**fields)] for fields in (old, new))
    assert list(compare(before, after)) == ([heading] if heading else [])


def test_the_command_exits_1_only_for_the_worse_and_text_stays_text(tmp_path, make_result, capsys):
    good, bad = str(tmp_path / "good"), str(tmp_path / "bad")
    Report({}, [make_result()]).save(tmp_path / "good")
    Report({}, [make_result("fail", message="<b>`x`</b>")]).save(tmp_path / "bad")
    assert main(["diff", good, bad, "--markdown"]) == 1
    assert ": `` <b>`x`</b> ``" in capsys.readouterr().out
    assert main(["diff", bad, good]) == main(["diff", good, good]) == 0
    assert main(["diff", good, str(tmp_path / "none")]) == 4
