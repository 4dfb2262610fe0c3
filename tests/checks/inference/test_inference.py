import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.onednn import onednn
from parity.backends.sim.backend import sim
from parity.cases.inference import FUSIONS, Deployment
from parity.checks.base import execute
from parity.checks.inference.check import InferenceCheck
from parity.checks.inference.files import export_at, inputs_named
from parity.cli import main
from parity.diagnose.doctor import Doctor
from parity.errors import UsageError
from parity.report.document import Report
from parity.settings import Settings

EXPORTS = Path(__file__).with_name("exports.py")
IMAGE = "2,3,10,12"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my 模型")
    subprocess.run([sys.executable, EXPORTS], cwd=folder, check=True)
    return folder


@pytest.fixture
def infer(pool, exports):
    def run(model, *inputs, backend=None, faults="", precision="float32", passes=()):
        given = [given for text in inputs for given in inputs_named(str(text))]
        deployment = model if isinstance(model, Deployment) else Deployment(export_at(exports / model), given, passes)
        target = Target(backend or sim(faults=faults), "static", precision)
        check = InferenceCheck(name="model", target=target, deployment=deployment)
        return Doctor(pool).diagnose(check, execute(check, pool))

    return run


@pytest.mark.parametrize("model", ["new", "old/model"])
def test_an_honest_export_passes_in_either_format_at_several_shapes(infer, model):
    for backend in (cpu(Settings()), sim(faults="")):
        result = infer(model, IMAGE, backend=backend)
        assert result.verdict == "pass", result.describe()
        assert "conv2d" in result.placement.device
        assert result.details["calls"] == 3 and result.details["top1"] == {"changed": 0, "of": 2}


def test_onednn_passes_with_proof_that_it_fused(infer):
    result = infer("new", IMAGE, backend=onednn(Settings()))
    assert result.verdict == "pass", result.describe()
    assert "fused_conv2d" in result.placement.device and any("bn" in name for name in result.details["passes"])


def test_control_flow_ties_and_sizes_that_depend_on_values_pass_and_a_wrong_label_fails(infer, tmp_path):
    scores = np.random.default_rng(0).normal(0.5, 1, (3, 6))
    np.savez(tmp_path / "inputs.npz", rounds=[1, 1], scores=scores)
    assert infer("deciding", tmp_path / "inputs.npz").verdict == "pass"
    wrong = infer("deciding", tmp_path / "inputs.npz", faults="topk:attribute,name=largest,value=false")
    assert wrong.kernel == "topk" and any(mismatch.tensor == "output 1" for mismatch in wrong.mismatches)


def test_a_slight_fault_is_named_with_its_cause_and_a_gradients_is_not_met(infer):
    result = infer("old", IMAGE, faults="hardswish:bias")
    assert (result.verdict, result.kernel, result.cause) == ("fail", "hardswish", "a constant factor")
    assert result.diagnosis["script"]
    assert infer("new", IMAGE, faults="conv2d_grad:crash").verdict == "pass"


def test_a_predictor_that_raises_names_the_op_with_a_reproducer(infer):
    result = infer("new", IMAGE, faults="hardswish:raise")
    assert result.verdict.failed and result.kernel == "hardswish" and result.diagnosis["script"]


def test_a_fault_that_only_a_later_shape_meets_fails(infer):
    result = infer("new", IMAGE, faults="relu:scale,above=12")
    assert result.kernel == "relu" and result.mismatches[-1].sample.startswith("call 1 on [3, 3, 10, 6]")


def test_a_softmax_that_only_other_inputs_would_break_fails(infer):
    assert infer(FUSIONS["attention"], faults="softmax:unstable_softmax").kernel == "softmax"


@pytest.mark.parametrize("fault", ["scale,factor=1.01", "crash"])
def test_a_faulty_fused_kernel_gets_its_pass_named(infer, fault):
    result = infer("new", IMAGE, faults=f"fc:{fault}", passes=["conv2d_bn_fuse_pass", "matmul_add_act_fuse_pass"])
    assert result.verdict.failed and result.kernel == "fc"
    assert result.cause.startswith("the pass matmul_add_act_fuse_pass;")


def test_a_pass_of_the_predictors_list_is_named_with_the_line_that_deletes_it(infer):
    passes = ["gpu_cpu_map_matmul_v2_to_mul_pass", "fc_fuse_pass", "conv_bn_fuse_pass"]
    result = infer("old", IMAGE, faults="fc:scale", passes=passes)
    assert result.cause.endswith('config.delete_pass("fc_fuse_pass")'), result.describe()


def test_what_did_not_run_as_asked_is_no_pass(infer):
    assert infer(FUSIONS["attention"]).verdict == "unsupported"
    assert (
        infer("new", IMAGE, precision="float16").verdict == "unsupported"
    )  # Paddle keeps a plug-in's graph in float32
    assert infer("old", IMAGE, precision="float16").verdict == "pass"
    for model in ("new", "old"):
        assert "conv2d" in infer(model, IMAGE, backend=sim(without="conv2d")).placement.fallback


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["2,4,10,12"], "does not fit"),
        (["2,3,10,12:int64"], "is float32, and was given int64"),
        ([IMAGE, IMAGE], "takes 1 input"),
        ([f"picture={IMAGE}"], "has no input 'picture'"),
        (["1,3,1,1"], "even on the CPU"),
        (["9999,3,999,999"], "past the limit"),
        (["absent.npy"], "cannot read absent.npy"),
        (["three by four"], "takes FILE.npy"),
    ],
)
def test_an_input_that_does_not_fit_is_refused_with_the_cause(infer, inputs, message):
    with pytest.raises(UsageError, match=message):
        infer("new", *inputs)


@pytest.mark.parametrize("file", ["new/model.json", "new/model.pdiparams", "old/model.pdmodel", "old/model.pdiparams"])
@pytest.mark.parametrize("damage", ["halved", "missing"])
def test_a_damaged_or_missing_file_is_named(infer, exports, tmp_path, file, damage):
    copy = Path(shutil.copytree((exports / file).parent, tmp_path / "copy"), Path(file).name)
    copy.unlink() if damage == "missing" else copy.write_bytes(copy.read_bytes()[: copy.stat().st_size // 2])
    with pytest.raises(UsageError, match=copy.name):
        infer(copy.parent, IMAGE)


def test_the_command_exports_a_layer_and_writes_the_usual_report(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(2, 3, 8, 8)))
    monkeypatch.setenv("PARITY_SIM_FAULTS", "pool2d:scale")
    assert main(["infer", f"{EXPORTS}:classifier", "--input", str(tmp_path / "x.npy"), "--report", str(tmp_path)]) == 1
    (result,) = Report.load(tmp_path).results
    assert (result.kind, result.kernel) == ("infer", "pool2d") and (tmp_path / result.repro).is_file()


def test_the_check_of_an_export_that_has_changed_is_not_signed(exports, tmp_path, capsys):
    weights = Path(shutil.copytree(exports / "new", tmp_path / "new"), "model.pdiparams")
    report, merge = str(tmp_path / "inference"), ["-o", str(tmp_path / "signed")]
    assert main(["infer", str(weights), "--input", IMAGE, "--device", "sim", "--report", report]) == 0
    assert main(["merge", report, *merge]) == 0
    weights.write_bytes(weights.read_bytes()[:-4] + b"next")
    assert main(["merge", report, *merge]) == 4
    assert f"{weights} has changed" in capsys.readouterr().err
    weights.unlink()  # as on another machine
    assert main(["merge", report, *merge]) == 0


def test_the_fixture_takes_a_layer_or_an_export(parity, exports):
    def tiny():
        import paddle

        return paddle.nn.Sequential(paddle.nn.Linear(3, 2), paddle.nn.Softmax())

    assert parity.infer(tiny, np.ones((4, 3), "float32")).verdict == "pass"
    assert parity.infer(exports / "new", {"image": IMAGE}).verdict == "pass"
