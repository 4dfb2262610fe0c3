"""What Paddle's CUDA kernels refuse on some cards. This is read from their source, and has not run on a card."""

from __future__ import annotations

import re
from typing import Callable

# The words of each refusal, and the compute capabilities that the source accepts. 8.6 is written as 86.
_NEEDS: dict[str, Callable[[int], bool]] = {
    r"`is_sm8x \|\| is_sm90\w*` check failed|FlashAttention 2 is unsupported": lambda sm: sm >= 80,
    r"`is_sm80 \|\| is_sm90\w*` check failed": lambda sm: sm == 80 or sm >= 90,  # its gradient, above a width of 192
    r"FlashAttention-3 only supports Hopper|FlashAttention 3 is unsupported": lambda sm: sm == 90,
    r"bf16 gemm requires GPU compute capability|Groupwise mode is not supported on SM": lambda sm: sm >= 80,
    r"\(External\).*/fp8_gemm_with_cublasLt/|Unable to find suitable cuBLAS.*/fp8_gemm_with": lambda sm: sm >= 89,
}
# The quantized kernels list what they accept, and the lists grow with each version of Paddle.
_LISTS = re.compile(r"(?:arch only support|grad only support arch =|weight_quantize only support SM)([\d ,/or]+)")


def is_beyond(capability: int, message: str) -> bool:
    """Whether an exception with this message is how Paddle refuses a card of this compute capability."""
    if listed := _LISTS.search(message):
        return str(capability) not in re.findall(r"\d+", listed[1])
    return any(re.search(words, message, re.DOTALL) and not accepts(capability) for words, accepts in _NEEDS.items())
