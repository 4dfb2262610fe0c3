"""The baseline of the op sweep: the same calls on the CPU and the device, in one process, with `assert_allclose`.

It reads its inputs ready-made, proves no placement, repeats no call, and ignores what it finds.
"""

import contextlib
import os
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest

from parity.worker.ops.batch import _in_place, resolve
from parity.worker.ops.calls import EagerCall

CASES = sorted(Path(os.environ["PLAIN_CASES"]).glob("*.case"), key=lambda file: int(file.stem))


def values(function, sample, device):
    paddle.set_device(device)
    call = EagerCall(_in_place(function) if sample.aliasing in ("in-place", "self") else resolve(function), sample)
    call.prepare()
    call.forward()
    if sample.upstream is not None:
        call.prepare_backward()
        call.backward()
    return call.read()


@pytest.mark.parametrize("case", CASES)
def test_op(case):
    function, pairs = pickle.loads(case.read_bytes())  # speed.py has just written it
    for on_cpu, on_device in pairs:
        with contextlib.suppress(Exception):
            # The device comes first, so that it is called also where the CPU has no kernel.
            got, want = values(function, on_device, os.environ["PARITY_SIM_TYPE"]), values(function, on_cpu, "cpu")
            for a, b in zip(got, want, strict=True):
                a = (a.astype(np.uint32) << 16).view(np.float32) if a.dtype == np.uint16 else a
                np.testing.assert_allclose(a, b, rtol=1e-2, atol=1e-2)
