"""PARITY_TORCH names an interpreter that has PyTorch."""

import os
import sys

import pytest

from parity.cli import main


@pytest.mark.skipif("PARITY_TORCH" not in os.environ, reason="it needs PyTorch")
def test_pytorch_is_judged_in_each_format_and_its_arithmetic_is_measured(capsys):
    assert main(["pytorch", "--torch", os.environ["PARITY_TORCH"], "--op", "mm"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("forward") == printed.count("backward") == 4
    assert "parity_arithmetic = unbiased_variance" in printed


def test_a_device_that_pytorch_cannot_use_is_bad_usage(capsys):
    assert main(["pytorch", "--torch", sys.executable, "--device", "no-such-card"]) == 4
    assert "cannot run PyTorch on no-such-card" in capsys.readouterr().err
