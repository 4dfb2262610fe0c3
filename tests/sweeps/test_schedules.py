"""An honest `sim` raises no alarm, whenever its streams happen to finish their work."""

import pytest

SCHEDULES = 20


def pytest_generate_tests(metafunc):
    """The tests of the runtime try a few schedules on small copies, and are this sweep's sample."""
    metafunc.parametrize("seed", range(1, SCHEDULES + 1) if metafunc.config.option.whole else [])


@pytest.mark.slow
def test_an_honest_device_raises_no_alarm(seed, project):
    """Each seed has all checks of the runtime and of the collectives, and its share of the rest of the smoke level."""
    device = {"PARITY_SIM_SCHEDULE": str(seed), "PARITY_SIM_DEVICES": "2"}
    smoke = ("run", "--parity-level=smoke", f"--parity-seed={seed}", "--parity-device=sim")
    probed = project.parity(*smoke, "-m", "runtime or collective", "-k", "not test_card", **device)
    assert probed.returncode == 0, probed.stdout
    shared = project.parity(*smoke, f"--parity-shard={seed}/{SCHEDULES}", **device)
    assert shared.returncode == 0, shared.stdout
