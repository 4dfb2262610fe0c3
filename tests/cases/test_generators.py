import numpy as np
import pytest

from parity.calls.record import Call
from parity.calls.reference import Reference
from parity.cases.declare import Op, between, binary, call, indices, mostly, positive, tensor, unary
from parity.cases.generators import samples
from parity.cases.ops import catalogue, op
from parity.judge.arithmetic import Arithmetic

ADD = Op("add", np.add, binary())


def by_name(declared, dtype="float32", **options):
    return {sample.name: sample for sample in samples(declared, dtype, **options)}


def test_a_samples_values_depend_on_its_name_and_the_seed_alone():
    def first(**options):
        return by_name(ADD, **options)["wide"].arrays[0].data.tobytes()

    assert first() == first(level="full") != first(seed=1)


def test_a_slow_sample_can_be_left_to_the_full_level():
    declared = Op("add", np.add, binary(), only_at_full={"empty:0": "it is slow"})
    assert by_name(ADD).keys() - by_name(declared).keys() == {"empty:0"}
    assert "empty:0" in by_name(declared, level="full")


def test_there_is_an_input_for_each_kind_of_device_fault():
    found = by_name(ADD)
    shapes = {name: [array.data.shape for array in sample.arrays] for name, sample in found.items()}
    assert [np.isnan(array.data).any() for array in found["nan:1"].arrays] == [False, True]
    x, y = (array.data for array in found["infinities"].arrays)
    assert np.any(np.isinf(x) & (x == y)) and np.any(np.isinf(x) & (x == -y))
    assert np.abs(found["huge"].arrays[0].data).max() > 1e37
    assert [shapes[f"empty:{axis}"][0][axis] for axis in range(3)] == [0, 0, 0]
    assert shapes["rank:0"] == [(), ()]
    assert shapes["large:0"][0][0] > 65535
    assert shapes["smaller-first/typical"] == [(5,), (6, 5)]
    assert found["long:2"].arrays[0].data.min() > 0 and shapes["long:2"][0][2] > 2048
    assert {array.layout for sample in found.values() for array in sample.arrays} == {
        "contiguous",
        "transposed",
        "sliced",
    }
    integers = by_name(ADD, "int64")["huge"].arrays[0].data
    assert integers.min() < -(2**53) and integers.max() > 2**53


def test_gradient_samples_have_an_uneven_upstream_and_a_frozen_input():
    found = by_name(ADD, grad=True)
    assert found["typical"].upstream.data.std() > 0.5
    assert found["sliced"].upstream.layout == "sliced"
    assert [array.grad for array in found["frozen:0"].arrays] == [False, True]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_values_leave_a_domain_only_where_it_says_so(dtype):
    def values(domain):
        drawn = samples(Op("f", None, unary(domain)), dtype)
        return np.concatenate([sample.arrays[0].data.astype(float).ravel() for sample in drawn])

    assert np.all((values(between(0, 1)) > 0) & (values(between(0, 1)) < 1))
    assert not np.any(values(positive) <= 0)
    assert {0, -1} <= set(values(mostly(positive)))


def test_a_form_sees_its_attributes_and_may_refuse_sizes():
    def form(n=4, m=3, *, axis=0, _bias=False):
        return None if n < 2 else call(tensor(n), tensor(m, domain=indices(n)), bias=tensor(n) if _bias else None)

    found = by_name(Op("f", None, form, attrs={"axis": [-1], "_bias": [True]}, without={"tile:*": "a test"}))
    assert str(found["axis=-1"]) == "(float32[4], int64[3], bias=None, axis=-1)"
    assert str(found["bias=True"]) == "(float32[4], int64[3], bias=float32[4])"
    assert "one:1" in found
    assert not [name for name in found if name in ("one:0", "empty:0") or name.startswith("tile")]


def test_two_ops_cannot_have_one_name():
    assert "tanh" in catalogue()
    with pytest.raises(ValueError, match="two ops are named tanh"):
        op("tanh", np.tanh)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "instance_norm", "softmax_with_cross_entropy", "argsort"])
def test_the_sample_with_the_most_rows_shows_which_row_was_read(name):
    op = catalogue()[name]
    (sample,) = samples(op, "float32", only={"large:0"})
    result = Reference().truth(Call(op, sample, Arithmetic()))[0].value
    assert len(result) > 65535 and len(np.unique(result, axis=0)) > 1
