from parity.cli import main
from parity.report.coverage import measure
from parity.report.document import Report
from parity.result import Failure, Mismatch, Placement

HALF, SINGLE = ["float16"], ["float32"]


def rows(text):
    return {line.split()[0]: line.split()[1:] for line in text.splitlines() if line}


def test_a_kernel_has_the_state_that_was_measured(make_result):
    results = [
        make_result("pass", placement=Placement({"softmax": SINGLE, "add": SINGLE, "exp": SINGLE})),
        make_result("fail", kernel="add", placement=Placement({"add": SINGLE, "cast": SINGLE})),
        make_result("inherited", kernel="exp", placement=Placement({"exp": SINGLE})),
        make_result("crash", kernel="relu", precision="float16"),
        make_result("fail", kernel="tanh", placement=Placement({}, {"tanh": SINGLE})),
        make_result("fail", kernel="erf", mismatches=[Mismatch("", failure=Failure.UNSUPPORTED)]),
        make_result("pass", kind="train", placement=Placement({"adam": SINGLE})),
    ]
    assert measure(results, {"softmax": HALF + SINGLE}) == {
        "softmax": {"float32": "checked", "float16": "registered"},
        "add": {"float32": "FAILING"},
        "cast": {"float32": "launched"},
        "exp": {"float32": "known"},
        "relu": {"float16": "FAILING"},
        "tanh": {"float32": "fallback"},
        "adam": {"float32": "launched"},
    }


def test_it_runs_the_checks_on_a_device(monkeypatch, capsys):
    monkeypatch.setenv("PARITY_SIM_FAULTS", "abs@float16:scale,factor=1.1")
    monkeypatch.setenv("PARITY_SIM_WITHOUT", "cos_grad")
    assert main(["coverage", "--device", "sim", "--op", "abs,cos", "--dtype", "fp32,fp16"]) == 0
    shown = rows(capsys.readouterr().out)
    assert shown["sim"][0] == "(simulated):"
    state = {kernel: dict(zip(shown["kernel"], shown[kernel], strict=True)) for kernel in ("abs", "cos_grad")}
    assert [state["abs"][dtype] for dtype in ("float32", "float16", "bfloat16")] == ["checked", "FAILING", "registered"]
    assert state["cos_grad"]["float32"] == "fallback"


def test_it_reads_a_report(make_result, tmp_path, capsys):
    environment = {"backends": {"npu": {"registered": {"softmax": "float32", "relu": "float32"}}}}
    results = [make_result(placement=Placement({"softmax": SINGLE})), make_result(backend="cpu")]
    Report(environment, results).save(tmp_path)
    assert main(["coverage", str(tmp_path), "--device", "npu"]) == 0
    shown = rows(capsys.readouterr().out)
    assert (shown["softmax"], shown["relu"]) == (["checked"], ["registered"]) and "cpu:" not in shown

    for wrong, complaint in ((["--device", "gpu"], "Valid: npu, cpu"), (["--op", "relu"], "only --device")):
        assert main(["coverage", str(tmp_path), *wrong]) == 4
        assert complaint in capsys.readouterr().err
