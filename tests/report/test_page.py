"""The page in a real browser: Chromium or Chrome from the PATH, or Playwright's own."""

import os
import shutil

import pytest

from parity.cli import main
from parity.report.document import Report
from parity.result import Mismatch, Placement

playwright = pytest.importorskip("playwright.sync_api")

HOSTILE = "</script><img src=x onerror=\"document.title='run'\">'&"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with playwright.sync_playwright() as driver:
        if not (program or os.path.exists(driver.chromium.executable_path)):
            pytest.skip("no Chromium; `playwright install chromium` fetches one")
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))

    def show(results, finished=True, **environment):
        Report(environment, results, finished).save(tmp_path)
        assert main(["report", str(tmp_path)]) == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert not trouble


def test_one_bad_kernel_is_one_finding_with_its_cause_map_and_reproducer(show, make_result):
    diagnosis = {"evidence": "the last column", "error_map": {"tensor": "out", "shape": [1, 2], "grid": [[0.5, "inf"]]}}
    told = {"cause": "only the tail", "repro": "repro/matmul.py", "details": {"diagnosis": diagnosis}}
    failures = [make_result("fail", name=f"op{n}", kernel="matmul", **(told if n == 7 else {})) for n in range(80)]
    page = show([*failures, make_result(placement=Placement({}, {"tanh": ["float32"]}))])
    assert page.inner_text("h1") == "80 of 81 checks failed"
    assert page.locator("article").count() == 1
    assert "Cause: only the tail. the last column" in page.inner_text("article")
    assert page.get_attribute("article a", "href") == "repro/matmul.py"
    reds = page.evaluate("[...document.querySelector('canvas').getContext('2d').getImageData(0, 0, 2, 1).data]")
    assert (reds[1] > 200, reds[5] < 100) == (True, True)
    assert "tanh in 1" in page.inner_text("#fallbacks")


@pytest.mark.slow
def test_the_grid_draws_a_page_of_50000_results_and_filters_them_all(show, make_result):
    dtypes = ("float32", "float16")
    results = [make_result(name=f"op{n}", precision=dtype) for n in range(25_000) for dtype in dtypes]
    results[-1] = make_result("fail", name="op24999", precision="float16", mismatches=[Mismatch("out", 0.5, 0.1)])
    page = show(results)
    assert page.locator("#grid tbody tr").count() == 150
    assert page.locator("#grid tbody tr").first.inner_text().split() == ["op24999", "pass", "fail"]
    page.fill("[name=text]", "OP2499")
    assert page.inner_text("#count") == "22 results in 11 rows"
    page.select_option("[name=verdict]", "fail")
    page.click("#grid button")
    assert "error 0.5, budget 0.1" in page.inner_text("#cell")


def test_a_curve_has_its_band_and_reload_point_and_survives_a_nan(show, make_result):
    curves = {"device": [3, 2, float("nan")], "reference": [3, 2, 1], "low": [2, 1, 0], "high": [4, 3, 2]}
    page = show([make_result("fail", kind="train", simulated=True, details={"curves": curves, "reload": 1})])
    counts = [len(page.get_attribute(f"#loss .{name}", "points").split()) for name in ("device", "reference", "band")]
    assert counts == [2, 3, 6]
    assert "reload at 1" in page.text_content("#gap")
    assert "(simulated)" in page.inner_text("#run")


def test_text_stays_text(show, make_result):
    fields = dict.fromkeys(["name", "backend", "message", "kernel", "cause"], HOSTILE)
    page = show([make_result("fail", **fields, repro="javascript:alert(1)")], note={HOSTILE: HOSTILE})
    page.click("#grid button")
    assert (page.locator("img, a").count(), page.title()) == (0, "paddle-parity: 1 of 1 checks failed")
    assert all(HOSTILE in page.inner_text(part) for part in ("#findings", "#grid", "#cell", "#environment"))


def test_a_long_list_of_kernels_is_folded(show, make_result):
    page = show([make_result()], npu={"paddle": "3.3.1", "kernels": {f"kernel{n}": ["float32"] for n in range(500)}})
    assert "3.3.1" in page.inner_text("#environment")
    assert "kernel499" not in page.inner_text("#environment")
    page.click("#environment summary")
    assert "kernel499" in page.inner_text("#environment")


def test_a_run_that_proved_nothing_does_not_look_green(show, make_result):
    assert show([make_result("fallback")], named=["npu"]).inner_text("h1") == "Nothing ran on npu"
    assert show([make_result()], finished=False).inner_text("h1") == "The run was cut short"


def test_the_accuracy_table_has_a_row_for_each_measured_check(show, make_result):
    ulps = {"device": {"worst": 0.5, "typical": 0.25, "worst_sample": "wide"}, "cpu": {"worst": 12.4, "typical": 1}}
    measured = [make_result(name=name, details={"samples": 7, "ulps": ulps}) for name in ("tanh", HOSTILE)]
    page = show([*measured, make_result(name="argmax")])
    assert page.locator("#ulps tr").count() == 2
    page.fill("#accuracy-filter", "tanh float32")
    assert " ".join(page.inner_text("#ulps").split()) == "tanh npu eager float32 pass 7 0.50 0.25 12 1.00 wide"


def test_a_models_reports_become_one_page_that_opens_with_the_answer(browser, tmp_path, make_result):
    def watched(name, *results):
        counts = {"judged": 7, "launches": 8, "kernels_judged": 3, "kernels": 4}
        rank = {"rank": None, "steps": [0, 1], **counts, "losses": [[0, 2.0], [1, "nan"], [2, 1.0]]}
        required = [result.id for result in results if result.verdict != "fallback"]
        account = {"command": ["python", HOSTILE], "ranks": [rank]}
        Report({"named": ["npu"], "required": required, "watch": account}, list(results)).save(tmp_path / name)

    def merged(*names):
        status = main(["merge", *(str(tmp_path / name) for name in names), "-o", str(tmp_path / "page")])
        page.goto((tmp_path / "page" / "report.html").as_uri())
        return status, page.inner_text("h1")

    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    fallback = make_result("fallback", kind="watch", name="erf", placement=Placement({}, {"erf": ["float32"]}))
    watched("training", make_result(kind="watch"), fallback)
    watched("evaluation", make_result(kind="watch"), make_result("inconclusive", name="a predictor", message="unseen"))
    where = {"step": 3, "layer": "head", "file": "train.py", "line": 12}
    watched("deployment", make_result("fail", kind="watch", kernel="conv2d", details=where))
    watched("idle")
    for name, factor in {"run": 1.0, "a": 1.0, "b": 1.0001}.items():
        (tmp_path / f"{name}.csv").write_text("step,loss\n" + "".join(f"{i * 5},{factor / i}\n" for i in range(1, 9)))
    references = [f"--reference={tmp_path / name}.csv" for name in "ab"]
    assert main(["curves", str(tmp_path / "run.csv"), *references, f"--report={tmp_path / 'curve'}"]) == 0

    assert merged("training", "curve") == (0, "Yes: each check passed")
    watched("elsewhere", make_result(kind="watch", backend="cpu"))
    stale = Report.load(tmp_path / "curve")
    stale.environment["curves"]["checksum"] = 1
    stale.save(tmp_path / "stale")
    assert merged("training", "elsewhere")[0] == merged("training", "stale")[0] == 4
    assert "step 5" in page.text_content("#loss") and len(page.get_attribute("#loss .band", "points").split()) == 16
    assert merged("training", "idle")[0] == merged("training", "evaluation")[0] == 5
    assert page.inner_text("h1").startswith("Not shown") and "unseen" in page.inner_text("#gaps")
    assert merged("training", "deployment") == (1, "No: conv2d is wrong")
    assert page.locator("h2").all_inner_texts()[:5] == [
        "What was verified",
        "Fallbacks to the CPU",
        "Gaps",
        "Loss curves",
        "The first wrong op",
    ]
    assert "up to 2, only new kinds of call" in page.inner_text("#verified")
    assert "judged 7 of 8" in page.inner_text("#verified") and HOSTILE in page.inner_text("#verified")
    assert "conv2d, in deployment, at step 3, in the layer head, from train.py:12" in page.inner_text("#first-wrong")
    assert "erf" in page.inner_text("#fallbacks") and not trouble
