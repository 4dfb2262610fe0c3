"""One check's samples, each with its truth, as JSON and the named arrays that the JSON refers to."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.calls.truth import NoAnswer
from parity.cases.samples import Array, Sample
from parity.judge.compare import Expected
from parity.protocol.ops import Answer

IN_FLOAT32 = " in float32"  # after a mode: the CPU's float32 answer to a half-precision sample


@dataclass(frozen=True)
class StoredCall:
    sample: Sample
    expected: list[Expected] | NoAnswer
    cpu: Mapping[str, Answer]  # by mode, and only where the CPU's answer is not right


# The names under which bundles have always stored these classes, and these fields of an `Answer`.
_CLASSES = {"Record": StoredCall, "Sample": Sample, "Array": Array, "Expected": Expected, "Answer": Answer}
_NAMES = {kind: name for name, kind in _CLASSES.items()}
_STORED_AS = {
    "expected": "wanted",
    "other_values": "again",
    "unsupported": "lacking",
    "unsupported_on_device": "lacking_on_device",
}
_FIELD_OF = {stored: name for name, stored in _STORED_AS.items()}
_BUILDERS: dict[str, Any] = {
    "tuple": lambda *items: items,
    "dict": lambda *pairs: dict(pairs),
    "slice": slice,
    "complex": complex,
    "float": float,
    "ellipsis": lambda: ...,
    "no answer": NoAnswer.__getitem__,
}


def pack(records: Sequence[StoredCall]) -> tuple[list[Any], dict[str, np.ndarray]]:
    arrays: dict[str, np.ndarray] = {}
    return [_packed(record, arrays) for record in records], arrays


def _packed(record: StoredCall, arrays: dict[str, np.ndarray]) -> Any:
    sample, expected = record.sample, record.expected if isinstance(record.expected, list) else []
    labelled = [(array.data, f"input {i}") for i, array in enumerate(sample.arrays)]
    labelled += [(sample.upstream.data, "upstream")] if sample.upstream else []
    labelled += [(want.value, f"{want.name}/truth") for want in expected]
    labelled += [(want.budget, f"{want.name}/budget") for want in expected if want.budget is not None]
    labels = {id(array): label for array, label in reversed(labelled)}
    others = (f"other {i}" for i in itertools.count())

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str):
            name = f"{sample.name}/{labels.get(id(value)) or next(others)}"
            is_complex = value.dtype.kind == "c"  # safetensors has no complex128
            arrays[name] = np.stack([value.real, value.imag], -1) if is_complex else np.asarray(value)
            return {"tensor": name, "is_complex": is_complex, "is_scalar": isinstance(value, np.generic)}
        if type(value) in _NAMES:
            fields = {_STORED_AS.get(name, name): plain(getattr(value, name)) for name in value.__dataclass_fields__}
            return {_NAMES[type(value)]: fields}
        if isinstance(value, list):
            return [plain(item) for item in value]
        if tagged := _tagged(value):
            return {tagged[0]: plain(tagged[1])}
        return value

    return plain(record)


def _tagged(value: Any) -> tuple[str, list[Any]] | None:
    """What JSON cannot spell, as a key of `_BUILDERS` and its arguments."""
    match value:
        case tuple():
            return "tuple", list(value)
        case dict():
            return "dict", [list(pair) for pair in value.items()]
        case slice():
            return "slice", [value.start, value.stop, value.step]
        case complex():
            return "complex", [value.real, value.imag]
        case float() if not math.isfinite(value):
            return "float", [str(value)]
        case NoAnswer():
            return "no answer", [value.name]
    return ("ellipsis", []) if value is ... else None


def unpack(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return [unpack(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        array = arrays[node["tensor"]]
        array = array.view(f"c{2 * array.itemsize}")[..., 0] if node["is_complex"] else array
        return array[()] if node["is_scalar"] else array
    ((tag, parts),) = node.items()
    if tag in _CLASSES:
        return _CLASSES[tag](**{_FIELD_OF.get(name, name): unpack(part, arrays) for name, part in parts.items()})
    return _BUILDERS[tag](*unpack(parts, arrays))
