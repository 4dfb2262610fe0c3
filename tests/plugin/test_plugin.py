import xml.etree.ElementTree as ET

import pytest


def test_it_is_inert_in_a_project_that_does_not_use_it(project):
    project.write(
        "test_other.py",
        """
        import sys, pytest

        @pytest.mark.gpu
        @pytest.mark.parametrize("parity", ["odd"])
        def test_own_meaning(parity):
            assert parity == "odd"
            assert not {"paddle", "numpy", "parity.runner"} & set(sys.modules)
        """,
    )
    run = project.pytest("-q", "-m", "gpu", "-p", "no:hypothesispytest")
    assert (run.returncode, "= parity =" in run.stdout) == (0, False), run.stdout


@pytest.mark.parametrize(("workers", "family"), [("0", "xunit2"), ("2", "xunit1")])
def test_each_verdict_has_its_pytest_outcome_and_the_run_outlives_a_crash_and_a_hang(scripted, workers, family):
    names = ("crash", "hang", "pass", "fail", "inherited", "fallback", "unsupported", "inconclusive")
    project = scripted(*names)
    junit = ["--junitxml=j.xml", "-o", f"junit_family={family}"]
    run = project.pytest("-m", "cpu", "-n", workers, "--parity-timeout=3", "--parity-report=report", *junit)
    assert run.returncode == 1
    assert "3 failed, 1 passed, 3 skipped, 1 xfailed" in run.stdout
    assert "FAIL fail on cpu to_static float32: step 3, w <&>: error 0.5, budget 1e-06" in run.stdout
    assert "SIGABRT" in run.stdout
    verdicts = {result["name"]: result["verdict"] for result in project.results()}
    assert verdicts == {name: name.replace("hang", "timeout") for name in names}
    (case,) = [case for case in ET.parse(project.path / "j.xml").iter("testcase") if "fail" in case.get("name")]
    properties = {entry.get("name"): entry.get("value") for entry in case.iter("property")}
    allowed = {"xunit1": {"verdict": "fail", "simulated": "False", "error": "0.5", "kernel": "matmul"}, "xunit2": {}}
    assert properties == allowed[family]


def test_strict_fails_what_did_not_run_wholly_on_the_device(scripted):
    run = scripted("pass", "partly", "fallback", "unsupported").pytest("-m", "cpu", "--parity-strict")
    assert "3 failed, 1 passed" in run.stdout
    assert "tanh fell back to the CPU" in run.stdout


@pytest.mark.parametrize("arguments", [["-m", "cpu or ipu"], ["-m", "ipu", "-n", "1"], ["--parity-device", "IPU"]])
def test_absent_hardware_that_was_named_is_status_5(scripted, arguments):
    run = scripted("pass").pytest(*arguments)
    assert run.returncode == 5
    assert "nothing ran on ipu: this Paddle" in run.stdout
    assert "--parity-simulate" in run.stdout


def test_a_named_backend_on_which_everything_fell_back_is_status_5(scripted):
    run = scripted("fallback").pytest("-m", "cpu")
    assert (run.returncode, "nothing ran on cpu" in run.stdout) == (5, True)


def test_a_negated_marker_names_nothing_and_a_missing_compiler_costs_only_sim(scripted, tmp_path):
    project = scripted("pass")
    run = project.pytest("-m", "not ipu", "--parity-report=report", CXX="no-such-c++", PARITY_CACHE_DIR=str(tmp_path))
    assert run.returncode == 0
    assert "sim was left out" in run.stdout
    assert [result["backend"] for result in project.results()] == ["cpu"]


def test_simulated_hardware_is_labelled_everywhere(scripted):
    project = scripted("pass")
    run = project.pytest("-v", "-m", "npu", "--parity-simulate", "--parity-report=report")
    assert run.returncode == 0
    assert "npu (simulated): 1 pass" in run.stdout
    assert "npu(simulated)-to_static-float32" in run.stdout
    assert [(result["device"], result["simulated"]) for result in project.results()] == [("npu", True)]


@pytest.mark.parametrize(
    ("arguments", "near"),
    [
        (["--parity-dtype=fp61"], "'float16'"),
        (["--parity-device=nup"], "'npu'"),
        (["--parity-device=gup", "-n1"], "'gpu'"),
    ],
)
def test_a_mistyped_name_is_status_4_with_the_nearest(scripted, arguments, near):
    run = scripted("pass").pytest(*arguments)
    assert run.returncode == 4
    assert near in run.stdout.partition("Did you mean")[2].partition("?")[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tox.ini", "[pytest]\r\nparity_device = CPU\r\nparity_strict = true\r\nparity_report = report\r\n"),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\nparity_device=["cpu"]\nparity_strict=true\nparity_report="report"',
        ),
    ],
    ids=["ini", "toml"],
)
def test_settings_live_in_the_ini_file(scripted, name, text):
    project = scripted("fallback")
    project.write(name, text)
    assert project.pytest().returncode == 1
    assert [(result["backend"], result["verdict"]) for result in project.results()] == [("cpu", "fail")]


def test_no_flag_of_the_shell_changes_the_reference(project):
    options = ("--parity-op=reshape,narrow,as_strided", "--parity-mode=eager", "--parity-dtype=fp32")
    run = project.parity("run", *options, "--parity-report=report", FLAGS_use_stride_kernel="0")
    assert run.returncode == 0, run.stdout
    assert {result["verdict"] for result in project.results() if result["backend"] == "cpu"} == {"pass", "known"}


@pytest.mark.slow
def test_amp_trains_on_the_simulated_npu(project):
    test = "parity/suite/test_training.py::test_training[lenet-npu(simulated)-eager-O1]"
    run = project.parity("run", "-m", "npu", "--parity-simulate", test)
    assert (run.returncode, "npu (simulated): 1 pass" in run.stdout) == (0, True), run.stdout
