import pytest

from parity.cli import main
from parity.report.compare import compare
from parity.report.document import Report
from parity.result import Failure, Mismatch, Placement, Severity


def in_ulps(worst, typical):
    return {"details": {"ulps": {"device": {"worst": worst, "typical": typical}, "cpu": None}}}


def wrong(*changes, verdict="fail"):
    usual = {"tensor": "output", "sample": "typical", "error": 0.1}
    return {"verdict": verdict, "mismatches": [Mismatch(**usual | change) for change in changes]}


CRASHED = {"tensor": "call", "failure": Failure.CRASH, "kernel": "exp"}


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
        (None, {"verdict": "known"}, "Newly failing"),
        (None, {"verdict": "fallback"}, "New, and not tested"),
        ({"verdict": "fail"}, {"verdict": "crash"}, "Failing worse"),
        ({"verdict": "fail"}, {"verdict": "timeout"}, "Failing worse"),
        ({"verdict": "fail"}, {"verdict": "error"}, "No longer run"),
        ({"verdict": "error"}, {"verdict": "fail"}, "Newly failing"),
        ({"verdict": "inherited"}, {"verdict": "known"}, "Newly failing"),
        ({"verdict": "fallback"}, {"verdict": "unsupported"}, "No longer run"),
        ({"verdict": "unsupported"}, {"verdict": "inherited"}, None),
        (wrong({}), wrong({}, {"sample": "nan"}), "Failing worse"),
        (wrong({}), wrong({}, {"tensor": "indices"}), "Failing worse"),
        (wrong({}), wrong({}, CRASHED), "Failing worse"),
        (wrong({}), wrong({"error": float("nan")}), "Failing worse"),
        (wrong({"step": 5}), wrong({"step": 2}), "Failing worse"),
        (wrong(CRASHED), wrong(CRASHED | {"kernel": "log"}), "Failing worse"),
        *(
            (wrong({}, verdict=verdict), wrong({"error": 0.15}, verdict=verdict), "Failing worse")
            for verdict in ("fail", "known", "inherited")
        ),
        (wrong({}) | {"severity": Severity.EDGE}, wrong({}) | {"severity": Severity.ORDINARY}, "Failing worse"),
        (wrong({}, {"sample": "nan"}), wrong({"error": 0.105}), None),
        (wrong({"error": float("nan")}), wrong({"error": float("nan")}, verdict="known"), None),
        (wrong({"repeatable": False}) | {"ratio": 2}, wrong({"error": 9.0}) | {"ratio": 99}, None),
        (wrong(CRASHED, verdict="crash"), wrong({}), None),
        (wrong({}), wrong({"sample": "nan"}, verdict="inherited"), None),
    ],
)
def test_each_change_has_its_heading(make_result, old, new, heading):
    before, after = (Report({}, [] if fields is None else [make_result(**fields)]) for fields in (old, new))
    assert [found.value for found in compare(before, after)] == ([heading] if heading else [])


@pytest.mark.parametrize("trouble", [{"finished": False}, {"errors": ["a test failed outside any check"]}])
def test_a_new_run_that_is_not_whole_is_worse(make_result, trouble):
    whole, troubled = Report({}, [make_result()]), Report({}, [make_result()], **trouble)
    assert [found.value for found in compare(whole, troubled)] == ["Incomplete"]
    assert not compare(troubled, whole)


def test_the_command_exits_1_only_for_the_worse_and_text_stays_text(tmp_path, make_result, capsys):
    good, bad = str(tmp_path / "good"), str(tmp_path / "bad")
    Report({}, [make_result()]).save(tmp_path / "good")
    Report({}, [make_result("fail", message="<b>`x`</b>")]).save(tmp_path / "bad")
    assert main(["diff", good, bad, "--markdown"]) == 1
    assert ": `` was pass, now fail: <b>`x`</b> ``" in capsys.readouterr().out
    assert main(["diff", bad, good]) == main(["diff", good, good]) == 0
    assert main(["diff", good, str(tmp_path / "none")]) == 4
