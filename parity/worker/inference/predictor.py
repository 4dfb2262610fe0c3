"""Running an export through `paddle.inference`, configured as its users do for this device."""

from __future__ import annotations

import base64
import os
import re
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np
import paddle
from paddle import inference

from parity.errors import Unsupported
from parity.protocol.devices import Placement
from parity.protocol.inference import Export, Optimised, Predicted
from parity.vocabulary import card_of
from parity.worker import device, log, placement
from parity.worker.missing import missing_kernel

_PASS = re.compile(r"--- Running (?:PIR|IR) pass \[(\w+)\]|--- +(?:detected|fused|Found) \[?([1-9]\d*)")
_LOWERED = "IR after lowering"
_MOST_SPELLED = 2000  # elements of an input, in a reproducer
_PRECISIONS = {"float32": "Float32", "float16": "Half", "bfloat16": "Bfloat16"}


def predict(
    export: Export, precision: str, calls: list[dict], optimise: bool, added: Sequence[str], deleted: Sequence[str]
) -> Iterator[Optimised | Predicted]:
    """One predictor answers all the calls, since its caches and its reused memory go wrong only from the second on."""
    config = inference.Config(export.program, export.weights or "")
    for method, *args in _settings(export, precision, optimise, added, deleted):
        owner, _, name = method.rpartition("().")
        getattr(getattr(config, owner)() if owner else config, name)(*args)
    with placement.observe():
        start = log.mark()
        predictor = _or_unsupported(inference.create_predictor, config)
        text = log.since(start)
    # Folding constants lowers small programs of its own, which run on the CPU. The model's is the last.
    lowered = Placement.from_launches(placement.launches_in(text.rpartition(_LOWERED)[2] if _LOWERED in text else ""))
    yield Optimised(_passes(text), lowered)
    for inputs in calls:
        with placement.observe(from_log=True) as seen:
            for name, array in inputs.items():
                predictor.get_input_handle(name).copy_from_cpu(np.asarray(array, order="C"))
            _or_unsupported(predictor.run)
            outputs = [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]
        yield Predicted(outputs, seen.summary())


def reproducer(export: Export, precision: str, calls: list[dict], added: Sequence[str], is_kept: bool) -> list[str]:
    """The lines of a script that makes these calls, on ones of the inputs' shapes if the values are many.

    The export goes into it unless its files are `kept`.
    """
    lines, files = ["import base64, tempfile", "import numpy as np", "from paddle import inference"], []
    for file in filter(None, [export.program, export.weights]):
        files.append(repr(file) if is_kept else f"folder + {os.sep + os.path.basename(file)!r}")
        if not is_kept:
            lines += ["folder = tempfile.mkdtemp()"] * (len(files) == 1)
            lines.append(
                f"open({files[-1]}, 'wb').write(base64.b64decode({base64.b64encode(Path(file).read_bytes())!r}))"
            )
    lines += _creating([*files, repr("")][:2], _settings(export, precision, True, added, ()))
    for inputs in calls:
        for name, array in inputs.items():
            is_small = array.size <= _MOST_SPELLED and np.isfinite(array).all()
            values = f"np.array({array.tolist()}" if is_small else f"np.ones({list(array.shape)}"
            lines.append(f"predictor.get_input_handle({name!r}).copy_from_cpu({values}, {array.dtype.name!r}))")
        lines.append("predictor.run()")
    return lines


def creating_in_folder() -> list[str]:
    """The lines of a script that make a predictor of what it has saved as `model` in its temporary `folder`."""
    export = Export("model.json" if paddle.framework.use_pir_api() else "model.pdmodel", None)
    files = [f"folder.name + '/{export.program}'", "weights if os.path.exists(weights) else ''"]
    lines = ["import os", "from paddle import inference", "weights = folder.name + '/model.pdiparams'"]
    return [*lines, *_creating(files, _settings(export, "float32", True, (), ()))]


def _creating(files: Sequence[str], settings: Iterator[tuple]) -> Iterator[str]:
    yield f"config = inference.Config({', '.join(files)})"
    for method, *args in settings:
        texts = (
            f"inference.PrecisionType.{argument.name}"
            if isinstance(argument, inference.PrecisionType)
            else repr(argument)
            for argument in args
        )
        yield f"config.{method}({', '.join(texts)})"
    yield "predictor = inference.create_predictor(config)"


def _settings(
    export: Export, precision: str, optimise: bool, added: Sequence[str], deleted: Sequence[str]
) -> Iterator[tuple]:
    """The methods of the config to call, each with its arguments."""
    own, is_legacy = device.current(), export.program.endswith(".pdmodel")
    card, mode = int(card_of(own.device)[1:] or 0), getattr(inference.PrecisionType, _PRECISIONS[precision])
    yield ("enable_mkldnn" if own.name == "onednn" else "disable_mkldnn",)  # Paddle 3 turns it on by default
    if own.type == "gpu":
        yield "enable_use_gpu", 256, card, mode
    elif own.type == "xpu":
        if precision != "float32":
            raise Unsupported(f"an XPU's predictor cannot be told to compute in {precision}; convert the export first")
        yield from (("enable_xpu",), ("set_xpu_device_id", card))
    elif own.type == "ipu":
        yield from (("enable_ipu",), ("set_ipu_config", precision == "float16"))
    elif own.type != "cpu":
        yield "enable_custom_device", own.type, card, mode
    yield "switch_ir_optim", optimise
    if is_legacy:  # the newer executor reuses memory by itself
        yield ("enable_memory_optim",)
        yield from (("pass_builder().append_pass", name) for name in added if optimise)
    elif not optimise:  # `switch_ir_optim` removes no pass from a `.json`
        yield "enable_custom_passes", [], True
    elif added:  # `delete_pass` does not reach these
        yield "enable_custom_passes", [name for name in added if name not in deleted]
    yield from (("delete_pass", name) for name in deleted)


def _passes(text: str) -> list[tuple[str, int]]:
    """The passes that ran, in order, each with the number of places in the graph that it matched."""
    passes: list = []
    for name, count in _PASS.findall(text):
        if name or passes:
            passes.append((name, 0) if name else (passes[-1][0], passes.pop()[1] + int(count)))
    return passes


def _or_unsupported(function: Any, *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        if missing := missing_kernel(error):
            raise Unsupported(f"a kernel is missing: {missing}") from error
        raise
