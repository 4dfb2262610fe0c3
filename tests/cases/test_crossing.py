"""The general samples enter the branches in which real slips lie. No case here is known to the generators."""

import itertools

import numpy as np
import pytest

from parity.cases.crossing.covering import extend
from parity.cases.declare import Op, binary
from parity.cases.generators import samples
from parity.cases.ops import catalogue
from parity.known.entries import entry_of


def calls(op, dtype="float32", level="quick", grad=False):
    """The arguments of each sample, with arrays for tensors."""
    op = catalogue()[op] if isinstance(op, str) else op
    return [sample.arguments(lambda array: array.data) for sample in samples(op, dtype, level, grad=grad)]


@pytest.mark.parametrize("strength", [1, 2, 3])
def test_every_valid_combination_is_in_a_row(strength):
    sizes = [4, 1, 3, 5, 2]

    def is_valid(row):
        return row[3] <= row[0] + 1

    def combinations(rows):
        return {part for row in rows for part in itertools.combinations(enumerate(row), strength)}

    rows, every = extend([], sizes, strength, is_valid), [*filter(is_valid, itertools.product(*map(range, sizes)))]
    assert all(map(is_valid, rows))
    assert combinations([(0,) * 5, *rows]) == combinations(every)
    assert len(rows) < len(every) * 0.75


@pytest.mark.parametrize("grad", [False, True])
def test_each_rank_meets_each_axis_in_both_spellings(grad):
    seen = {(x.ndim, named.get("axis")) for (x,), named in calls("softmax", grad=grad) if np.isfinite(x).all()}
    assert seen >= {(rank, axis) for rank in range(1, 6) for axis in range(-rank, rank)}


def test_only_the_full_level_has_every_triple():
    def triples(level):
        named = ((x.ndim, named.get("axis"), "keepdim" in named) for (x,), named in calls("sum", level=level))
        return {triple for triple in named if isinstance(triple[1], int) and triple[0]}

    every = {(rank, axis, keep) for rank in range(1, 6) for axis in range(-rank, rank) for keep in (False, True)}
    assert triples("quick") < triples("full") == every


def test_large_sizes_cross_with_attributes():
    large = [named for (x,), named in calls("cumsum", level="full") if x.ndim > 1 and min(x.shape) > 8]
    assert {-2, 1} <= {named.get("axis") for named in large}


def test_a_users_declaration_is_crossed_too():
    ranks = {(x.ndim, y.ndim) for (x, y), _ in calls(Op("mine", np.add, binary()))}
    assert ranks >= set(itertools.product(range(6), repeat=2))


def test_an_attribute_can_be_kept_as_declared():
    mine = Op("mine", np.cumsum, attrs={"axis": [0]}, as_declared=["axis"])
    assert {named.get("axis") for _, named in calls(mine)} == {None, 0}


def is_not_own_inverse(perm):
    return any(perm[axis] != place for place, axis in enumerate(perm))


KINDS = {
    "a matrix by a batch, transposed": ("matmul", lambda x, y, **k: (x.ndim, y.ndim, *k) == (2, 3, "transpose_x")),
    "a vector by a transposed matrix": ("matmul", lambda x, y, **k: (x.ndim, y.ndim, *k) == (1, 2, "transpose_y")),
    "a batch by a vector": ("matmul grad", lambda x, y, **_: (x.ndim, y.ndim) == (3, 1) and len(x) > 1),
    "a negative axis that is not the last": ("concat", lambda x, axis=0: axis == -2 and len(x) > 1),
    "a negative axis late in a list": ("sum", lambda x, axis=0, **_: axis == [0, -1] and x.ndim > 1),
    "soft labels along an inner axis": (
        "softmax_with_cross_entropy grad",
        lambda x, label, axis=-1, soft_label=False, **_: soft_label and 0 < axis % x.ndim < x.ndim - 1,
    ),
    "NaN in a descending sort": ("sort", lambda x, descending=False, **_: descending and np.isnan(x).any()),
    "a wide softmax along axis 0": ("softmax", lambda x, axis=-1: axis == 0 and x.ndim > 1 and np.ptp(x) > 150),
    "the lower rank widens the other": (
        "multiply",
        lambda x, y: 0 < x.ndim < y.ndim and y.shape[-1] == 1 < x.shape[-1],
    ),
    "integers that differ above bit 31": ("equal int64", lambda x, y: np.any((x != y) & ((x - y) % 2**32 == 0))),
    "a whole slice past INT_MAX": ("min int64", lambda x, **_: x.size and x.min() > 2**31),
    "a whole slice of infinities": ("max", lambda x, **_: x.size and x.max() == -np.inf),
    "a 0 late in a new shape": ("reshape.copy", lambda x, shape: x.size and 0 in list(shape)[1:]),
    "a start below -size": ("slice.copy", lambda x, axes, starts, ends: starts[0] < -x.shape[axes[0]]),
    "a permutation that is not its own inverse": ("transpose.copy", lambda x, perm: is_not_own_inverse(perm)),
    "the axis of a raw kernel": ("multiply_raw", lambda name, x, y, axis: axis + y.ndim < x.ndim),
    "a float64 attribute": ("assign.values float64", lambda x: np.any(x != x.astype("float32"))),
    "an index of rank 2": ("gather", lambda x, index, axis: index.ndim == 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_level_has_an_input_for_each_kind_of_slip(kind):
    (op, *words), shows = KINDS[kind][0].split(), KINDS[kind][1]
    dtype = next((word for word in words if word != "grad"), "float32")
    with np.errstate(all="ignore"):
        assert any(shows(*args, **named) for args, named in calls(op, dtype, grad="grad" in words))


@pytest.mark.parametrize(
    ("sample", "is_covered"),
    [("nan/axis=0", True), ("nan/keepdim=True,axis=0/rank:2/crossed", True), ("nan/axis=1/crossed", False)],
)
def test_a_known_failure_covers_the_crossed_samples_that_have_all_its_parts(sample, is_covered):
    entry = entry_of({"name": "sum", "sample": "nan/axis=0", "reason": "it swallows NaN"}, "a test")
    assert entry.matches({"sample": sample}) == is_covered
