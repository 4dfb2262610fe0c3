"""A stock NVIDIA card passes, as far as the source of Paddle and of FlashAttention can show that."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.gpu import gpu
from parity.backends.sim.backend import sim
from parity.calls.judge import judge
from parity.calls.record import Call
from parity.calls.summary import Summary
from parity.calls.truth import expect
from parity.cases.generators import samples
from parity.cases.ops import catalogue, decoding, quantization
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.errors import Unsupported
from parity.judge.arithmetic import Arithmetic, working
from parity.judge.formats import numpy_dtype
from parity.judge.tracked import Tracked
from parity.judge.tracked.array import RULES, derive, plain
from parity.judge.tracked.sums import _var
from parity.known.entries import paddle_bugs
from parity.known.excuse import Excuses
from parity.protocol.ops import Answer
from parity.result import Subject
from parity.runner import discovery
from parity.settings import Settings
from parity.verdict.decide import decide
from parity.vocabulary import HALVES
from parity.worker.capability import is_beyond

GPU = gpu(Settings())
ON_CUDA = str(Path(__file__).with_name("on_cuda.py"))
LANES = 8  # the elements of half precision in 16 bytes
T4, A100, RTX_3090, RTX_4090, H100, RTX_5090 = CARDS = 75, 80, 86, 89, 90, 120


def subject(op, dtype, backend="gpu", variant=""):
    return Subject(op.name, "op", variant, backend, "eager", dtype, "3.3.1")


def smoke(op, dtype, variant=""):
    """The samples that the smoke level puts to a GPU."""
    excuses = Excuses(subject(op, dtype, variant=variant), paddle_bugs())
    return [sample for sample in samples(op, dtype, "smoke", 0, bool(variant)) if not excuses.why_withheld(sample.name)]


def verdicts(name, dtype, patch=None, variant="", overwrite=lambda sample, values: None):
    """On a GPU and on a vendor's device, of a kernel that computes as the definition does under `patch`."""
    op, answers = catalogue()[name], {}
    for sample in smoke(op, dtype, variant):
        with patch or nullcontext(), np.errstate(all="ignore"):
            values = [want.value.astype(numpy_dtype(want.dtype)) for want in expect(op, sample, Arithmetic())]
            overwrite(sample, values)
        answers[sample] = Answer(values)

    def verdict(backend, declarations):
        arithmetic = Arithmetic.declared(declarations, op.kernels, [dtype])
        records = (
            judge(Call(op, sample, arithmetic), expect(op, sample, arithmetic), answer)
            for sample, answer in answers.items()
        )
        return decide(subject(op, dtype, backend, variant), Summary(records).evidence(), paddle_bugs()).verdict

    return verdict("gpu", GPU.arithmetic), verdict("mydev", ())


FLASH = "(External) Error in Flash-Attention, detail information is: `{}` check failed at flash_attn.cu:629"
FLOAT8 = "\n  [Hint: …] (at /paddle/phi/kernels/fusion/fp8_gemm/fp8_gemm_with_cublasLt/cublaslt_gemm.h:245)"
REFUSED = {
    FLASH.format("is_sm8x || is_sm90_or_larger"): [T4],
    FLASH.format("is_sm80 || is_sm90_or_larger"): [T4, RTX_3090, RTX_4090],
    FLASH.format("head_size % 8 == 0"): [],
    "(Unavailable) FlashAttention-3 only supports Hopper GPUs.": [T4, A100, RTX_3090, RTX_4090, RTX_5090],
    "(InvalidArgument) cublas bf16 gemm requires GPU compute capability >= 80,but received 75": [T4],
    "(Unimplemented) Groupwise mode is not supported on SM < 8.0": [T4],
    "Currently weightonly linear grad only support arch = 80, 86, 90 or 100. ": [T4, RTX_4090, RTX_5090],
    "Currently weight_quantize only support SM70/75/80/86/89/90/92/100. but got 120 ": [RTX_5090],
    "(External) cublasLtMatmulAlgoGetHeuristicexecution error" + FLOAT8: [T4, A100, RTX_3090],
    "(InvalidArgument) FP8 gemm need k % 16 = 0, but k = 8" + FLOAT8: [],
}


@pytest.mark.parametrize(("message", "cards"), REFUSED.items())
def test_a_refusal_is_excused_only_on_the_cards_that_the_source_refuses(message, cards):
    assert [card for card in CARDS if is_beyond(card, message)] == cards


@pytest.fixture
def ask(pool):
    """Calls a function of `on_cuda.py` in a backend's worker, which is then not used again."""
    used = []

    def ask(backend, function, **arguments):
        used.append(pool.worker(backend))
        code = {"file": ON_CUDA, "name": function}
        return used[-1].call("parity.worker.code:load", code={**code, "kwargs": arguments, "call": True})

    yield ask
    for worker in used:
        worker.close()


@pytest.mark.parametrize(("card", "verdict"), [(RTX_4090, "unsupported"), (A100, "fail")])
def test_paddles_own_refusal_of_a_card_is_unsupported(pool, ask, card, verdict):
    run = {"file": ON_CUDA, "name": "weight_only_linear", "kwargs": {"arch": 89}}
    op = replace(catalogue()["nn.quant.weight_only_linear"], run=run)
    ask(sim(), "have_capability", capability=card)
    check = OpCheck(name=op.name, op=op, variant="grad", target=Target(sim(), "eager", "float16"))
    result = execute(replace(check, given=tuple(check.typical(pool.settings))), pool)
    assert result.verdict == verdict and "only support arch = 80, 86" in result.message


@pytest.mark.parametrize(("card", "has_bfloat16"), [(T4, False), (A100, True), (None, True)])
def test_bfloat16_is_checked_on_the_cards_on_which_paddle_supports_it(card, has_bfloat16):
    pool = mock.Mock(**{"facts.return_value": mock.Mock(kernels={"add": HALVES}, compute_capability=card)})
    precisions = discovery._as_registered(pool, GPU).precisions
    assert "float16" in precisions and ("bfloat16" in precisions) == has_bfloat16


def test_ops_pass_with_the_kernels_that_a_cuda_build_calls(pool, ask):
    ask(backend := cpu(pool.settings), "take_cuda_branches")
    for name, kernel in {"var": "var", "std": "std", "nansum": "nansum", "nanmean": "nansum"}.items():
        for variant in ("", "grad"):
            check = OpCheck(
                name=name, op=catalogue()[name], variant=variant, target=Target(backend, "eager", "float32")
            )
            result = execute(replace(check, given=tuple(check.typical(pool.settings)), repeats=1), pool)
            assert result.verdict == "pass", result.describe()
            assert kernel + "_grad" * bool(variant) in result.placement.device


def test_a_cuda_build_exports_a_product_and_a_sum_for_the_passes_to_fuse(pool, ask, tmp_path):
    ask(backend := cpu(pool.settings), "take_cuda_branches")
    program = ask(backend, "exported", model="matmul_bias", prefix=str(tmp_path / "model"))
    assert "matmul" in program and "linear_v2" not in program


def test_an_xpus_predictor_has_no_half_precision(pool, ask):
    assert "enable_xpu" in ask(cpu(pool.settings), "xpu_settings", precision="float32")
    with pytest.raises(Unsupported, match="cannot be told to compute in float16"):
        ask(cpu(pool.settings), "xpu_settings", precision="float16")


# Steps of the kernels in NumPy, with the roundings and the indices that their source has


def decoding_attention(q, k, v, seen=True, mask=None):
    """`qk_dot_` in `mmha_util.cu.h`, and the sum of the threads' partial outputs in `block_attn.h`."""
    half = working().storage.round
    q, k, v = (np.swapaxes(np.repeat(plain(operand), q.shape[2] // operand.shape[2], 2), 1, 2) for operand in (q, k, v))
    scaled, lanes = half(q * half(np.float64(q.shape[3] ** -0.5))), 0
    for start in range(0, q.shape[3], LANES):
        lanes = half(lanes + scaled[:, :, :, None, start : start + LANES] * k[:, :, None, :, start : start + LANES])
    scores = np.where(seen, lanes.sum(-1) + (0 if mask is None else plain(mask)), -np.inf)
    weights = np.where(seen, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    weights /= weights.sum(-1, keepdims=True) + 1e-6
    partials = [weights[..., first::16] @ v[:, :, first::16] for first in range(16)]
    while middle := len(partials) // 2:  # one of each two passes through shared memory
        partials = [kept + half(sent) for kept, sent in zip(partials[:middle], partials[middle:], strict=True)]
    return Tracked(np.swapaxes(partials[0], 1, 2))


def variance_in_one_pass(x, axis=None, keepdims=False):
    """`LayerNormForward` in `layer_norm_impl.cu.h`. The gradient kernel is handed this variance."""
    values = np.float32(x.value)
    mean, squares = (power.mean(axis, keepdims=keepdims) for power in (values, values * values))
    true = _var(x, axis, keepdims=keepdims)
    return derive(np.float64(np.maximum(squares - mean * mean, 0)), true.error, [(true, lambda g: g)])


def fast_log2(sample, values):
    """CUDA documents an absolute error of 2⁻²² for `__log2f` between 0.5 and 2."""
    x = sample.arrays[0].data
    values[0] += np.float32(2.0**-22) * ((x >= 0.5) & (x <= 2))


def as_split_kernel_reads(weight):
    """`SplitKernel` in `llm_int8_matmul_kernel_impl.h` takes the plain codes for those of `weight_only_int8`."""
    row, column = np.indices(weight.shape)
    shuffled = column // 16 * 16 + column % 8 * 2 + column % 16 // 8
    place = row // 2 * 2 * weight.shape[1] + row % 2 * 64 + shuffled // 64 * 128 + shuffled % 64
    return weight.ravel()[place] ^ np.int8(-128)


def quantize_by_column(sample, values):
    """`per_channel_quant_gpu` knows no groups, and stores one `float4` for each 8 scales."""
    x, algo = np.float32(sample.arrays[0].data), sample.kwargs.get("algo", "int8")
    limit, reach = quantization.largest_code(algo), np.abs(x).max(0)
    codes = np.int8(np.nan_to_num(np.rint(x / reach * limit)))
    values[0] = (codes[::2] & 15 | codes[1::2] << 4 if limit == 7 else codes).reshape(values[0].shape)
    values[1][...] = np.nan
    values[1].reshape(-1)[: len(reach)] = reach / limit
    values[1].reshape(-1, 8)[:, 16 // values[1].itemsize :] = np.nan


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["masked_multihead_attention", "block_multihead_attention"])
def test_decoding_in_half_precision_is_declared_for_a_gpu_alone(name, dtype):
    assert verdicts(name, dtype, mock.patch.object(decoding, "attend", decoding_attention)) == ("pass", "fail")


@pytest.mark.parametrize("dtype", HALVES)
def test_a_wrong_scale_in_decoding_still_fails_on_a_gpu(dtype):
    def attend(q, *others):
        return decoding_attention(q * 1.125, *others)

    assert verdicts("masked_multihead_attention", dtype, mock.patch.object(decoding, "attend", attend))[0] == "fail"


@pytest.mark.parametrize(
    ("name", "dtype", "variant"),
    [
        *((name, "float32", variant) for name in ("layer_norm", "group_norm") for variant in ("", "grad")),
        *((name, dtype, "") for name in ("layer_norm", "group_norm") for dtype in HALVES),
        ("fused_layer_norm", "float32", ""),
        *(("fused_bias_dropout_residual_layer_norm", "float32", variant) for variant in ("", "grad")),
    ],
)
def test_the_variance_in_one_pass_is_listed(name, dtype, variant):
    assert verdicts(name, dtype, mock.patch.dict(RULES, var=variance_in_one_pass), variant) == ("known", "fail")


def test_the_fast_logarithm_is_listed():
    assert verdicts("log2", "float32", overwrite=fast_log2) == ("known", "fail")


@pytest.mark.parametrize("dtype", HALVES)
def test_the_weights_that_outliers_meet_are_listed(dtype):
    right = quantization.weight_only_linear

    def of_outliers(x, weight, *others):
        return right(x, as_split_kernel_reads(weight), *others)

    patch = mock.patch.object(quantization, "weight_only_linear", of_outliers)
    assert verdicts("nn.quant.llm_int8_linear", dtype, patch) == ("known", "fail")


@pytest.mark.parametrize("dtype", HALVES)
def test_the_scales_that_the_quantizer_leaves_unwritten_are_listed(dtype):
    assert verdicts("nn.quant.weight_quantize", dtype, overwrite=quantize_by_column) == ("known", "fail")


def dequantizer_covers_its_outputs(scale, algo):
    """`WeightDequantize` launches a block for each 32 outputs, or 64 in int4, and counts them along the first axis."""
    per_tile = 64 if algo.endswith("4") else 32
    return len(scale) // per_tile * per_tile == scale.shape[-1]


def round_trip_is_covered(x, algo="int8", group_size=-1):
    return dequantizer_covers_its_outputs(x[0] if group_size < 0 else x[::group_size], algo)


CONDITIONS = {
    ("flash_attention.masked", ""): lambda q, k, v, mask: mask.shape[2] == q.shape[1],
    ("flash_attention.masked", "grad"): lambda q, k, v, mask: mask.shape[2] == q.shape[1],
    ("nn.quant.weight_dequantize", ""): lambda x, scale, algo="int8", **_: dequantizer_covers_its_outputs(scale, algo),
    ("nn.quant.weight_dequantize.round_trip", ""): round_trip_is_covered,
    ("nn.quant.weight_only_linear", "grad"): lambda *_, weight_scale, weight_dtype="int8", **__: (
        dequantizer_covers_its_outputs(weight_scale, weight_dtype)
    ),
    ("incubate.nn.functional.fused_act_dequant", ""): lambda x, scales: x.shape[1] % 16 == 0,
    ("incubate.nn.functional.moe_combine_no_weight", ""): lambda x, weights, places, **_: places.shape[1] % 2 == 0,
}


@pytest.mark.parametrize(("name", "variant"), CONDITIONS)
def test_a_gpu_is_given_just_the_calls_that_keep_its_kernel_in_bounds_and_aligned(name, variant):
    op, is_safe = catalogue()[name], CONDITIONS[name, variant]
    given = {sample.name for sample in smoke(op, "bfloat16", variant)}
    assert "typical" in given
    for sample in samples(op, "bfloat16", "smoke", 0, bool(variant)):
        args, kwargs = sample.arguments(lambda array: array.data)
        assert is_safe(*args, **kwargs) == (sample.name in given), sample.name


@pytest.mark.parametrize(
    ("name", "sample", "version_3"),
    [
        ("flash_attention", "more-keys/causal=True", "flash_attention.v3"),
        ("flash_attention", "fewer-keys/causal=True", "flash_attention.v3"),
        ("flash_attn_unpadded", "keys=other,causal=True", "flash_attention_v3_varlen"),
    ],
)
def test_a_device_may_declare_the_causal_diagonal_of_version_3(name, sample, version_3):
    op = catalogue()[name]
    (drawn,) = samples(op, "float32", named=sample)
    scaled = drawn if name == "flash_attention" else replace(drawn, kwargs={**drawn.kwargs, "softmax_scale": 0.1})
    answer = Answer([np.float32(expect(catalogue()[version_3], scaled, Arithmetic())[0].value)])
    for declared in (False, True):
        arithmetic = Arithmetic.declared(["flash_attn*:causal_at_last_key"] * declared, op.kernels)
        assert bool(judge(Call(op, drawn, arithmetic), expect(op, drawn, arithmetic), answer).mismatches) != declared
