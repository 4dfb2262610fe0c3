"""28×28 digits in [0, 1], with their labels: drawn here, or read from MNIST's IDX files."""

from __future__ import annotations

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from parity.errors import UsageError

# A seven-segment display: each segment's top, left, height and width, and the digits that light it.
_SEGMENTS = {
    (0, 0, 2, 10): "02356789",
    (8, 0, 2, 10): "2345689",
    (16, 0, 2, 10): "0235689",
    (0, 0, 10, 2): "045689",
    (0, 8, 10, 2): "01234789",
    (8, 0, 10, 2): "0268",
    (8, 8, 10, 2): "013456789",
}
_UNSIGNED_BYTES = b"\0\0\x08"


def drawn(part: str, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    images, labels = np.zeros((count, 28, 28)), rng.integers(0, 10, count)
    for image, label in zip(images, labels, strict=True):
        y, x = rng.integers((3, 7), (8, 12))
        for (top, left, height, width), lit in _SEGMENTS.items():
            if str(label) in lit:
                image[y + top : y + top + height, x + left : x + left + width] = rng.uniform(0.5, 1, (height, width))
    return images, labels


def mnist(folder: Path, part: str, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """At most `count` digits of `train` or `t10k`, shuffled."""
    images, labels = (_read(file) for file in files(folder)[part])
    if images.shape[1:] != (28, 28) or labels.shape != images.shape[:1] or not labels.size or labels.max() > 9:
        raise UsageError(f"the {part} files in {folder} do not hold 28×28 images with one digit each")
    chosen = rng.permutation(len(labels))[:count]
    return images[chosen] / 255, labels[chosen].astype(np.int64)


def files(folder: Path) -> dict[str, list[Path]]:
    def find(name: str) -> Path:
        for file in (folder / name, folder / f"{name}.gz", folder / name.replace("-idx", ".idx")):
            if file.is_file():
                return file
        raise UsageError(f"--parity-mnist: there is no {name} or {name}.gz in {folder}")

    kinds = ("images-idx3-ubyte", "labels-idx1-ubyte")
    return {part: [find(f"{part}-{kind}") for kind in kinds] for part in ("train", "t10k")}


def _read(file: Path) -> np.ndarray:
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    if len(content) < 4 or not content.startswith(_UNSIGNED_BYTES):
        raise UsageError(f"{file} is not an IDX file of bytes")
    header = 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, header, 4)]
    if len(content) != header + math.prod(shape):
        raise UsageError(f"{file} is truncated or too long: its header gives the shape {shape}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
