"""CUDA and ROCm GPUs."""

from __future__ import annotations

from parity.backends.base import Backend
from parity.protocol.devices import CINN
from parity.settings import Settings

_ARITHMETIC = (
    "batch_norm:unbiased_variance",  # Paddle leaves the running variance to cuDNN
    # The decoding kernels round the scaled query, its products with a key and a few short sums to half precision.
    # `half_partials` would cover that too, but in bfloat16 it lets a scale pass that is wrong by 40%.
    "masked_multihead_attention:half_steps",
    "block_multihead_attention:half_steps",
)


def gpu(settings: Settings) -> Backend:
    tf32 = str(int(settings.tf32))
    env = {
        "FLAGS_gemm_use_half_precision_compute_type": "0",
        "FLAGS_cublas_allow_tf32": tf32,
        "FLAGS_cudnn_allow_tf32": tf32,
        "NVIDIA_TF32_OVERRIDE": tf32,
    }
    if not settings.nondeterministic:
        env |= {"FLAGS_cudnn_deterministic": "1", "FLAGS_embedding_deterministic": "1"}
    advice = "install paddlepaddle-gpu, and check nvidia-smi and CUDA_VISIBLE_DEVICES"
    cinn = {CINN: str(int(settings.cinn))}  # it would replace the kernels under test with its own
    return Backend(
        "gpu", "gpu", settings.python, env | cinn, cinn, tf32=settings.tf32, arithmetic=_ARITHMETIC, advice=advice
    )
