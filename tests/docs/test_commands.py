"""The commands of every page, typed in order. A run is cut to its first check, unless the page shows output."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted({str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]})
GATE = ("docs/vendor/README.md", "docs/vendor/gate.md")  # test_gate.py follows these
NOT_TYPED = {
    r"pip |\.ci/run|pytest tests/|tox\b": "CI itself does these",
    r"python docs/generate": "test_census.py does",
    r"parity (devices|diff|merge(?! training)|known)\b": "test_gate.py does",
    r"parity watch .*--(start|record|from)": "test_watch.py does",
    r"parity mutate": "test_mutate.py does",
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
    """Each command of a block, with the exit status that its comment gives."""
    for line in block.splitlines():
        line = re.sub(r'^\$ |^pip install "\S+" && ', "", line)
        if not any(re.match(pattern, line) for pattern in NOT_TYPED):
            command, _, comment = line.partition("#")
            status = re.search(r"(?:exits|退出码为) (\d)", comment)
            yield re.sub("^pytest", "parity run", command.strip()), int(status[1]) if status else 0


def commands_of(page):
    found = re.findall(r"```console\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    return [] if page in GATE else [command for block in found for command in commands(block)]


# A command that several pages have is typed on one of them, by preference a README.
TYPED_ON = {
    command: page
    for page in sorted(PAGES, key=lambda x: ("README" in x, x == "README.md"))
    for command in commands_of(page)
}


def slow_unless_a_readme(page):
    return pytest.param(page, marks=[] if Path(page).name.startswith("README") else [pytest.mark.slow])


def save_a_kernels_results(folder):
    x, a, b, dc = np.random.default_rng(0).normal(size=(4, 5, 5)).astype(np.float32)
    softmax = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    for name, array in {"x": x, "y": softmax, "c": a @ b.T, "dc": dc, "da": dc @ b.T, "db": a.T @ dc}.items():
        np.save(folder / f"{name}.npy", array)
    np.savez(folder / "inputs.npz", a=a, b=b)
    (folder / "results").mkdir()


@pytest.mark.parametrize("page", list(map(slow_unless_a_readme, sorted(set(TYPED_ON.values())))))
def test_each_command_does_what_its_page_says(page, project, blocks, shell, assert_shown):
    project.write("first_check.py", FIRST_CHECK)
    project.write("model.py", MODEL)
    project.write("train.py", TRAIN)
    save_a_kernels_results(project.path)
    shows_output = any(language == "output" for language, _ in blocks(page))
    narrowed = {} if shows_output else {"PYTEST_ADDOPTS": "-p first_check --parity-report=report"}
    for language, block in blocks(page):
        if language == "python" and "ops.bundle" in block:
            project.write("script.py", MY_TANH + block + "numpy.save('t.npy', my_tanh(inputs['typical']))")
            assert project.run("script").returncode == 0
        if language == "python" and "optimizer.step()" in block:
            project.write("train.py", block)
        for command, status in commands(block) if language == "console" else ():
            if TYPED_ON[command, status] != page and not shows_output:
                continue
            if "exported/" in command and not (project.path / "exported").exists():
                assert project.run("model").returncode == 0
            if "coverage report/" in command:
                assert shell("parity run -m op", **narrowed).returncode == 0
            typed = re.sub(r"/\S+/python\b", sys.executable, command)
            typed = typed.replace(" python ", f' "{sys.executable}" ')
            done = shell(typed, "npu" if "npu" in command else "mydev", **narrowed)
            assert done.returncode == status, f"{command}\n{done.stdout}"
        if language == "output":
            assert_shown(block, done.stdout)


def test_the_chinese_readme_has_the_same_commands_code_and_figures(blocks):
    def code(page):
        return [re.sub(r" *#.*", "", block) for language, block in blocks(page) if language == "python"]

    def figures(page):
        table = re.search(r"^\| \| paddle-parity.*?\n\n", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
        return [sorted(re.findall(r"\d+(?:[.,]\d+)?", row)) for row in table[0].splitlines()]

    for part in (commands_of, code, figures):
        assert part("README_cn.md") == part("README.md") != []


def test_each_page_is_linked_from_the_readme():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in PAGES if f"]({page})" not in readme] == ["README.md"]


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"(?<!\\)\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", (ROOT / page).read_text("utf-8")):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path
