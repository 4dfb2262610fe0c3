"""The export and the inputs that a user names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from parity import arrays
from parity.cases.inference import Input, random_input
from parity.errors import UsageError
from parity.judge.formats import numpy_dtype
from parity.protocol.inference import Export
from parity.vocabulary import precision_named

Spec = tuple[str, list[int], str]  # a name, a shape in which -1 is any size, and a dtype

_SUFFIXES = (".json", ".pdmodel")  # Paddle 3 prefers the first
_BATCH, _ANY_SIZE = 2, 64
_MOST_ELEMENTS = 1 << 26


def export_at(path: Path) -> Export:
    """The export with this prefix, with this file, or in this folder. Raises `UsageError` unless there is just one."""
    prefix = re.sub(r"\.(json|pdmodel|pdiparams)$", "", str(path.expanduser().absolute()))
    if path.is_dir() and not any(Path(prefix + suffix).is_file() for suffix in _SUFFIXES):
        prefixes = sorted(
            {file.with_suffix("") for file in Path(prefix).iterdir() if file.suffix in (".pdmodel", ".pdiparams")}
        )
        prefixes = prefixes or sorted(file.with_suffix("") for file in Path(prefix).glob("*.json"))
        if len(prefixes) != 1:
            held = f"several, so name one: {', '.join(map(str, prefixes))}" if prefixes else "no .json or .pdmodel"
            raise UsageError(f"{path} should hold one export, and holds {held}")
        prefix = str(prefixes[0])
    suffixes = [path.suffix] if path.suffix in _SUFFIXES else _SUFFIXES
    program = next((prefix + suffix for suffix in suffixes if Path(prefix + suffix).is_file()), None)
    if program is None:
        raise UsageError(
            f"there is no export at {path}: there is no {' or '.join(prefix + suffix for suffix in suffixes)}"
        )
    weights = Path(prefix + ".pdiparams")
    return Export(program, str(weights) if weights.is_file() else None)


def inputs_named(text: str) -> Iterator[Input]:
    """The inputs that `[NAME=]FILE` or `[NAME=]SHAPE[:DTYPE]` stands for. An .npz file may hold several."""
    name, _, rest = ("", "", text) if Path(text).exists() else text.rpartition("=")
    if shape := re.fullmatch(r"\s*\[?(\d+(?:\s*[,x]\s*\d+)*)\]?\s*(?::(.*))?", rest):
        sizes = [int(size) for size in re.findall(r"\d+", shape[1])]
        yield Input(name, shape=sizes, dtype=precision_named(shape[2]) if shape[2] else "")
    elif Path(rest).suffix:
        loaded = arrays.read(Path(rest).expanduser())
        yield from (Input(name if name and len(loaded) == 1 else f"?{key}", values) for key, values in loaded.items())
    else:
        raise UsageError(f"--input takes FILE.npy, FILE.npz or SHAPE[:DTYPE], such as 1,3,48,320, not {text!r}")


def feed_for(specs: Sequence[Spec], inputs: Sequence[Input], random: np.random.Generator) -> dict[str, np.ndarray]:
    """The model's inputs by name. A given name that starts with `?` came from a file, and need not be an input's."""
    names = [name for name, _, _ in specs]
    if inputs and len(inputs) != len(specs):
        raise UsageError(f"the model takes {len(specs)} input(s) ({', '.join(names)}), and was given {len(inputs)}")
    for misnamed in (
        operand for operand in inputs if operand.name and operand.name not in names and not operand.name.startswith("?")
    ):
        raise UsageError(f"the model has no input {misnamed.name!r}; its inputs are {', '.join(names)}")
    by_name = {operand.name.removeprefix("?"): operand for operand in inputs if operand.name.removeprefix("?") in names}
    in_order = (operand for operand in inputs if operand not in by_name.values())
    return {spec[0]: _fitted(spec, by_name.get(spec[0]) or next(in_order, None), random) for spec in specs}


def drawn(given: Input, dtype: str, random: np.random.Generator) -> np.ndarray:
    """The input's own values, or random ones of its shape. `dtype` is used if it names none."""
    if given.values is not None:
        return given.values
    if (size := np.prod(given.shape, dtype=float)) > _MOST_ELEMENTS:
        raise UsageError(f"an input of {size:,.0f} elements is past the limit of {_MOST_ELEMENTS:,}")
    dtype = given.dtype or dtype
    return np.asarray(random_input(given.shape, dtype, random), numpy_dtype(dtype))


def _fitted(spec: Spec, given: Input | None, random: np.random.Generator) -> np.ndarray:
    name, shape, dtype = spec
    free = [(_ANY_SIZE if axis else _BATCH) if size < 0 else size for axis, size in enumerate(shape)]
    values = drawn(given or Input(shape=free), dtype, random)
    if values.ndim != len(shape) or any(0 <= size != own for size, own in zip(shape, values.shape, strict=True)):
        raise UsageError(
            f"the input {name} has the shape {shape}, where -1 is any size; {list(values.shape)} does not fit"
        )
    if ("float" in values.dtype.name) != ("float" in dtype) or values.dtype.kind == "c":
        raise UsageError(f"the input {name} is {dtype}, and was given {values.dtype.name}")
    return values.astype(numpy_dtype(dtype))


def at_other_sizes(specs: Sequence[Spec], feed: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """Yields the feed with one more row and half the width, and then with each change alone."""

    def resized(values: np.ndarray, shape: list[int], batch: bool, width: bool) -> np.ndarray:
        free = [axis for axis, size in enumerate(shape) if size < 0 and values.shape[axis]]
        if batch and 0 in free:
            values = np.concatenate([values[::-1], values[:1]])
        if width and free and free[-1]:
            values = values.take(range(-(-values.shape[free[-1]] // 2)), free[-1])
        return values

    for change in ((True, True), (True, False), (False, True)):
        other = {name: resized(feed[name], shape, *change) for name, shape, _ in specs}
        if any(other[name].shape != feed[name].shape for name in feed):
            yield other
