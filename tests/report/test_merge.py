import pytest

from parity.errors import UsageError
from parity.report.document import Report
from parity.report.merge import merge


@pytest.fixture
def shard(tmp_path, make_result):
    def save(index, seed=0, selection=7, finished=True):
        folder = tmp_path / f"shard {index}"
        environment = {"settings": {"shard": [index, 2], "seed": seed}, "selection": selection}
        Report(
            environment,
            [
                make_result(
                    "fail",
                    name=f"op{index}",
                    repro=f"repro/../{index}.py",
                    details={"diagnosis": {"script": f"# {index}"}},
                )
            ],
            finished,
        ).save(folder)
        return folder

    return save


@pytest.mark.parametrize(
    ("second", "message"),
    [({"seed": 1}, "seed is 0"), ({"selection": 8}, "selected tests"), ({"finished": False}, "cut short")],
)
def test_shards_of_different_or_unfinished_runs_are_refused(shard, second, message):
    with pytest.raises(UsageError, match=message):
        merge([shard(1), shard(2, **second)])


def test_a_shard_given_twice_is_refused(shard):
    with pytest.raises(UsageError, match="2/2 is given twice"):
        merge([shard(1), shard(2), shard(2)])


def test_the_merged_report_has_every_reproducer_and_none_outside_its_folder(shard, tmp_path):
    merge([shard(1), shard(2)]).save(tmp_path / "all")
    scripts = {str(file.relative_to(tmp_path / "all")): file.read_text() for file in (tmp_path / "all").rglob("*.py")}
    assert scripts == {"repro/1.py": "# 1", "repro/2.py": "# 2"}
