"""Messages between the host and a worker: JSON, followed by the raw bytes of its arrays.

Pickle would tie the two interpreters' Python and NumPy versions together. bfloat16 travels as uint16, which is how
Paddle spells it in NumPy; each side says which dtype it wants those arrays in. A side that has no bfloat16 has no
float8 either, and holds that as bytes in a field with the format's name.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import math
import struct
from typing import Any, Callable, Sequence, TypeVar

import numpy as np

_LENGTHS = struct.Struct("<QQ")  # of the JSON, and of the small blobs
_SMALL = 1 << 14  # bytes: such blobs travel together, as a system call costs more than copying them
_TAG = "$"
_PLAIN = {type(None), bool, int, float, str}
_JSON = json.JSONEncoder(check_circular=False, separators=(",", ":"))
_MESSAGES: dict[str, type] = {}
FLOAT8_BYTES = {name: np.dtype([(name, np.uint8)]) for name in ("float8_e4m3fn", "float8_e5m2")}
Class = TypeVar("Class", bound=type)


def message(cls: Class) -> Class:
    """Let a dataclass travel. An instance of a subclass arrives as one of this class."""
    _MESSAGES[cls.__name__] = cls
    return cls


def encode(value: Any) -> list[memoryview]:
    """The buffers to send, in order. Large contiguous arrays are not copied."""
    blobs: list[memoryview] = []
    header = _JSON.encode(_flatten(value, blobs)).encode()
    small = b"".join([blob for blob in blobs if len(blob) < _SMALL])
    head = _LENGTHS.pack(len(header), len(small)) + header + small
    return [memoryview(head), *(blob for blob in blobs if len(blob) >= _SMALL)]


def decode(fill: Callable[[memoryview], object], bfloat16: Any = np.uint16, most: float = math.inf) -> Any:
    """Read one message; `fill` fills a buffer with the next bytes. One that claims over `most` bytes is refused."""

    def read(size: int) -> bytearray:
        if size > most:
            raise ValueError("a message is shorter than it says")
        buffer = bytearray(size)
        fill(memoryview(buffer))
        return buffer

    def fill_blob(buffer: memoryview) -> memoryview:
        (small.readinto if len(buffer) < _SMALL else fill)(buffer)
        return buffer

    def revive(node: dict[str, Any]) -> Any:
        if _TAG not in node:
            return node
        tag, *parts = node[_TAG]
        if tag == "bytes":
            return bytes(fill_blob(np.empty(parts[0], np.uint8).data))
        if tag not in ("array", "scalar"):
            return _BUILDERS[tag](*parts)
        array = np.empty(parts[1], _dtype(parts[0], bfloat16))
        fill_blob(_bytes_of(array))
        return array[()] if tag == "scalar" else array

    header, blobs = map(read, _LENGTHS.unpack(read(_LENGTHS.size)))
    small = io.BytesIO(blobs)
    return json.loads(header, object_hook=revive)


def loads(data: bytes, bfloat16: Any = np.uint16) -> Any:
    """The message that these bytes hold."""
    stream = io.BytesIO(data)

    def fill(buffer: memoryview) -> None:
        if stream.readinto(buffer) < len(buffer):
            raise ValueError("a message is shorter than it says")

    return decode(fill, bfloat16, most=len(data))


_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "dict": lambda *pairs: dict(pairs),
    "slice": slice,
    "complex": complex,
    "ellipsis": lambda: ...,
    "message": lambda name, *values: _MESSAGES[name](*values),
}


def _flatten(value: Any, blobs: list[memoryview]) -> Any:
    if isinstance(value, list):
        return _flatten_all(value, blobs)
    if isinstance(value, tuple):
        return {_TAG: ["tuple", *_flatten_all(value, blobs)]}
    if layout := _layout(type(value)):  # type: ignore[arg-type]
        return {_TAG: ["message", layout[0], *_flatten_all([getattr(value, name) for name in layout[1]], blobs)]}
    if isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, str):
        array = np.asarray(value)
        name, native = _spelling(array.dtype)
        blobs.append(_bytes_of(np.ascontiguousarray(array, native)))
        return {_TAG: ["array" if isinstance(value, np.ndarray) else "scalar", name, array.shape]}
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, dict):
        if _TAG in value or not all(isinstance(key, str) for key in value):
            return {_TAG: ["dict", *(_flatten(list(pair), blobs) for pair in value.items())]}
        return {key: _flatten(item, blobs) for key, item in value.items()}
    if isinstance(value, bytes):
        blobs.append(memoryview(value))
        return {_TAG: ["bytes", len(value)]}
    if isinstance(value, slice):
        return {_TAG: ["slice", *_flatten([value.start, value.stop, value.step], blobs)]}
    if isinstance(value, complex):
        return {_TAG: ["complex", value.real, value.imag]}
    if value is ...:
        return {_TAG: ["ellipsis"]}
    raise TypeError(f"a {type(value).__name__} cannot be sent between the host and a worker")


def _flatten_all(items: Sequence[Any], blobs: list[memoryview]) -> list[Any]:
    """Most items are plain, and a call for each would take most of the time."""
    return [item if type(item) in _PLAIN else _flatten(item, blobs) for item in items] if items else []


@functools.lru_cache(maxsize=None)
def _layout(cls: type) -> tuple[str, list[str]] | None:
    """The name of the message that this class is or extends, and its fields."""
    base = next((base for base in cls.__mro__ if _MESSAGES.get(base.__name__) is base), None)
    return None if base is None else (base.__name__, [field.name for field in dataclasses.fields(base)])


@functools.lru_cache(maxsize=None)
def _spelling(dtype: np.dtype) -> tuple[str, np.dtype]:
    """The dtype's name on the wire, and the dtype in native byte order."""
    for name, as_bytes in FLOAT8_BYTES.items():
        if dtype.name == name or dtype == as_bytes:
            return name, dtype
    if dtype.name != "bfloat16" and dtype.kind not in "biufc":
        raise TypeError(f"an array of dtype {dtype} cannot be sent between the host and a worker")
    return "uint16" if dtype.name == "bfloat16" else dtype.name, dtype.newbyteorder("=")


@functools.lru_cache(maxsize=64)
def _dtype(spelling: str, bfloat16: Any) -> np.dtype:
    as_bytes = spelling in FLOAT8_BYTES and bfloat16 is np.uint16
    dtype = np.dtype(FLOAT8_BYTES[spelling] if as_bytes else bfloat16 if spelling == "uint16" else spelling)
    _spelling(dtype)  # It refuses an array of objects, whose bytes would be taken for pointers.
    return dtype


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data
