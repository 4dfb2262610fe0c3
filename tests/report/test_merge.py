import pytest

from parity.errors import UsageError
from parity.report.document import Report
from parity.report.merge import merge


@pytest.fixture
def shard(tmp_path, make_result):
    def save(index, seed=0, selection=7, finished=True, repro=None):
        folder = tmp_path / f"shard {index}"
        environment = {"settings": {"shard": [index, 2], "seed": seed}, "selection": selection}
        Report(environment, [make_result("fail", name=f"op{index}", repro=repro)], finished).save(folder)
        return folder

    return save


@pytest.mark.parametrize(
    ("second", "message"),
    [({"seed": 1}, "seed is 0"), ({"selection": 8}, "selected tests"), ({"finished": False}, "cut short")],
)
def test_shards_of_different_or_unfinished_runs_are_refused(shard, tmp_path, second, message):
    with pytest.raises(UsageError, match=message):
        merge([shard(1), shard(2, **second)], tmp_path)


def test_a_shard_given_twice_is_refused(shard, tmp_path):
    with pytest.raises(UsageError, match="2/2 is given twice"):
        merge([shard(1), shard(2), shard(2)], tmp_path)


def test_reproducers_of_one_name_are_both_kept(shard, tmp_path):
    folders = [shard(index, repro="repro/a.py") for index in (1, 2)]
    for folder in folders:
        (folder / "repro").mkdir()
        (folder / "repro/a.py").write_text(folder.name)
    report = merge(folders, tmp_path / "all")
    assert [(tmp_path / "all" / result.repro).read_text() for result in report.results] == ["shard 1", "shard 2"]
