"""Finding an interpreter's Paddle without importing it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from parity.errors import Unavailable

NOT_INSTALLED = 'Paddle is not installed; `pip install "paddle-parity[cpu]"` adds its CPU build'
_TOO_OLD = (
    "the Paddle in {root} is older than 2.6: it has paddle.fluid and no paddle.base, which workers need. Build the "
    "tag v2.6.2 or a later one from source, on Python 3.8 or later; for an IPU, with -DWITH_IPU=ON and the Poplar SDK"
)
_FIND = "import importlib.util as util; print(util.find_spec('paddle').origin)"


@dataclass(frozen=True)
class Installation:
    root: Path
    version: str

    @property
    def takes_plugins(self) -> bool:
        """The published GPU and XPU wheels are built without support for them."""
        return not any(any(self.root.parent.glob(f"paddlepaddle_{build}-*.dist-info")) for build in ("gpu", "xpu"))

    @property
    def has_plugins(self) -> bool:
        return os.path.isdir(os.environ.get("CUSTOM_DEVICE_ROOT") or self.root.with_name("paddle_custom_device"))


@functools.cache
def locate(python: str | None) -> Installation:
    """The Paddle of that interpreter, or of the host's for None. Raises `Unavailable` if it is absent or too old."""
    if python is None:
        spec = importlib.util.find_spec("paddle")
        origin = spec.origin if spec else None
    else:
        origin = subprocess.run([python, "-c", _FIND], capture_output=True, text=True).stdout.strip()
    if not origin:
        raise Unavailable(NOT_INSTALLED if python is None else f"{python} has no Paddle")
    root = Path(origin).parent
    if (root / "fluid").is_dir() and not (root / "base").is_dir():
        raise Unavailable(_TOO_OLD.format(root=root))
    try:
        version = re.findall(r"full_version\s*=\s*['\"](.+?)['\"]", (root / "version" / "__init__.py").read_text())[0]
    except (OSError, IndexError):
        raise Unavailable(f"the Paddle in {root} does not state its version") from None
    return Installation(root, version)


def may_have_hardware() -> bool:
    """False only if the host's Paddle is the plain CPU wheel, with no plug-in."""
    try:
        paddle = locate(None)
    except Unavailable:
        return True
    return paddle.has_plugins or not any(paddle.root.parent.glob("paddlepaddle-[1-9]*.dist-info"))
