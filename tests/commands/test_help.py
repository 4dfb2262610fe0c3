import pytest

from parity.cli import main
from parity.settings import Settings


def test_the_help_of_run_has_every_option_of_ours_and_points_to_pytests(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "-m", "op", "--help"])
    said = " ".join(capsys.readouterr().out.split())
    assert all(option.flag in said for option in Settings.options().values())
    assert "`pytest --help`" in said and "--maxfail" not in said
