"""The names of kinds, modes and precisions, and the spellings that people use for them."""

from __future__ import annotations

import os
import re
from typing import Mapping, Sequence

from parity.errors import unknown

PROGRAM = "program"  # a kind, and the first part of the name of each of its samples
RUNTIME, COLLECTIVE = "runtime", "collective"  # the kinds that test a plug-in's entries, and no kernel
KINDS = (RUNTIME, "op", PROGRAM, "layer", "train", "resume", "infer", COLLECTIVE)
BACKENDS = ("cpu", "onednn", "gpu", "xpu", "npu", "ipu", "sim")
BUILT_IN = ("gpu", "xpu", "ipu")  # the device types that Paddle keeps from plug-ins
WITHOUT_CARDS = ("cpu", "onednn", "ipu")  # the backends that take no `:N`
MODES = ("eager", "to_static", "sot", "static")
OP_MODES = ("eager", "to_static", "static")  # SOT leaves a single op or layer to eager mode
GRAPH_MODES = ("to_static", "static")

VARIANTS = ("", "grad", "double_grad")  # of an op check, by the order of the derivative

COPY = ".copy"  # ends the name of an op that reaches one of those in eager mode, with views switched off
CROSSED = "crossed"  # a part of the name of each sample that changes several things at once
RAW = "_raw"  # ends the name of a kernel that only the operators of the legacy IR launch

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)
AMP = ("O1", "O2", "O1-bfloat16", "O2-bfloat16")
OTHER_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "bool", "complex64", "complex128")
PRECISIONS = FLOATS + AMP + OTHER_DTYPES

_MODE_ALIASES = {"dygraph": "eager", "dynamic": "eager", "to-static": "to_static", "jit": "to_static"}
_PRECISION_ALIASES = {
    "fp32": "float32",
    "fp64": "float64",
    "fp16": "float16",
    "bf16": "bfloat16",
    "half": "float16",
    "double": "float64",
    "o0": "float32",
    **{f"{level.lower()}-{half}": level for level in ("O1", "O2") for half in ("fp16", "float16")},
    **{f"{level.lower()}-bf16": f"{level}-bfloat16" for level in ("O1", "O2")},
}


def mode_named(text: str) -> str:
    return _canonical("mode", text, MODES, _MODE_ALIASES)


def precision_named(text: str) -> str:
    return _canonical("dtype", text, PRECISIONS, _PRECISION_ALIASES)


def type_of(device: str) -> str:
    """The `TYPE` of `TYPE[:N]`."""
    return device.partition(":")[0]


def card_of(device: str) -> str:
    """The `:N` of `TYPE[:N]`, or nothing."""
    return device[len(type_of(device)) :]


def kernel_of(forward: str, variant: str) -> str:
    """The kernel that computes a variant of the op with this forward kernel."""
    return f"{forward}_{variant}" if variant else forward


def split_kernel(kernel: str) -> tuple[str, str]:
    """The forward kernel and the variant that `kernel_of` joins."""
    variant = next((variant for variant in VARIANTS[:0:-1] if kernel.endswith(f"_{variant}")), "")
    return (kernel[: -len(variant) - 1] if variant else kernel), variant


def sample_parts(name: str) -> list[str]:
    """Each thing that a sample's name says of it, or that a pattern asks of one: a style, an attribute, a layout."""
    return re.split(r"/|,(?=[*\w]+=)", name)


def abridged(names: Sequence[str], limit: int) -> str:
    """The first `limit` names, and how many more there are."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def amp_level(precision: str) -> str | None:
    """`O1` or `O2` for a mixed precision, None for a plain dtype."""
    return precision[:2] if precision in AMP else None


def compute_dtype(precision: str) -> str:
    """The dtype that the heavy kernels of a run at this precision compute in."""
    return (precision[3:] or "float16") if precision in AMP else precision


def _canonical(what: str, text: str, names: Sequence[str], aliases: Mapping[str, str]) -> str:
    spellings = {**aliases, **{name.lower(): name for name in names}}
    try:
        return spellings[text.strip().lower()]
    except KeyError:
        raise unknown(what, text, names, aliases) from None


def ipu_model_is_on() -> bool:
    """Whether Poplar's software model stands in for an IPU. Paddle reads any other value, such as 0, as false."""
    return os.environ.get("POPLAR_IPUMODEL", "").lower() in ("1", "true", "on", "y")
