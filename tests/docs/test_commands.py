"""The commands of every page, typed in order. Each run of the suite is cut to its first check."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted({str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]})
NOT_TYPED = {
    r"pip |\.ci/run|pytest tests/": "CI itself does these",
    r"python docs/generate": "test_census.py does",
    r"parity (diff|merge|known) ": "test_gate.py does",
    r"parity watch .*--(start|record|from)": "test_watch.py does",
    r"parity pytorch": "it needs PyTorch",
    r"parity selftest --(torch|kind)|parity coverage --device mydev +#|python benchmarks/": "it takes many minutes",
}
FIRST_CHECK = """
    import pytest

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(items):
        del items[1:]
"""
MODEL = """
    import numpy as np
    import paddle

    def build():
        return paddle.nn.Sequential(paddle.nn.Linear(6, 4), paddle.nn.Tanh()), [np.eye(6, dtype="float32")]

    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.conv, self.words = paddle.nn.Conv2D(3, 2, 3), paddle.nn.Embedding(100, 2)

        def forward(self, image, text):
            return self.conv(image).mean([2, 3]) + self.words(text).mean(1)

    if __name__ == "__main__":
        paddle.jit.save(build()[0], "exported/model", [paddle.static.InputSpec([3, 6])])
"""
TRAIN = """
    import paddle

    model = paddle.nn.Linear(3, 2)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    for _ in range(6):
        model(paddle.ones([2, 3])).sum().backward()
        optimizer.step()
"""
MY_TANH = "import numpy\ndef my_tanh(x): return numpy.tanh(x.astype('float32')).astype(x.dtype)\n"


def commands(block):
    lines = (line.removeprefix("$ ") for line in block.splitlines())
    return [line for line in lines if not any(re.match(pattern, line) for pattern in NOT_TYPED)]


def typed_on(page):
    found = re.findall(r"```console\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    return page != "docs/vendor/gate.md" and any(map(commands, found))


def save_a_kernels_results(folder):
    x, a, b, dc = np.random.default_rng(0).normal(size=(4, 5, 5)).astype(np.float32)
    softmax = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    for name, array in {"x": x, "y": softmax, "c": a @ b.T, "dc": dc, "da": dc @ b.T, "db": a.T @ dc}.items():
        np.save(folder / f"{name}.npy", array)
    np.savez(folder / "inputs.npz", a=a, b=b)
    (folder / "results").mkdir()


@pytest.mark.parametrize("page", list(filter(typed_on, PAGES)))
def test_each_command_exits_as_its_page_says(page, project, blocks, shell):
    project.write("first_check.py", FIRST_CHECK)
    project.write("model.py", MODEL)
    project.write("train.py", TRAIN)
    save_a_kernels_results(project.path)
    narrowed = {"PYTEST_ADDOPTS": "-p first_check --parity-report=report"}
    for language, block in blocks(page):
        if language == "python" and "ops.bundle" in block:
            project.write("script.py", MY_TANH + block + "numpy.save('t.npy', my_tanh(inputs['typical']))")
            assert project.run("script").returncode == 0
        for command in commands(block) if language == "console" else ():
            if "exported/" in command:
                assert project.run("model").returncode == 0
            if "coverage report/" in command:
                assert shell("parity run -m op", **narrowed).returncode == 0
            typed = re.sub(r"/\S+/python\b", sys.executable, re.sub("^pytest", "parity run", command))
            typed = typed.replace("-- python ", f'-- "{sys.executable}" ')
            done = shell(typed, "npu" if "npu" in command.partition("#")[0] else "mydev", **narrowed)
            said = re.search(r"# .*exits (\d)", command)
            assert done.returncode == (int(said[1]) if said else 0), f"{command}\n{done.stdout}"


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"(?<!\\)\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", (ROOT / page).read_text("utf-8")):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path
