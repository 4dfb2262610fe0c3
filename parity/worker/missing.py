"""Recognising Paddle's many ways to say that it has no kernel for a dtype or a device."""

from __future__ import annotations

import re

_NO_KERNEL = re.compile(
    r"kernel.*(is not registered|not found|fail to fallback|should not be empty|are registered in)|"
    r"does not have kernel|no kernels which are registered|kernel output args \(0\) defs|only support.* (CUDA|GPU)|"
    r"data type of .* must be|Check data type error|"
    r"(not |un)support(ed|s)? (the )?(data ?type|dtype)|(data ?type|dtype).* (not |un)support",
    re.IGNORECASE,
)


def missing_kernel(error: Exception) -> str | None:
    """The line of the error that says so, if one does."""
    return next((line.strip() for line in str(error).splitlines() if _NO_KERNEL.search(line)), None)
