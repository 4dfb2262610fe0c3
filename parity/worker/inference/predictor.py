"""Running an export through `paddle.inference`, configured as its users do for this device."""

from __future__ import annotations

import re
from typing import Any, Iterator, Sequence

import numpy as np
from paddle import inference

from parity.errors import Unsupported
from parity.protocol import Export, Optimised, Placement, Predicted
from parity.vocabulary import card_of
from parity.worker import device, log, placement
from parity.worker.missing import missing_kernel

_PASS = re.compile(r"--- Running (?:PIR|IR) pass \[(\w+)\]|--- +(?:detected|fused|Found) \[?([1-9]\d*)")
_LOWERED = "IR after lowering"
_PRECISIONS = {"float32": "Float32", "float16": "Half", "bfloat16": "Bfloat16"}


def predict(
    export: Export, precision: str, calls: list[dict], optimise: bool, added: Sequence[str], deleted: Sequence[str]
) -> Iterator[Optimised | Predicted]:
    """One predictor answers all the calls, since its caches and its reused memory go wrong only from the second on."""
    config = _configured(export, precision)
    config.switch_ir_optim(optimise)
    if optimise and export.program.endswith(".pdmodel"):
        for name in added:
            config.pass_builder().append_pass(name)
    elif optimise and added:  # `delete_pass` does not reach these
        config.enable_custom_passes([name for name in added if name not in deleted])
    for name in deleted:
        config.delete_pass(name)
    with placement.observe():
        start = log.mark()
        predictor = _or_unsupported(inference.create_predictor, config)
        text = log.since(start)
    # Folding constants lowers small programs of its own, which run on the CPU. The model's is the last.
    lowered = Placement.of(placement.launches_in(text.rpartition(_LOWERED)[2] if _LOWERED in text else ""))
    yield Optimised(_passes(text), lowered)
    for inputs in calls:
        with placement.observe(from_log=True) as seen:
            for name, array in inputs.items():
                predictor.get_input_handle(name).copy_from_cpu(np.asarray(array, order="C"))
            _or_unsupported(predictor.run)
            outputs = [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]
        yield Predicted(outputs, seen.summary())


def _configured(export: Export, precision: str) -> Any:
    config, own = inference.Config(export.program, export.weights or ""), device.current()
    card, mode = int(card_of(own.device)[1:] or 0), getattr(inference.PrecisionType, _PRECISIONS[precision])
    config.enable_mkldnn() if own.name == "onednn" else config.disable_mkldnn()  # Paddle 3 turns it on by default
    if own.type == "gpu":
        config.enable_use_gpu(256, card, mode)
    elif own.type == "xpu":
        config.enable_xpu()
        config.set_xpu_device_id(card)
    elif own.type == "ipu":
        config.enable_ipu()
        config.set_ipu_config(precision == "float16")
    elif own.type != "cpu":
        config.enable_custom_device(own.type, card, mode)
    if export.program.endswith(".pdmodel"):  # the newer executor reuses memory by itself
        config.enable_memory_optim()
    return config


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
