import math
from dataclasses import replace
from pathlib import Path

import pytest

from parity.cli import main
from parity.errors import UsageError
from parity.known import stale
from parity.known.entries import Entry, load, paddle_bugs
from parity.report.document import Report
from parity.result import Failure, Mismatch
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence

SOFTWARE = {"cpu", "onednn", "sim"}
CRASH = Mismatch("", note="the worker died", failure=Failure.CRASH, kernel="conv2d")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "已知 failures.toml"


@pytest.fixture
def failing(make_result):
    def make(name="softmax", **errors):
        found = [Mismatch("out", error, 1e-6, sample=f"{sample}[2,3]") for sample, error in errors.items()]
        return make_result("fail", name=name, mismatches=found, paddle="3.3.1")

    return make


@pytest.fixture
def update(file, tmp_path):
    def run(results, *flags):
        Report({}, results).save(tmp_path)
        return main(["known", "update", str(tmp_path), "--file", str(file), *flags])

    return run


def excuse(result, known):
    return decide(result.subject, Evidence(wrong=result.mismatches), known.about(result.subject))


def verdict(result, file):
    return excuse(result, load(file)).verdict


def test_an_entry_is_as_narrow_as_it_says(file, failing, make_result):
    file.write_text('[[known]]\nname="soft*"\nreason="r"\nprecision="FP32"\nsample="nan[2,*"\nerror=0.1\npaddle=">=3"')
    assert verdict(failing(nan=0.1), file) == "known"
    assert verdict(failing(nan=0.11), file) == verdict(failing(nan=math.nan), file) == "fail"
    assert verdict(failing("relu", nan=0.1), file) == "fail"
    assert verdict(make_result("crash", mismatches=[CRASH]), file) == "crash"
    old = failing(nan=0.1)
    old.paddle = "2.6.2"
    assert verdict(old, file) == "fail"
    both = excuse(failing(nan=0.1, plain=0.1), load(file))
    assert (both.verdict, both.mismatches[0].sample) == ("fail", "plain[2,3]")


def test_200_broken_kernels_are_green_in_one_command_and_the_201st_is_red(file, failing, update, capsys):
    broken = [failing(f"op{number}", plain=1e-3) for number in range(201)]
    assert update(broken[:200]) == 0
    assert capsys.readouterr().out.count("added: op") == 200
    entries = load(file)
    assert [excuse(result, entries).verdict for result in broken] == ["known"] * 200 + ["fail"]
    before = file.read_bytes()
    assert update(broken) == 1
    assert "NEW, not added: op200" in capsys.readouterr().out
    assert file.read_bytes() == before
    assert update(broken, "--accept") == 0
    assert verdict(broken[200], file) == "known"


def test_a_large_known_error_does_not_hide_the_growth_of_a_small_one(file, failing, update):
    update([failing(nan=math.inf, plain=1e-3)])
    grown = failing(nan=math.inf, plain=2e-3)
    assert verdict(grown, file) == "fail"
    assert update([grown], "--accept") == 0
    assert (verdict(grown, file), len(load(file))) == ("known", 1)


def test_a_known_exception_does_not_excuse_wrong_numbers(file, failing, make_result, update):
    raising = make_result(
        "fail", mismatches=[Mismatch("", note='ValueError: "quoted"\n[[known]]', failure=Failure.EXCEPTION)]
    )
    update([raising, make_result("crash", name="conv2d", mismatches=[CRASH])])
    assert verdict(raising, file) == verdict(make_result("crash", name="conv2d", mismatches=[CRASH]), file) == "known"
    assert verdict(failing(plain=1.0), file) == "fail"


def test_comments_and_the_style_of_the_file_survive(file, failing, make_result, update):
    text = (
        "\ufeff# ours\n\n[[known]]\nname='relu'\nreason='r'\n\n# 见 ticket\n[[known]]\nname='gone' # why\nreason='r'\n"
    )
    file.write_bytes(text.replace("\n", "\r\n").encode())
    results = [make_result(name="relu"), failing(plain=1.0)]
    assert list(stale.lines(file, results)) == [
        f"known failure now passes: relu ({file}, entry 1)",
        f"known failure matches nothing in this run: gone ({file}, entry 2)",
    ]
    assert update(results, "--accept", "--prune") == 0
    after = file.read_bytes().decode()
    assert after.startswith("\ufeff# ours\r\n\r\n# 见 ticket\r\n[[known]]\r\nname='gone' # why\r\n")
    assert [entry.patterns["name"] for entry in load(file)] == [("gone",), ("softmax",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[known]]\nname='a'", "entry 1: it needs a `reason`"),
        ("[[known]]\nname='a'\nreason='r'\nprecison='fp16'", "Did you mean 'precision'"),
        ("[[known]]\nname='a'\nreason='r'\nprecision='flaot16'", "Did you mean 'float16'"),
        ("[[known]]\nname='a'\nreason='r'\nerror='big'", "must be a number"),
        ("[[known]]\nname='a'\nreason='r'\npaddle='three'", "Invalid specifier"),
        ("[[knwon]]\nname='a'", "only `format` and"),
        ("format = 2", "newer paddle-parity"),
        ('format = "1"', "write `format = 1`"),
        ("name = ", "cannot read"),
    ],
)
def test_a_bad_file_is_explained(file, text, message):
    file.write_text(text)
    with pytest.raises(UsageError, match=message):
        load(file)


def is_bounded(entry):
    """Whether the entry, on a device, says what the bug gives, and leaves no room for anything else."""
    failures, keys = set(entry.patterns["failure"]), entry.patterns.keys()
    last_digits = entry.ratio and entry.patterns["precision"] == ("float64",)
    # No kernel computes what these are about: a rate, a key of a checkpoint, a generator's state, or no gradient.
    of_a_reload = Path(entry.source.rpartition(",")[0]).stem == "resume" and "tensor" in keys
    bounds = {
        "value": entry.audited or last_digits or (of_a_reload and ("message" in keys or entry.error is not None)),
        "exception": "message" in keys,
        "crash": "sample" in keys,
    }
    return entry.withheld or all(bounds.get(failure) for failure in failures)


def test_no_shipped_bug_excuses_an_unbounded_error_of_a_vendors_device():
    paddles_own = {*SOFTWARE, "gpu"}  # Paddle wrote the kernels of these
    for_devices = [entry for entry in paddle_bugs() if not set(entry.patterns.get("backend", "*")) <= paddles_own]
    assert for_devices and [entry.source for entry in for_devices if not is_bounded(entry)] == []
    assert all(entry.any_device or "legacy IR" in entry.reason for entry in for_devices)
    assert all(entry.repeatable for entry in for_devices)


def test_a_bug_of_paddles_cuda_kernels_is_narrow_and_says_that_it_has_not_run():
    of_cuda = [entry for entry in paddle_bugs() if "gpu" in entry.patterns.get("backend", ())]
    assert of_cuda and all(entry.reason.startswith("read, not run: ") for entry in of_cuda)
    assert all("sample" in entry.patterns or entry.error < 1e-6 for entry in of_cuda)


@pytest.mark.parametrize(
    ("backend", "kernels_right", "expected"),
    [("npu", True, "known"), ("npu", False, "fail"), ("npu", None, "inconclusive"), ("cpu", None, "known")],
)
def test_an_audited_entry_holds_only_for_right_kernels(file, make_result, backend, kernels_right, expected):
    file.write_text('[[known]]\nname="softmax"\nreason="r"\naudited=true')
    result = make_result("fail", backend=backend, mismatches=[Mismatch("out", kernels_right=kernels_right)])
    assert verdict(result, file) == expected


def test_each_shipped_entry_says_how_its_check_goes_wrong_and_in_which_versions():
    for entry in paddle_bugs():
        assert entry.is_narrow and entry.paddle, entry.source


def test_a_file_that_is_not_utf8_is_told_so(file):
    file.write_bytes("[[known]]\nname='a'\nreason='固件'".encode("gbk"))
    with pytest.raises(UsageError, match=r"is not UTF-8 text \(see line 3\)"):
        load(file)


def test_a_ratio_caps_an_error_at_any_scale(file, failing):
    file.write_text('[[known]]\nname="softmax"\nreason="r"\nratio=100')
    assert [verdict(failing(plain=error), file) for error in (9e-5, 2e-4)] == ["known", "fail"]


def test_an_update_holds_each_result_against_its_own_entries_alone(file, failing, update, monkeypatch):
    broken = [replace(failing(plain=1.0), variant=str(number)) for number in range(300)]
    update(broken[:150])
    asked, concerns = [], Entry.concerns
    monkeypatch.setattr(Entry, "concerns", lambda entry, subject: asked.append(entry) or concerns(entry, subject))
    assert update(broken, "--accept") == 0
    assert 150 <= sum(str(file) in entry.source for entry in asked) <= 5 * 150


@pytest.mark.parametrize(
    ("keys", "listed", "error", "expected"),
    [
        ("", "2", 1.0, "known"),
        ("", "2", 3.0, "fail"),
        ("", "inf", 1.0, "fail"),
        ('failure="value"\ninputs=2', "2", 1.0, "fail"),
    ],
)
def test_a_sample_newer_than_its_entry_may_be_only_as_wrong(file, make_result, update, keys, listed, error, expected):
    file.write_text(f'[[known]]\nname="softmax"\nreason="r"\n{keys}\nerrors={{"typical / out"={listed}}}')
    result = make_result("fail", mismatches=[Mismatch("out", error, 1e-6, sample="exponents")])
    assert verdict(result, file) == expected
    assert (update([result], "--accept"), verdict(result, file)) == (0, "known")


def test_garbage_is_listed_at_any_size_for_its_sample_and_tensor_alone(file, make_result, update):
    garbage, rounding = Mismatch("x", 2.0, sample="typical", repeatable=False), Mismatch("x", 0.1, sample="wide")
    update([make_result("fail", mismatches=[garbage, rounding])])
    assert [entry.repeatable for entry in load(file)] == [False, True]

    def verdict_of(**changes):
        return verdict(make_result("fail", mismatches=[replace(garbage, error=math.nan, **changes)]), file)

    assert verdict_of() == verdict_of(sample="repeated", repeats="typical") == "known"
    assert verdict_of(sample="wide") == verdict_of(tensor="y") == verdict_of(failure=Failure.SHAPE) == "fail"
    assert verdict_of(sample="repeated", repeats="wide") == "fail"
