import io

import ml_dtypes
import numpy as np
import pytest

from parity import wire


def round_trip(value, **options):
    return wire.decode(io.BytesIO(b"".join(wire.encode(value))).readinto, **options)


@pytest.mark.parametrize(
    "value",
    [
        None,
        2**70,
        "文\n",
        b"\0\xff",
        (1, [2, (3,)]),
        {"$": 1, 2: "x"},
        slice(1, None, -1),
        ...,
        1j,
        -np.inf,
        np.int8(3),
    ],
    ids=repr,
)
def test_values_keep_their_type(value):
    assert round_trip(value) == value
    assert type(round_trip(value)) is type(value)


def test_arrays_keep_shape_dtype_and_order():
    grid = np.arange(6, dtype=">i4").reshape(2, 3)
    sent = {"view": grid.T, "more": [np.float16([-0.0, np.nan]), np.zeros((0, 3), bool), np.array(1 + 2j)]}
    got = round_trip(sent)
    np.testing.assert_array_equal(got["view"], grid.T)
    for after, before in zip(got["more"], sent["more"], strict=True):
        assert (after.shape, after.dtype, after.tobytes()) == (before.shape, before.dtype, before.tobytes())


def test_bfloat16_is_uint16_in_a_worker_and_bfloat16_again_on_the_host():
    in_worker = round_trip(np.array([1.5], ml_dtypes.bfloat16))
    assert (in_worker.dtype, in_worker[0]) == (np.uint16, 0x3FC0)
    assert round_trip(in_worker, bfloat16=ml_dtypes.bfloat16)[0] == 1.5


@pytest.mark.parametrize("value", [object(), np.array(["text"])])
def test_what_cannot_travel_is_named(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        wire.encode([value])
