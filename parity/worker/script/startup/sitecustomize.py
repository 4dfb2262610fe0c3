"""Python imports this as it starts, since `parity watch` puts this folder first on `PYTHONPATH`.

It does nothing until Paddle is imported, and takes nothing else from the host's environment.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _OnImportOfPaddle:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "paddle":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _start(lambda: run(module))
        return spec


def _start(import_paddle: Any) -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _OnImportOfPaddle)]
    package = os.path.abspath(os.path.join(_HERE, "..", "..", "..", "__init__.py"))
    if "parity" not in sys.modules:
        _load(importlib.util.spec_from_file_location("parity", package))
    from parity.worker.script.start import start

    start(import_paddle)


def _load(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
sys.meta_path.insert(0, _OnImportOfPaddle())
# The interpreter may have a module of this name, which this one hides.
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden:
    _load(_hidden)
