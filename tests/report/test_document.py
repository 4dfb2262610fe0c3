import json
import math
import resource

import pytest

from parity.errors import UsageError
from parity.report.document import Report
from parity.result import Mismatch, Placement


def test_a_report_is_strict_json_and_comes_back_whole(tmp_path, make_result):
    wrong = make_result(
        "fail", mismatches=[Mismatch("损失", step=2)], ratio=math.inf, placement=Placement({"add": ["bool"]})
    )
    Report({"a": 1}, [wrong]).save(tmp_path)
    document = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (document["format"], document["results"][0]["verdict"]) == (1, "fail")
    assert Report.load(tmp_path) == Report({"a": 1}, [wrong])


def test_a_cut_off_write_costs_only_its_own_line(tmp_path, make_result):
    Report({}, [make_result(name="a"), make_result(name="b")]).save(tmp_path)
    file = tmp_path / "report.json"
    file.write_bytes(file.read_bytes()[:-60])
    report = Report.load(tmp_path)
    assert ([result.name for result in report.results], report.finished) == (["a"], False)


def test_a_full_disk_leaves_the_results_so_far_readable(tmp_path, make_result):
    report = Report({}, [], finished=False)
    report.save(tmp_path)
    report.append(make_result(name="a"), tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "report.json").stat().st_size + 50, limits[1]))
    try:
        with pytest.raises(OSError, match="full"):
            report.append(make_result(name="b"), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [result["name"] for result in json.loads((tmp_path / "report.json").read_text())["results"]] == ["a"]


@pytest.mark.parametrize(
    ("text", "message"), [("", "damaged"), ("[1]", "not a report"), ('{"format": 2}', "format 2"), ("{}", "'format'")]
)
def test_what_is_no_report_is_explained(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        Report.load(tmp_path)
