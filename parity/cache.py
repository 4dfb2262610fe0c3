"""Where the things that are slow to make, and safe to delete, are kept."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """`PARITY_CACHE_DIR`, or the user's cache folder."""
    return Path(os.environ.get("PARITY_CACHE_DIR") or platformdirs.user_cache_dir("paddle-parity")).absolute()
