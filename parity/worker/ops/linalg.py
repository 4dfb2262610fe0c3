"""Linear algebra that takes more than one call to check."""

from __future__ import annotations

from typing import Any

import paddle


def squared_qr(x: Any) -> list:
    return [factor * factor for factor in paddle.linalg.qr(x)]


def squared_svd(x: Any) -> list:
    return [factor * factor for factor in paddle.linalg.svd(x)]


def squared_eigh(x: Any) -> list:
    return [factor * factor for factor in paddle.linalg.eigh((x + paddle.t(x)) / 2)]
