import gzip

import numpy as np
import pytest

from parity.cases.workloads.lenet import workloads
from parity.errors import UsageError
from parity.settings import Settings


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


@pytest.fixture
def folder(tmp_path):
    labels = np.arange(70) % 10
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(idx(np.ones((70, 28, 28)) * labels[:, None, None]))
        )
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    return tmp_path


def lenet_data(folder):
    (entry,) = workloads(Settings(mnist=folder))
    return entry.workload.data(np.random.default_rng(0))


def test_lenet_reads_and_normalises_idx_files(folder):
    ((images, labels),) = lenet_data(folder).batches
    assert images.shape == (64, 1, 28, 28)
    np.testing.assert_allclose(images[:, :, 0, 0], (labels / 255 - 0.1307) / 0.3081)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no train-labels-idx1-ubyte"),
        (b"<html>", "is not an IDX file"),
        (idx(np.zeros(70))[:-1], "is truncated"),
        (idx(np.zeros(69)), "one digit each"),
    ],
)
def test_a_bad_file_is_named(folder, content, message):
    file = folder / "train-labels-idx1-ubyte"
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(UsageError, match=message):
        lenet_data(folder)
