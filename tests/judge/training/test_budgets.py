import numpy as np
import pytest

from parity.cases.training import SCALER
from parity.judge.arithmetic import Arithmetic
from parity.judge.training import band, resume, update
from parity.judge.training.ledger import Ledger, distance, widened
from parity.judge.training.rounding import Rounding

FLOAT32 = Rounding.for_precision("float32", Arithmetic())


def test_only_like_infinities_and_nans_agree():
    shown, truth = [np.nan, np.inf, np.inf, np.nan, 1], [np.nan, np.inf, -np.inf, 1, 3]
    assert distance(shown, truth).tolist() == [0, 0, np.inf, np.inf, 2]
    assert distance(np.zeros(3), np.zeros(2)).min() == np.inf


def test_probes_are_drawn_only_while_they_can_change_the_verdict():
    probes = iter([{"x": 1.0}, {"x": 3.0}, {"x": 100.0}])
    assert widened({"x": 6.5}, {"x": 1.0}, probes) == {"x": 7.0}
    assert next(probes) == {"x": 100.0}
    assert widened({"x": 1e9}, {"x": 1.0}, [{"x": 3.0}, {"x": 1.0}]) == {"x": 7.0}


def test_the_ledger_names_the_element_furthest_over_its_budget():
    ledger = Ledger()
    assert ledger.compare(0, {"a": np.array([1.0, 0.0])}, {"a": np.array([2.0, 0.0])})
    assert not ledger.compare(7, {"a": np.array([5.0, 3.0])}, {"a": np.array([4.0, 1.0])})
    assert [(mismatch.step, mismatch.error, mismatch.budget) for mismatch in ledger.mismatches] == [(7, 3.0, 1.0)]
    assert ledger.ratio == 3


def test_the_band_follows_the_noisy_runs_and_not_the_device():
    truth = np.linspace(2, 1, 40)
    parting = np.where(np.arange(40) == 20, 1e-3, 0)
    reaches = [band.half_width(truth + shift, truth, lambda n: truth + parting, FLOAT32) for shift in (0, 1)]
    np.testing.assert_allclose(*reaches)
    assert reaches[0][:15].max() < 1e-6
    assert reaches[0][15:].min() > 1e-3


def test_an_update_may_be_rounded_but_not_a_thousandth_too_long():
    before = np.linspace(-1, 1, 101, dtype=np.float32)
    truth = before.astype(np.float64) - 0.01
    budget = update.budget(before, before, truth, FLOAT32, before.size)
    assert (distance(before - np.float32(0.01), truth) <= budget).all()
    assert (distance(before - np.float32(0.01001), truth) > budget).all()


@pytest.mark.parametrize(
    ("before", "overflowed", "after"),
    [
        ((8, 0, 1), False, (8, 1, 0)),
        ((8, 2, 0), False, (16, 0, 0)),
        ((8, 2, 0), True, (8, 0, 1)),
        ((8, 0, 1), True, (4, 0, 0)),
    ],
)
def test_the_loss_scalers_rule(before, overflowed, after):
    keys = ("scaler/scale", "scaler/good_steps", "scaler/bad_steps")
    settings = {**SCALER, "incr_every_n_steps": 3, "decr_every_n_nan_or_inf": 2}
    assert update.scaler_after(dict(zip(keys, before, strict=True)), overflowed, settings) == dict(
        zip(keys, after, strict=True)
    )


def test_a_reload_may_change_nothing():
    ledger, ones = Ledger(), np.ones(2, np.float32)
    loaded = {"same": ones, "zeroed": 0 * ones, "nudged": np.nextafter(ones, 2 * ones)}
    resume.compare_states(ledger, 3, dict.fromkeys([*loaded, "absent"], ones), loaded)
    assert {mismatch.tensor: mismatch.note.split()[2] for mismatch in ledger.mismatches} == {
        "zeroed": "lost",
        "nudged": "changed",
        "absent": "lost",
    }
