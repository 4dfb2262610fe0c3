"""Exported models give through the predictor what they give in eager mode, with its passes on and off."""

import pytest

from parity.checks.inference.check import InferenceCheck
from parity.checks.inference.plan import plan_inference
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.infer
@each(plan_inference)
def test_inference(parity: Parity, check: InferenceCheck) -> None:
    parity.run(check)
