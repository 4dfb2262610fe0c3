"""A pytest plugin that keeps only the checks whose ids are in the file that `CHOSEN` names."""

import os
from pathlib import Path


def pytest_collection_modifyitems(items):
    chosen = set(Path(os.environ["CHOSEN"]).read_text().split())
    items[:] = [item for item in items if item.name.partition("[")[2][:-1] in chosen]
