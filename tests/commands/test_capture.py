import pytest

from parity.cli import main

MODEL = """
import numpy as np
import paddle
from paddle import nn, tanh


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2D(2, 3, 3, padding=1), nn.Linear(48, 5)

    def forward(self, x):
        return self.head(tanh(self.conv(x))[:, :, ::2].flatten(1) * 2)


def build():
    return Net(), [(np.ones((4, 2, 8, 4), "float32"), np.ones(4, "int64"))] * 2, nn.CrossEntropyLoss()
"""


@pytest.mark.slow
def test_a_captured_list_runs_and_its_bad_lines_do_not_stop_the_rest(project):
    project.write("model.py", MODEL)
    assert project.parity("capture", "model.py:build", "-o", "调用 list.txt").returncode == 0
    file = project.path / "调用 list.txt"
    lines = file.read_text().splitlines()
    apis = ["conv2d", "tanh", "__getitem__", "flatten", "__mul__", "linear", "cross_entropy"]
    assert [line.partition("(")[0].rpartition(".")[2] for line in lines] == apis
    assert lines[0].startswith('paddle.nn.functional.conv2d(Tensor([4, 2, 8, 4],"float32"), Tensor([3, 2, 3, 3],')

    extra = [lines[0][:40], 'paddle.save(Tensor([1],"float32"), "saved", )']
    file.write_text("\r\n".join([*extra, *lines]), encoding="utf-8-sig")
    ran = project.parity("run", "-m", "sim", "--parity-cases", file.name, "--parity-report", "report")
    assert ran.returncode == 1, ran.stdout
    assert "not checked: line 1: a bad line" in ran.stdout and "not checked: line 2: paddle.save" in ran.stdout
    verdicts = sorted((result["details"]["line"], result["verdict"]) for result in project.results())
    assert verdicts == [(1, "fail"), (2, "unsupported"), *((n, "pass") for n in range(3, 10) for _ in range(2))]
    assert not (project.path / "saved").exists()


def test_under_amp_each_tensor_has_the_dtype_that_its_kernel_got(project, capsys):
    project.write("model.py", MODEL)
    assert main(["capture", f"{project.path}/model.py:build", "--amp", "O1-bf16"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith('paddle.nn.functional.conv2d(Tensor([4, 2, 8, 4],"bfloat16"), Tensor([3, 2, 3, 3],"bfl')
    assert lines[-1].startswith('paddle.nn.functional.cross_entropy(Tensor([4, 5],"float32")')
