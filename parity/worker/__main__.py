"""A worker's entry point, run by path in an interpreter that may have nothing of ours installed."""

from __future__ import annotations

import importlib.util
import os
import sys


def _import_parity_alone() -> None:
    """Putting the package's parent on the path would bring the host's NumPy and Paddle along."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    spec = importlib.util.spec_from_file_location("parity", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec and spec.loader
    sys.modules["parity"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "__main__":
    _import_parity_alone()
    from parity.worker.serve import main

    main()
