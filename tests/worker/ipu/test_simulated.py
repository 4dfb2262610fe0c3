"""The doubled core is as blind and as strict as a real IPU, or the drivers would not be tested against anything."""

import numpy as np
import pytest

from parity.errors import Unsupported
from parity.protocol.devices import Placement
from parity.runner.process import RemoteError


def test_the_host_and_the_device_meet_only_at_compilation_and_weights_to_host(script):
    seen = script("dynamic")
    assert seen["first loss"].shape == (1,)
    np.testing.assert_array_equal(seen["stale"], seen["start"])
    assert seen["second loss"] < seen["first loss"]  # the weights of 100 that were set meanwhile never arrived
    np.testing.assert_allclose(seen["fresh"], seen["start"] - 2 * 0.125, atol=0.02)
    assert seen["moment on the CPU"].all()
    assert not seen["moment after compiling"].any()
    assert seen["beta1_pow"] == 2  # a count of steps


def test_one_call_may_train_on_several_batches(script):
    losses = script("static", batches=3)
    assert losses.shape == (3,)
    assert losses[0] == pytest.approx(np.mean((np.linspace(-1, 1, 8).reshape(4, 2).sum(axis=1) / 2) ** 2))
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fetch_gradient": True}, "@GRAD is not found"),
        ({"use_nesterov": True}, "does not support nesterov"),
        ({"options": {"lr": 1}}, "Cannot find option: lr, type: int"),
        ({"options": {"enable_pipelining": True, "num_ipus": 2}}, "at least the number of stages"),
    ],
)
def test_it_refuses_what_an_ipu_refuses(script, arguments, message):
    with pytest.raises(RemoteError, match=message):
        script("static", **arguments)


def test_an_op_runs_as_a_forward_program_and_its_placement_is_known(script):
    x = np.array([[0.5, -1], [3, 2]], np.float16)
    (product,), seen = script("forward", api="matmul", arrays=[x, x])
    np.testing.assert_array_equal(product, x @ x, strict=True)
    assert seen == Placement(device={"matmul": ["float16"]})
    (index,), _ = script("forward", api="argmax", arrays=[x])
    np.testing.assert_array_equal(index, np.int64(2), strict=True)


def test_an_op_with_no_handler_is_unsupported(script):
    with pytest.raises(Unsupported, match="IPU: lgamma"):
        script("forward", api="lgamma", arrays=[np.ones(2, np.float32)])
