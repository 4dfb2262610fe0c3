import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from parity.cli import main

A, B = np.random.default_rng(0).normal(size=(2, 24, 300)).astype(np.float32)


@pytest.fixture
def judge(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("inputs.npz", a=A, b=B)

    def run(*arguments, **results):
        for name, array in results.items():
            np.save(name, array)
        status = main(["judge", *map(str, arguments), *(f"{name}.npy" for name in results)])
        return status, "".join(capsys.readouterr())

    return run


def test_results_for_a_bundles_inputs(bundle, judge):
    stored = load_file(bundle.folder / "tanh-eager-float32.safetensors")
    names = ["typical", "nan", "wide"]
    right = {f"{name}/output": np.tanh(stored[f"{name}/input 0"]) for name in names}
    save_file(right, "tanh-eager-float32.safetensors")
    status, said = judge("--bundle", bundle.folder, "tanh-eager-float32.safetensors")
    assert status == 5 and "inconclusive: tanh-eager-float32, on 3 of" in said and "no results for rank:0" in said
    inputs = {key.removesuffix("/input 0"): array for key, array in stored.items() if key.endswith("/input 0")}
    save_file(
        {f"{name}/output": np.asarray(np.tanh(operand)) for name, operand in inputs.items()},
        "tanh-eager-float32.safetensors",
    )
    assert judge("--bundle", bundle.folder, "tanh-eager-float32.safetensors")[0] == 0

    one = ["--bundle", bundle.folder, "--check", "tanh-eager-float32", "--sample"]
    status, said = judge(*one, "typical", y=right["typical/output"] * np.float32(1.00001))
    assert status == 1 and "typical, output: error" in said
    status, said = judge(*one, "typcal", y=right["typical/output"])
    assert status == 4 and "Did you mean 'typical'" in said


def test_results_for_ones_own_inputs(judge):
    call = ["--op", "matmul(a, b, transpose_y=True)", "--input", "inputs.npz"]
    assert judge(*call, y=A @ B.T)[0] == 0
    assert judge(*call, y=A.astype(np.float16).astype(np.float32) @ B.T)[0] == 1
    assert judge(*call, "--arithmetic", "tf32", y=A.astype(np.float16).astype(np.float32) @ B.T)[0] == 0
    assert "shape [24], not [24, 24]" in judge(*call, y=(A @ B.T)[0])[1]

    g = (A @ B.T) / 9
    np.save("g.npy", g)
    assert judge(*call, "--upstream", "g.npy", da=g @ B, db=g.T @ A)[0] == 0
    assert judge(*call, "--upstream", "g.npy", da=g @ B, db=g @ A)[0] == 1


@pytest.mark.parametrize("saved_as", ["bfloat16", "uint16", "float32"])
def test_bfloat16_however_it_is_saved(judge, saved_as):
    def saved(values):
        x = values.astype(ml_dtypes.bfloat16)
        return x.astype(np.float32) if saved_as == "float32" else x.view(saved_as)

    np.save("x.npy", saved(A))
    y = np.exp(A.astype(ml_dtypes.bfloat16).astype(np.float32))
    call = ["--op", "exp", "--input", "x.npy", "--dtype", "BF16"]
    assert judge(*call, y=saved(y))[0] == 0
    assert judge(*call, y=saved((y.view(np.uint32) & 0xFFFF0000).view(np.float32)))[0] == 1  # cut, not rounded


@pytest.mark.parametrize(
    ("op", "result", "why"),
    [
        ("matmull", A, "Did you mean 'matmul'"),
        ("matmul", A, "has no answer"),
        ("matmul(a, c)", A, "the inputs are named a, b"),
        ("softmax(a, temperature=2)", A, "its keywords: axis"),
        ("add", np.array([{}]), "never loaded"),
    ],
)
def test_bad_usage(judge, op, result, why):
    status, said = judge("--op", op, "--input", "inputs.npz", y=result)
    assert status == 4 and why in said


def test_it_needs_no_paddle(project):
    project.write("paddle.py", "raise SystemExit('Paddle was imported')")  # it hides the real one
    np.save(project.path / "x.npy", A)
    np.save(project.path / "y.npy", np.tanh(A))
    ran = project.parity("judge", "--op", "tanh", "--input", "x.npy", "y.npy", PYTHONPATH=str(project.path))
    assert (ran.returncode, ran.stdout[:30]) == (0, "pass: tanh(float32[24, 300]); ")
