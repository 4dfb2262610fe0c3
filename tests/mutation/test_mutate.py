import json
import shlex
import shutil
from pathlib import Path

import pytest

from parity.backends.installation import locate
from parity.backends.sim import build
from parity.backends.sim.backend import sim
from parity.cli import main
from parity.mutation import mutants, scores, source

NATIVE = Path(build.__file__).with_name("native")
KERNELS = """
int Unused(int x) { return x + 1; }
int Last(const int* x, int n) {
  PD_CHECK(n > 0, "empty");
  return x[n - 1];
}
struct Step { int operator()(int a, int b) { return std::max(a, b); } };
void TakeKernel(const int* x, int n, int* out) {
  if (n < 4) *out = Last(x, n);
}
void StepKernel(int* out) { Step{}(1, 2); }
PD_BUILD_PHI_KERNEL(take, mine, ALL_LAYOUT, TakeKernel, int) {}
PD_BUILD_PHI_KERNEL(step, mine, ALL_LAYOUT, StepKernel, int) {}
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "kernels.cc").write_text(KERNELS)
    return {function.name: function for function in source.functions(tmp_path)}


def test_a_function_serves_the_kernels_that_reach_it(functions):
    served = {name: function.kernels for name, function in functions.items()}
    assert served == {"Last": ("take",), "TakeKernel": ("take",), "Step": ("step",), "StepKernel": ("step",)}


def test_each_rule_changes_one_line_and_none_changes_a_check(functions):
    def changed(name):
        drawn = mutants.mutants_of(functions[name])
        return {
            (mutant.rule, mutant.applied_to(KERNELS.encode()).decode().splitlines()[mutant.line - 1].strip())
            for mutant in drawn
        }

    assert changed("Last") == {
        ("index", "return x[0];"),
        ("operator", "return x[n + 1];"),
        ("bound", "return x[n - 0];"),
    }
    assert changed("TakeKernel") >= {
        ("bound", "if (n <= 4) *out = Last(x, n);"),
        ("dropped", "if (n < 4) ;"),
        ("swapped", "if (n < 4) *out = Last(n, x);"),
    }


@pytest.mark.parametrize(
    ("command", "said"), [("echo broken; exit 3", "exits with 3\nbroken"), ("true", "leaves no .so file")]
)
def test_a_build_that_gives_no_library_is_named(command, said, functions, tmp_path, capsys):
    assert main(["mutate", str(tmp_path), "--device=mine", "--build", command]) == 4
    assert said in capsys.readouterr().err


def test_an_equivalent_mutant_needs_a_reason(tmp_path, capsys):
    scores.save([scores.Row("a.cc:1:1:bound", "i < n", "i <= n", ["take"], scores.Fate.SURVIVED)], tmp_path / "rows")

    def show(reason):
        (tmp_path / "same.toml").write_text(f'"a.cc:1:1:bound" = "{reason}"', encoding="utf-8-sig")
        return main(["mutate", "--show", str(tmp_path / "rows"), "--equivalent", str(tmp_path / "same.toml")])

    assert (main(["mutate", "--show", str(tmp_path / "rows")]), show(""), show("the loop has ended")) == (1, 4, 0)
    assert "set aside as equivalent: 1" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(locate(None).version not in build.OWN_KERNELS_MATCH, reason="sim has no kernels of its own here")
def test_slips_in_sims_own_kernels(project):
    """One file of them is built as a library that loads sim, and then takes the place of sim's own."""
    original = shutil.copytree(NATIVE / "own", project.path / "source/own") / "activations.cc"
    include, device = locate(None).root / "include", sim()
    folder = device.env["CUSTOM_DEVICE_ROOT"]
    paths = [f"-I{path}" for path in (NATIVE, include, include / "third_party")]
    linked = ["-Wl,--no-as-needed", f"-L{folder}", f"-l:{build.LIBRARY}", f"-Wl,-rpath,{folder}"]
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-DPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_CUSTOM_KERNEL"]
    command = shlex.join(["g++", *flags, *paths, "own/activations.cc", "-o", "mine.so", *linked])

    (function,) = [
        function for function in source.functions(NATIVE) if function.name == "FusedSoftmaxMaskUpperTriangleKernel"
    ]
    text = original.read_bytes()
    by_text = {
        mutant.applied_to(text).splitlines()[mutant.line - 1].strip().decode(): mutant.id
        for mutant in mutants.mutants_of(function)
    }
    chosen = {
        by_text["for (int64_t i = 0; i < seen; ++i) y[i] *= total;"]: "caught",
        by_text["const int64_t seen = row % width + 0;"]: "caught",
    }
    scores.save([scores.Row(id, "", "", [], scores.Fate.SURVIVED) for id in chosen], project.path / "chosen.json")
    run = project.parity(
        "mutate", "source", "--build", command, "--device", device.device, "--survivors=chosen.json", "--json=rows.json"
    )
    rows = json.loads((project.path / "rows.json").read_text())
    assert {row["id"]: row["fate"] for row in rows} == chosen, run.stdout
    assert "blamed on the mutated kernel: 2 of 2" in run.stdout and run.returncode == 0
    assert original.read_bytes() == text
