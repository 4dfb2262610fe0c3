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
_FIND = "import importlib.util as util; print(util.find_spec('paddle').origin)"


@dataclass(frozen=True)
class Installation:
    root: Path
    version: str

    @property
    def has_plugins(self) -> bool:
        return os.path.isdir(os.environ.get("CUSTOM_DEVICE_ROOT") or self.root.with_name("paddle_custom_device"))


@functools.cache
def locate(python: str | None) -> Installation:
    """The Paddle of that interpreter; of the host's for None."""
    if python is None:
        spec = importlib.util.find_spec("paddle")
        origin = spec.origin if spec else None
    else:
        origin = subprocess.run([python, "-c", _FIND], capture_output=True, text=True).stdout.strip()
    if not origin:
        raise Unavailable(NOT_INSTALLED if python is None else f"{python} has no Paddle")
    root = Path(origin).parent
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
