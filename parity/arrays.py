"""Named arrays in files: safetensors, and NumPy's .npy and .npz. Nothing is ever unpickled."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from parity.errors import UsageError
from parity.judge.formats import numpy_dtype

SUFFIXES = (".safetensors", ".npz", ".npy")
_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def encode(arrays: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def decode(data: bytes) -> dict[str, np.ndarray]:
    """safetensors' own NumPy reader does not know bfloat16."""
    arrays = {}
    for name, tensor in safetensors.deserialize(data):
        dtype = re.sub(r"^[A-Z]+", lambda kind: _KINDS.get(kind[0], kind[0]), tensor["dtype"])
        flat = np.frombuffer(tensor["data"], numpy_dtype(_FLOAT8.get(tensor["dtype"], dtype)))
        arrays[name] = flat.reshape(tensor["shape"])
    return dict(sorted(arrays.items()))


def read(file: Path) -> dict[str, np.ndarray]:
    """The arrays of a user's file, by name. That of an .npy file is named as the file is."""
    suffix = file.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"cannot read {file}: arrays come in {', '.join(SUFFIXES)} files")
    try:
        if suffix == ".safetensors":
            arrays = decode(file.read_bytes())
        else:
            with file.open("rb") as stream:
                loaded = np.load(stream, allow_pickle=False)
                arrays = {file.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return {name: _native(np.asarray(array)) for name, array in arrays.items()}
    except (
        OSError,
        ValueError,
        TypeError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        why = "it is damaged or holds a pickle, which is never loaded" if "pickle" in str(error) else error
        raise UsageError(f"cannot read {file}: {why}") from None


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype.itemsize == 2 and array.dtype.kind in "uV":  # how Paddle and NumPy save bfloat16
        return array.view(numpy_dtype("bfloat16"))
    if array.dtype.kind not in "biufc":
        raise ValueError(f"an array of dtype {array.dtype} holds no numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
