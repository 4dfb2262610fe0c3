import re
import tracemalloc
from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.backends.cpu import cpu
from parity.backends.sim.backend import sim
from parity.cases.calls.syntax import Line
from parity.checks.base import execute
from parity.checks.call_lists import Calls, plan_calls
from parity.checks.selection import Selection
from parity.settings import Settings

X = 'Tensor([4, 6],"float32")'
FUSED = "incubate.nn.functional"


def results(pool, text, backend=None):
    line, target = Line(7, text), Target(backend or sim(pool.settings, faults=""), "eager", "float32")
    return [
        execute(check, pool)
        for check in Calls(api=line.api, lines=[line], target=target, variants=["", "grad"]).checks()
    ]


@pytest.mark.parametrize(
    "text",
    [
        'paddle.concat(list[Tensor([1, 3],"float32"),Tensor([1, 4],"float32"),], axis=-1, )',
        'paddle.Tensor.__mul__(Tensor([11, 35],"bfloat16"), Tensor([11, 1],"float32"), )',
        f'paddle.nn.functional.linear(x={X}, weight=Tensor([6, 5],"float32"), bias=None, name="fc", )',
        f"paddle.nn.functional.softmax({X}, 0, None, None, )",
        f'paddle.nn.functional.cross_entropy({X}, Tensor([4],"int64"), )',
        'paddle.nn.functional.embedding(Tensor([2, 70],"int64"), weight=Tensor([3, 8],"float16"), )',
        f'paddle.gather_nd({X}, Tensor([30, 2],"int32"), )',
        f'paddle.put_along_axis({X}, Tensor([4, 6],"int64"), {X}, axis=1, )',
        f'paddle.Tensor.__getitem__({X}, tuple(Ellipsis,Tensor([40],"int64"),), )',
        f'paddle.Tensor.__setitem__({X}, Tensor([4],"bool"), Tensor([3, 6],"float32"), )',
        f'paddle.reshape({X}, list[Tensor([],"int64"),3,], )',
        f'paddle.index_put({X}, tuple(Tensor([20],"int64"),Tensor([20],"int64"),), Tensor([20],"float32"), )',
        'paddle.nn.functional.max_unpool2d(Tensor([1, 2, 2, 2],"float32"), Tensor([1, 2, 2, 2],"int32"), 2, )',
        "paddle.nn.functional.scaled_dot_product_attention("
        + 'Tensor([1, 5, 2, 8],"float16"), ' * 3
        + "dropout_p=0.0, training=False, )",
        f"paddle.Tensor.lerp(x={X}, y={X}, weight=0.2, )",
        'paddle.linalg.cholesky(Tensor([4, 4],"float32"), )',
    ],
    ids=lambda text: text.partition("(")[0],
)
def test_a_call_is_judged_by_its_definition_however_it_is_spelt(pool, text):
    assert [(result.verdict, result.details["truth"]) for result in results(pool, text)] == [
        ("pass", "the definition")
    ] * 2


@pytest.mark.parametrize(
    "text",
    [
        'paddle.Tensor.__rmatmul__(Tensor([3, 3],"float32"), Tensor([3, 3],"float32"), )',
        f'paddle.nn.functional.cross_entropy({X}, Tensor([4, 1],"int64"), )',
        'paddle.nn.functional.conv2d(Tensor([2, 4, 9, 9],"float16"), Tensor([6, 4, 3, 3],"float16"), '
        'Tensor([6],"float16"), 1, list[list[0,0,],list[0,0,],list[1,2,],list[0,1,],], )',
    ],
    ids=lambda text: text.partition("(")[0],
)
def test_the_cpu_stands_in_where_no_definition_takes_the_arguments(pool, text):
    assert [(result.verdict, result.details["truth"]) for result in results(pool, text)] == [
        ("pass", "the CPU in float64")
    ] * 2


def test_no_element_is_a_rounding_of_the_number_that_it_is_compared_with(pool):
    (found,) = results(pool, 'paddle.Tensor.__gt__(Tensor([100000],"float16"), 0.3, )')
    assert found.verdict == "pass"


def test_the_cpu_does_not_pass_by_agreeing_with_itself(pool):
    text = 'paddle.Tensor.__rmatmul__(Tensor([3, 3],"float64"), Tensor([3, 3],"float64"), )'
    assert {result.verdict for result in results(pool, text, cpu(pool.settings))} == {"inconclusive"}


@pytest.mark.parametrize("api", ["matmul", "Tensor.__rmatmul__"])
def test_a_fault_at_a_listed_size_fails_by_either_truth(pool, api):
    faulty = sim(pool.settings, faults="matmul:scale,factor=1.001,above=500")
    small, large = (f'paddle.{api}(Tensor([{n}, {n}],"float32"), Tensor([{n}, {n}],"float32"), )' for n in (5, 30))
    assert results(pool, small, faulty)[0].verdict == "pass"
    found = results(pool, large, faulty)[0]
    assert (found.verdict, found.kernel, found.mismatches[0].sample) == ("fail", "matmul", "line 7")


@pytest.mark.parametrize(
    ("text", "verdict", "why"),
    [
        (f"paddle.tanh({X}", "fail", "a bad line"),
        (f"torch.tanh({X})", "fail", "a bad line"),
        (f'paddle.save({X}, "saved", )', "unsupported", "so it is not called"),
        ('paddle.tanh(Tensor([100000, 100000],"float32"), )', "unsupported", "its inputs have 10,000,000,000"),
        ("paddle.zeros(list[1000000,1000000,], )", "unsupported", "its outputs have 1,000,000,000,000"),
        (f"paddle.matmul({X}, {X}, )", "unsupported", "Paddle's CPU refuses it"),
        (f'paddle.matmul({X}, Tensor([6, 2],"float16"), )', "unsupported", "only under AMP"),
        (f"paddle.take_along_axis({X}, {X}, 0, )", "unsupported", "its indices are not integers"),
        (f'paddle.scatter({X}, Tensor([9],"int64"), Tensor([9, 6],"float32"), )', "unsupported", "twice"),
    ],
)
def test_a_line_that_is_not_checked_says_why(pool, text, verdict, why):
    for found in results(pool, text):
        assert found.verdict == verdict
        assert found.message.startswith("line 7: ") and why in found.details["left_out"]


def test_a_long_list_makes_few_tests_and_options_select_from_it(tmp_path):
    lines = [
        f'paddle.{api}(Tensor([{n}],"float{bits}"), )' for n in range(300) for api, bits in [("exp", 32), ("sin", 64)]
    ]
    (tmp_path / "calls.txt").write_text("\n".join(lines))
    settings = Settings(cases=tmp_path / "calls.txt")

    def planned(**options):
        return list(plan_calls(Selection(replace(settings, **options), [cpu(settings)])))

    assert len(planned()) == 6
    assert sorted(line.number for check in planned() for line in check.lines) == list(range(1, 601))
    assert {check.api for check in planned(precisions=("float64",))} == {"sin"}
    assert {(check.name, check.variant) for check in planned(ops=("exp_grad",))[0].checks()} == {("exp", "grad")}


@pytest.mark.parametrize(
    "text",
    [
        'paddle.Tensor.__mul__(Tensor([8, 8],"float16"), Tensor([],"float32"), )',
        'paddle.Tensor.__add__(Tensor([],"float32"), Tensor([8, 8],"bfloat16"), )',
        'paddle.linalg.svd_lowrank(Tensor([9, 7],"float64"), q=3, )',
        'paddle.full(list[2,], 1.5-2j, dtype="complex64", )',
    ],
    ids=lambda text: text.partition("(")[0],
)
def test_promotion_randomness_and_complex_numbers_raise_no_alarm(pool, text):
    random = "lowrank" in text  # sim has no SVD, and the draws leave nothing to compare
    found = results(pool, text, cpu(pool.settings) if random else None)
    assert {result.verdict for result in found} == {"inconclusive" if random else "pass"}


def spelt(short):
    """`h[2,3]`, `f[…]`, `i[…]`, `l[…]` and `b[…]` stand for tensors of float16, float32, int32, int64 and int8."""
    dtypes = {"h": "float16", "f": "float32", "i": "int32", "l": "int64", "b": "int8"}
    return "paddle." + re.sub(r"\b([hfilb])(\[[\d,]*\])", lambda x: f'Tensor({x[2]},"{dtypes[x[1]]}")', short)


@pytest.fixture
def own_kernels(pool):
    if "flash_attn" not in pool.facts(sim(pool.settings, faults="")).kernels:
        pytest.skip("sim has these kernels only for the Paddle that they are written for")


OF_LANGUAGE_MODELS = {
    "flash_attn_unpadded": "nn.functional.flash_attention.flash_attn_unpadded("
    "h[17,2,8], h[20,1,8], h[20,1,8], i[4], i[4], 9, 8, 0.3, 0.0, True)",
    "flashmask_attention": "nn.functional.flashmask_attention("
    "h[1,9,2,8], h[1,9,2,8], h[1,9,2,8], startend_row_indices=i[1,1,9,2], causal=True)",
    "masked_multihead_attention": f"{FUSED}.masked_multihead_attention("
    "x=h[2,1,96], cache_kv=h[2,2,1,20,32], src_mask=h[2,1,1,20], sequence_lengths=i[2,1])",
    "block_multihead_attention": f"{FUSED}.block_multihead_attention(h[2,192], h[5,1,32,64], h[5,1,32,64], "
    f"i[2], i[2], i[2], i[2], i[2], i[3], i[3], i[2,2], {'None, ' * 14} h[2,1,1,40], 1, 32)",
    "weight_only_linear": 'nn.quant.weight_only_linear(h[3,64], b[16,64], None, h[32], "int4")',
    "fused_rms_norm_quant": f"{FUSED}.fused_rms_norm(h[2,8], h[8], None, 1e-06, 1, None, h[2,8])",
}


@pytest.mark.parametrize("kernel", OF_LANGUAGE_MODELS)
def test_a_call_that_the_cpu_cannot_make_passes_by_its_definition_and_fails_with_a_fault(pool, own_kernels, kernel):
    text, faulty = spelt(OF_LANGUAGE_MODELS[kernel]), sim(pool.settings, faults=f"{kernel}:scale,factor=1.05")
    honest, found = results(pool, text)[0], results(pool, text, faulty)[0]
    assert (honest.verdict, honest.details["truth"]) == ("pass", "the definition")
    assert (found.verdict, found.kernel) == ("fail", kernel)


@pytest.mark.parametrize(
    "short",
    [
        "sparse.tanh(f[4,5,6])",
        "sparse.nn.functional.max_pool3d(f[1,4,4,4,3], 2, stride=1)",
        "sparse.reshape(f[4,6], list[2,12,])",
        'fft.rfft2(x=f[4,6], norm="ortho")',
        "incubate.segment_max(f[9,3], i[9])",
        'geometric.send_u_recv(f[5,3], i[12], i[12], "mean", 8)',
        "vision.ops.roi_pool(f[3,2,8,8], f[5,4], i[3], tuple(2,2,))",
    ],
    ids=lambda text: text.partition("(")[0],
)
def test_structured_arguments_have_a_result_and_a_gradient_by_definition(pool, short):
    found = results(pool, spelt(short), cpu(pool.settings))
    assert [(result.verdict, result.details["truth"]) for result in found] == [("pass", "the definition")] * 2


def test_shapes_that_paddle_refuses_are_not_blamed_on_the_only_device_with_the_kernel(pool, own_kernels):
    call = FUSED + ".fused_layer_norm(h[2,8], f[8], f[8], 1e-05, residual=h[{}])"
    (found,) = results(pool, spelt(call.format("2,1,8")))
    assert found.verdict == "unsupported" and "Paddle refuses it on any device" in found.message
    raising = sim(pool.settings, faults="fused_bias_residual_layernorm:raise")
    assert results(pool, spelt(call.format("2,8")), raising)[0].verdict == "fail"


def test_a_gradient_that_paddle_lacks_for_these_attributes_is_not_asked_for(pool, own_kernels):
    forward, grad = results(
        pool, spelt("nn.quant.weight_only_linear(h[3,128], b[32,128], None, h[2,32], group_size=64)")
    )
    assert (forward.verdict, grad.verdict) == ("pass", "unsupported")
    assert "only for a scale by channel" in grad.message


def test_an_attention_is_too_large_by_its_scores(pool):
    found = results(
        pool, spelt("nn.functional.scaled_dot_product_attention(h[1,4000,1,8], h[1,4000,1,8], h[1,4000,1,8])")
    )
    assert all("attention scores have 16,000,000 elements" in result.message for result in found)


def test_a_weight_s_gradient_is_not_held_for_each_matrix_of_a_large_batch(pool):
    tracemalloc.start()
    try:
        found = results(pool, spelt("nn.functional.linear(f[1000,1,64], f[64,64], f[64])"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [(result.verdict, result.details["truth"]) for result in found] == [("pass", "the definition")] * 2
    assert peak < 1000 * 64 * 64 * 8


def test_a_gradient_that_takes_the_cpu_minutes_is_checked_on_the_device_alone(pool):
    text = spelt("max(f[20000])")
    assert [result.verdict for result in results(pool, text)] == ["pass", "pass"]
    assert [result.verdict for result in results(pool, text, cpu(pool.settings))] == ["pass", "unsupported"]


@pytest.mark.parametrize(
    "short", ["linalg.matrix_power(f[500,4,4], 3)", "nn.functional.lp_pool2d(f[1,2,4,4], math.inf, 2)"]
)
def test_the_cpu_stands_in_for_a_definition_that_would_be_too_slow_or_wrong(pool, short):
    found = results(pool, spelt(short), cpu(pool.settings))
    assert (found[1].verdict, found[1].details["truth"]) == ("pass", "the CPU in float64")


def test_a_call_may_write_to_the_tensor_that_it_is_given_for_its_result(pool):
    assert results(pool, spelt("assign(f[12], f[12])"))[0].verdict == "pass"
