import pytest

# A check whose evidence the test chooses, so that what is under test is the plugin alone.
SCRIPTED = """
import os
from dataclasses import dataclass

import pytest

from parity.checks.base import Check
from parity.protocol.devices import Placement
from parity.result import Mismatch
from parity.verdict.evidence import Evidence, OfModel


@dataclass(frozen=True, kw_only=True)
class Scripted(Check):
    def run(self, pool):
        with open("ran.txt", "a") as log:
            print(self.name, file=log)
        worker = pool.worker(self.target)
        if self.name == "crash":
            worker.call("os:abort")
        if self.name == "hang":
            worker.call("signal:pause")
        if self.name == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), 9)
        wrong, on = [Mismatch("w <&>", 0.5, 1e-6, step=3)], lambda *kernels: dict.fromkeys(kernels, ["float32"])
        return {
            "fail": Evidence(wrong=wrong, kernel="matmul"),
            "inherited": Evidence(inherited=wrong),
            "partly": Evidence(right=1, placement=Placement(on("add"), on("tanh")), under_test=OfModel()),
            "fallback": Evidence(right=1, placement=Placement({}, on("add")), under_test=OfModel()),
            "unsupported": Evidence(not_run=["as scripted"]),
            "inconclusive": Evidence(right=1, undecided=["as scripted"]),
        }.get(self.name, Evidence(right=1))


@pytest.mark.parity(modes="to_static", precisions="fp32")
@pytest.mark.parametrize("name", NAMES)
def test_scripted(parity, name):
    parity.run(Scripted(kind="train", name=name, target=parity.target))
"""


@pytest.fixture
def scripted(project):
    def write(*names):
        project.write("test_scripted.py", SCRIPTED.replace("NAMES", repr(names)))
        return project

    return write
