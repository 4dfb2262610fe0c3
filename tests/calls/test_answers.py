"""Samples that are asked one by one, after their batch has cost a process."""

from functools import partial

import numpy as np

from parity.calls.answers import ask
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.protocol.devices import Placement
from parity.protocol.ops import Answer, Answers
from parity.runner.process import WorkerCrash
from parity.runner.worker import Pending


class DamagedByNegatives:
    """A reference in which a negative input damages the heap, so that the next call dies."""

    is_reference, forked, canary, alive, damaged = True, True, None, True, False

    def submit(self, _function, samples, **_):
        return Pending(partial(self.run, [call.arrays[0].data for call in samples]))

    def run(self, inputs):
        for operand in inputs:
            if self.damaged:
                self.alive = self.damaged = False
                raise WorkerCrash("it died", "")
            self.alive, self.damaged = True, operand[0] < 0
        return Answers([Answer([abs(operand)]) for operand in inputs], Placement())


def test_the_references_crash_is_not_charged_to_the_sample_after_the_one_that_caused_it():
    samples = [Sample("typical", "float32", (Array(np.float32([value])),)) for value in (-1, 2)]
    reply = ask(DamagedByNegatives(), catalogue()["abs"], samples, "eager")()
    assert [answer.crashed or answer.values[0][0] for answer in reply.answers] == [1, 2]
