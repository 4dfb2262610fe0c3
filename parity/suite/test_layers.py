"""Paddle's layers give the reference's outputs, gradients and buffers, in train and in eval mode."""

import pytest

from parity.checks.layers import LayerCheck, plan_layers
from parity.fixture import Parity
from parity.plugin.collection import each


@pytest.mark.layer
@each(plan_layers)
def test_layer(parity: Parity, check: LayerCheck) -> None:
    parity.run(check)
