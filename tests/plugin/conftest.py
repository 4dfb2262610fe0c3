import pytest

# A check whose verdict the test chooses, so that what is under test is the plugin alone.
SCRIPTED = """
import os
from dataclasses import dataclass

import pytest

from parity.checks.base import Check
from parity.result import Mismatch, Outcome, Placement, Verdict


@dataclass(frozen=True, kw_only=True)
class Scripted(Check):
    def run(self, lab):
        with open("ran.txt", "a") as log:
            print(self.name, file=log)
        worker = lab.worker(self.target)
        if self.name == "crash":
            worker.call("os:abort")
        if self.name == "hang":
            worker.call("signal:pause")
        if self.name == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), 9)
        if self.name == "fail":
            return Outcome(Verdict.FAIL, mismatches=[Mismatch("w <&>", 0.5, 1e-6, step=3)], kernel="matmul")
        if self.name == "partly":
            return Outcome(Verdict.PASS, placement=Placement({"add": ["float32"]}, {"tanh": ["float32"]}))
        return Outcome(Verdict(self.name) if self.name in list(Verdict) else Verdict.PASS, "as scripted")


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
