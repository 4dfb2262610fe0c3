"""Running the script of a generated program."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
import warnings
from typing import Any

import paddle
from paddle.jit.dy2static.utils import get_temp_dir

from parity.protocol.ops import POISON, Answer, ProgramAnswer
from parity.worker import memory, placement, programs
from parity.worker.code import import_file
from parity.worker.ops.batch import answer_to
from parity.worker.ops.tensors import to_numpy

_NUMBERS = itertools.count()


def run(script: str, poisons: bool) -> ProgramAnswer:
    """The results of the script's `run`, by name. If it `poisons` new memory, reading that shows."""
    programs.intern_positive_zero()
    os.environ["MIN_GRAPH_SIZE"] = "0"  # SOT would leave so short a program to eager mode
    name = f"program_{next(_NUMBERS)}"
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), paddle.utils.unique_name.guard(name):
        warnings.simplefilter("ignore")
        try:
            module = _imported(name, script, folder)
            with memory.poisoned(POISON, 0) if poisons else contextlib.nullcontext(), placement.observe() as seen:
                results = module.run()
            values = [None if result is None else to_numpy(result) for result in results.values()]
            return ProgramAnswer(Answer(values), list(results), seen.summary())
        except Exception as error:
            return ProgramAnswer(answer_to(error), [], placement.interrupted() or placement.Placement())
        finally:
            paddle.disable_static()
            paddle.set_grad_enabled(True)
            _forget_translations()
            del os.environ["MIN_GRAPH_SIZE"], sys.modules[name]
            shutil.rmtree(
                get_temp_dir(), ignore_errors=True
            )  # Paddle would at exit, but a worker runs no exit handlers


def _imported(name: str, script: str, folder: str) -> Any:
    """`to_static` reads a function's source, so that must lie in a file."""
    path = os.path.join(folder, f"{name}.py")
    with open(path, "w", encoding="utf-8") as file:
        file.write(script)
    return import_file(path, name)


def _forget_translations() -> None:
    """One program must not meet what another has left in Paddle's caches.

    SOT keys its own by a function's code, which two programs may share. A trace that raises leaves its parameters under
    its program's address, and the next program at that address crashes on them.
    """
    if cache := sys.modules.get("paddle.jit.sot.opcode_translator.executor.executor_cache"):
        cache.OpcodeExecutorCache().clear()
    for package in ("dy2static", "pir_dy2static"):
        if recorder := sys.modules.get(f"paddle.jit.{package}.parameter_recorder"):
            recorder._global_parameter_recorder.params_dict.clear()
            recorder._global_inplace_map.params_dict.clear()
