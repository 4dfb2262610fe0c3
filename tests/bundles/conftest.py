import pytest

from parity.bundles.folder import write
from parity.bundles.recording import planned, record
from parity.settings import Settings

SETTINGS = Settings(ops=("relu", "tanh"), precisions=("float32", "bfloat16"), modes=("eager",))


@pytest.fixture(scope="session")
def bundle(pool, tmp_path_factory):
    checks = ((check, record(check, pool)) for check in planned(SETTINGS))
    return write(tmp_path_factory.mktemp("bundles") / "我的 bundle", SETTINGS, "3", checks)
