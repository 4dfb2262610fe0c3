"""The filter that picks the IPU's targets, real or simulated."""

from __future__ import annotations

from typing import Any


def on_ipu(target: Any) -> bool:
    return target.backend.driver == "ipu"
