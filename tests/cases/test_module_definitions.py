"""The definitions of Fourier and sparse ops give the right values where other devices were reported wrong."""

from dataclasses import replace

import numpy as np
import pytest

from parity.calls.truth import expect
from parity.cases.ops import catalogue
from parity.cases.samples import Array, Sample
from parity.judge.arithmetic import Arithmetic


@pytest.mark.parametrize("length", [6, 7])
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_the_gradient_of_a_round_trip_through_rfft_is_the_upstream_gradient(length, norm):
    rfft, irfft = catalogue()["fft.rfft.parts"], catalogue()["fft.irfft.parts"]

    def round_trip(x):
        return irfft.truth("", *rfft.truth("", x, None, norm=norm), n=length, norm=norm)

    x, upstream = np.random.default_rng(0).normal(size=(2, length))
    sample = Sample("", "float64", (Array(x, grad=True),), upstream=Array(upstream))
    (gradient,) = expect(replace(rfft, truth=round_trip), sample, Arithmetic())
    np.testing.assert_allclose(gradient.value, upstream, atol=1e-12)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_each_term_of_a_sparse_sum_takes_the_gradient_where_it_is_stored(layout):
    terms = [np.array([box], float) for box in ([0, 0, 2, 3], [0, 5, -2, 1])]
    x, y = ({"layout": layout, "values": Array(term, grad=True), "pattern": Array(term != 0)} for term in terms)
    sample = Sample("", "float64", ("sparse.add", "", x, y), upstream=Array(np.array([1.0, 2, 3, 4])))
    gradients = expect(catalogue()[f"sparse.add.{layout}"], sample, Arithmetic())
    assert [gradient.value.tolist() for gradient in gradients] == [[[0, 0, 3, 4]], [[0, 2, 3, 4]]]
