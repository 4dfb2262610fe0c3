"""Each kind of fault does what its name says, and each honest variant stays honest."""

import os
import re
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from parity.backends.sim.faults import CHAINS, KINDS

nan, inf = np.nan, np.inf
EPS = 2.0**-23

# fault: (function of paddle and the inputs, inputs, what the faulty kernel gives)
EXAMPLES = {
    "matmul:tf32": (lambda p, x: x @ x, [[[1 + 2**-12]]], [[1]]),
    "scale:half_inside,format=bfloat16": (lambda p, x: x * 3, [[1 + 2**-7]], [3 + 2**-5]),
    "sum@bfloat16:half_accumulator": (lambda p, x: x.astype("bfloat16").sum(), [[1] * 1024], 256),
    "cast:truncate": (lambda p, x: x.astype("float16"), [[2 - 2**-12, 1e9]], [2 - 2**-10, 65504]),
    "abs@float16:flush_subnormals": (lambda p, x: x.astype("float16").abs(), [[2**-15, 2**-14]], [0, 2**-14]),
    "abs:coarse,error=0.25": (lambda p, x: x.abs(), [[0.5]], [np.float32(0.5 + np.sin(20) / 8)]),
    "abs:bias": (lambda p, x: x.abs(), [[1]], [1 + 2**-16]),
    "exp@float16:saturate": (lambda p, x: x.astype("float16").exp(), [[12]], [65504]),
    "max:swallow_nan": (lambda p, x: x.max(), [[1, nan]], 1),
    "abs:clamp": (lambda p, x: x.abs(), [[-100, 3]], [64, 3]),
    "ceil:unsigned_zero": (lambda p, x: x.ceil().reciprocal(), [[-0.5]], [inf]),
    "add:integer_via_float": (lambda p, x, y: (x.astype("int32") + y.astype("int32")) % 2, [[2**24], [1]], [0]),
    "softmax:unstable_softmax": (lambda p, x: p.nn.functional.softmax(x, 0), [[[99, 0], [99, 0]]], [[nan, 0.5]] * 2),
    "layer_norm:unstable_variance": (
        lambda p, x: p.nn.functional.layer_norm(x, 2, epsilon=2**-10),
        [[[2**14 - 1, 2**14 + 1]]],
        [[-32, 32]],
    ),
    "multiply_grad:scale,output=dy,factor=3": (lambda p, x, y: p.stack(p.grad(x * y, [x, y])), [[2], [5]], [[5], [6]]),
    "abs:garbled;equal:garbled": (lambda p, x: x.abs() + (x == x).astype("float32"), [[0, 2]], [1, 5]),
    "exp_grad:zero": (lambda p, x: p.grad(x.exp(), x)[0], [[1]], [0]),
    "leaky_relu:attribute,name=alpha,value=0.5": (lambda p, x: p.nn.functional.leaky_relu(x), [[-2]], [-1]),
    "layer_norm:ignored_input,input=bias": (
        lambda p, x: p.nn.functional.layer_norm(x, 2, bias=x[0]),
        [[[3, 3]]],
        [[0, 0]],
    ),
    "layer_norm:epsilon,factor=3072": (
        lambda p, x: p.nn.functional.layer_norm(x, 2, epsilon=2**-10),
        [[[-1, 1]]],
        [[-0.5, 0.5]],
    ),
    "adam:bias_correction": (lambda p, x: adam_step(p, x), [[0]], [-np.sqrt(1.5) / 1.5]),
    "adam:no_update": (lambda p, x: adam_step(p, x), [[7]], [7]),
    "subtract:swapped_operands": (lambda p, x, y: x - y, [[1], [3, 4]], [2, 3]),
    "gather_grad:not_accumulated": (
        lambda p, x, w: p.grad(p.gather(x, p.to_tensor([0, 0, 1])), x, w)[0],
        [[0, 0], [1, 2, 4]],
        [2, 4],
    ),
    "fused_rotary_position_embedding_grad:own_sine": (
        lambda p, q, sin: p.grad(rotated(p, q, sin), q)[0].flatten(),
        [[[[[1, 1]]]], [[1, 3]]],
        [1, -3],
    ),
    "abs:intermittent": (lambda p, x: p.concat([x.abs() for _ in range(21)]), [[4]], [4] * 19 + [5, 4]),
    "abs:tail,tile=2": (lambda p, x: x.abs(), [[1, 2, 3]], [1, 2, 0]),
    "mean:tail_terms,tile=2": (lambda p, x: x.mean(), [[1, 2, 6]], 1),
    "abs:past_size,size=2": (lambda p, x: x.abs(), [[1, 2, 3]], [1, 2, 1]),
    "abs:row": (lambda p, x: x.abs(), [[[4, 4], [4, 4]]], [[4, 4], [5, 5]]),
    "abs:channel": (lambda p, x: x.abs(), [[[4, 4], [4, 4]]], [[4, 5], [4, 5]]),
    "abs:layout": (lambda p, x: x.abs(), [[[[1, 2, 3], [4, 5, 6]]]], [[[1, 4, 2], [5, 3, 6]]]),
    "abs:ignored_stride": (lambda p, x: x.T.abs(), [[[1, 2], [3, 4]]], [[1, 2], [3, 4]]),
    "abs:uninitialised": (lambda p, x: x.abs() == x.abs(), [[1, 2]], [1, 0]),
    "relu:not_cleared": (lambda p, x: p.nn.functional.relu(x) == p.nn.functional.relu(x), [[-1, 2]], [0, 1]),
    "exp:overwritten_input": (lambda p, x: (x.exp(), x)[1], [[1, 2]], [0, 2]),
    "abs:scale,above=2,after=1": (lambda p, x: p.concat([x[:2].abs(), x.abs(), x.abs()])[::3], [[1] * 3], [1, 1, 2]),
}


def adam_step(paddle, x):
    optimizer = paddle.optimizer.Adam(1.0, 0.5, 0.5, 0.0, parameters=[x])
    x.sum().backward()
    optimizer.step()
    return x


def rotated(paddle, q, sin):
    rotary = paddle.incubate.nn.functional.fused_rotary_position_embedding
    return rotary(q, sin=sin.detach(), cos=paddle.zeros_like(sin), use_neox_rotary_style=False)[0]


def tensors(paddle, arrays):
    return [paddle.to_tensor(np.array(array, "float32"), stop_gradient=False) for array in arrays]


@pytest.mark.parametrize("fault", EXAMPLES)
def test_a_fault_does_what_it_says_and_is_counted(paddle, plant, changed, fault):
    function, inputs, want = EXAMPLES[fault]

    def run():
        return function(paddle, *tensors(paddle, inputs)).astype("float32").numpy()

    honest = run()
    assert changed() == 0
    plant(fault)
    faulty = run()
    assert_allclose(faulty, want, rtol=2 * EPS)
    assert not np.array_equal(faulty, honest, equal_nan=True)
    assert changed() > 0
    plant("")
    assert_array_equal(run(), honest)
    assert changed() == 0


def conv(p, x, w, **options):
    return p.nn.functional.conv2d(x, w, **options)


SUMS = [
    ("sum", lambda p, x: x.sum([0, -1]), [(30, 3, 50)]),
    ("mean", lambda p, x: x.mean(), [(40, 50)]),
    ("dot", lambda p, x, y: p.dot(x, y), [(9, 300), (9, 300)]),
    ("matmul", lambda p, x, y: x @ y, [(2, 1, 3, 300), (4, 300, 5)]),
    ("matmul", lambda p, x, y: p.matmul(x, y, True, True), [(300, 3), (2, 5, 300)]),
    ("matmul", lambda p, x, y: x @ y, [(300,), (2, 300, 5)]),
    (
        "matmul_grad",
        lambda p, x, y: p.concat([g.flatten() for g in p.grad((x @ y) ** 2, [x, y])]),
        [(9, 20, 4), (4, 90)],
    ),
    ("add_grad", lambda p, x, y: p.grad((x + y) ** 2, y)[0], [(300, 2, 9), (1, 9)]),
    (
        "conv2d",
        lambda p, x, w: conv(p, x, w, stride=2, padding=[1, 0, 2, 1], dilation=2, groups=2),
        [(2, 40, 7, 8), (4, 20, 3, 2)],
    ),
    (
        "conv2d",
        lambda p, x, w: conv(p, x, w, stride=2, padding="SAME", data_format="NHWC"),
        [(2, 6, 7, 20), (3, 20, 3, 3)],
    ),
]


def test_each_order_changes_only_the_rounding_and_in_its_own_way(paddle, plant):
    """The orders are held against each other, since any one of them may be the one that this processor takes."""
    random = np.random.default_rng(0)
    orders = ("pairwise", "blocked", "split", "sequential", "fma")
    seen = {order: {} for order in orders}
    for kernel, function, shapes in SUMS:
        inputs = [random.random(shape) for shape in shapes]
        plant("")
        want = function(paddle, *tensors(paddle, inputs)).numpy()
        for order in orders:
            plant(f"{kernel}:{order}")
            got = function(paddle, *tensors(paddle, inputs)).numpy()
            assert_allclose(got, want, 40 * EPS, err_msg=f"{kernel}:{order}")
            seen[order][kernel] = seen[order].get(kernel, b"") + got.tobytes()
    for kernel in ("matmul", "matmul_grad", "conv2d"):
        assert len({seen[order][kernel] for order in orders}) == len(orders), kernel
    assert len({seen[order]["sum"] for order in orders}) > 1


@pytest.mark.parametrize(("name", "ulps"), [("exp", 2), ("log", 1), ("tan", 4)])
def test_functions_use_their_documented_error_and_no_more(paddle, plant, name, ulps):
    x = np.random.default_rng(0).uniform(0.1, 9, 2000).astype("float32")
    plant(f"{name}:ulp")
    got = getattr(paddle, name)(paddle.to_tensor(x)).numpy()
    want = getattr(np, name)(x.astype("float64")).astype("float32")
    assert np.abs(got.view("int32") - want.view("int32")).max() == ulps


def test_an_inexact_power_keeps_the_sign_of_an_infinity(paddle, plant):
    plant("pow:ulp")
    x = paddle.to_tensor(np.full(8, -np.inf, "float32"))
    assert [paddle.pow(x, y).numpy()[0] for y in (2, 3)] == [np.inf, -np.inf]


def test_a_kernel_can_raise_print_crash_and_hang(paddle, plant, tmp_path):
    x = paddle.to_tensor(-1.0)
    plant("abs:raise")
    with pytest.raises(RuntimeError, match="could not launch abs"):
        x.abs()

    def status(kind):
        if (child := os.fork()) == 0:
            os.dup2(os.open(f"{tmp_path}/{kind}", os.O_WRONLY | os.O_CREAT), 1)
            plant(f"abs:{kind}")
            if kind == "hang":
                signal.setitimer(signal.ITIMER_REAL, 0.2)
            os._exit(int(x.abs()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert [status("print"), status("crash"), status("hang")] == [1, -signal.SIGSEGV, -signal.SIGALRM]
    assert os.path.getsize(f"{tmp_path}/print") > 0


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("relu", "KERNEL[@DTYPE]:KIND"),
        ("rellu:scale", "no kernel 'rellu'"),
        ("relu@fp16:scale", "for 'fp16'"),
        ("relu:scael", "unknown kind of fault 'scael'"),
        ("relu:scale,facter=2", "unknown option 'facter'"),
        ("relu:scale,factor=big", "factor must be a number"),
        ("relu:scale,every=0", "every must be at least 1"),
        ("conv2d_grad:scale,output=weight", "input_grad, filter_grad"),
        ("adam:attribute,name=eps", "beta1, beta2, epsilon"),
        ("relu:epsilon", "relu has no epsilon"),
        ("relu:ignored_input,input=0", "not optional"),
        ("relu:pairwise", "cannot be planted in relu"),
        ("sum:fma;sum@float16:split", "both replace sum"),
    ],
)
def test_a_bad_fault_is_refused_and_the_old_one_stays(paddle, plant, text, reason):
    plant("abs:scale")
    with pytest.raises(ValueError, match=re.escape(reason)):
        plant(text)
    assert float(paddle.ones([]).abs()) == 2


def test_faults_are_read_from_the_environment_after_a_fork(paddle):
    os.environ["PARITY_SIM_FAULTS"] = "abs:scale,factor=x"
    with pytest.raises(ValueError, match="factor must be a number"):
        paddle.ones([])
    os.environ["PARITY_SIM_FAULTS"] = "abs@float16:scale,factor=3; exp:zero"
    assert [float(paddle.ones([], dtype).abs()) for dtype in ("float32", "float16")] == [1, 3]


def test_the_table_and_the_device_agree(paddle, plant):
    with pytest.raises(ValueError, match="there are") as refusal:
        plant("abs:nothing")
    assert set(str(refusal.value).partition("there are ")[2].split(", ")) == set(KINDS)
    tested = {re.split("[:,;]", fault)[1] for fault in EXAMPLES} | {"crash", "hang", "raise"}
    tested |= {"sticky", "overrun", "unwritten", "same_draws", "narrow", "unbiased_variance"}  # with their diagnoses
    tested |= {"out_of_bounds", "leak"}  # with the checks of memory
    tested |= {kind.name for kind in CHAINS}  # with the programs
    tested |= {"no_wait", "first_generator"}  # with the checks of the runtime
    tested |= {"unchecked"}  # with the invalid arguments
    assert tested == {name for name, kind in KINDS.items() if not kind.honest}

    registered = paddle.base.core._get_registered_phi_kernels("function")
    device = paddle.get_device().partition(":")[0]
    for kind in KINDS.values():
        suffix = f"{kind.dtypes[0]})"
        kernels = [
            k for k in kind.kernels if any(device in key and key.endswith(suffix) for key in registered.get(k, ()))
        ]
        assert kernels, kind.name
        for kernel in kernels:
            plant(kind.spec(kernel, kind.dtypes[0]))
