"""The honest device."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.parametrize("dtype", HALVES)
def test_rounds_every_tie_and_its_neighbours_to_nearest_even(paddle, dtype):
    with np.errstate(all="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(HALVES[dtype]).astype(np.float64)
        ties = ((values[:-1] + values[1:]) / 2).astype(np.float32)
        x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [65519, 65520]])
        x = x.astype(np.float32)
        want = x.astype(HALVES[dtype]).astype(np.float32)
    got = paddle.to_tensor(x).astype(dtype).astype("float32").numpy()
    assert_array_equal(got, want)
    assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


def test_half_precision_accumulates_in_float32(paddle):
    total = paddle.ones([4096], "bfloat16").sum()
    assert (total.dtype, float(total)) == (paddle.bfloat16, 4096)


def test_views_are_read_and_written_through_their_strides(paddle):
    want = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    x = paddle.to_tensor(want)
    assert_array_equal((x.transpose([2, 0, 1])[1:] * 2).numpy(), want.transpose(2, 0, 1)[1:] * 2)
    x[:, 1:, ::2].scale_(3)
    want[:, 1:, ::2] *= 3
    assert_array_equal(x.numpy(), want)


def test_indexing_by_tensors_in_half_precision_matches_float32(paddle):
    def run(dtype):
        x = paddle.to_tensor(np.arange(60).reshape(3, 4, 5), dtype, stop_gradient=False)
        value = paddle.to_tensor([[7, 8, 9, 10, 11], [1, 2, 3, 4, 5]], dtype, stop_gradient=False)
        index = paddle.to_tensor([3, 1])
        y = x * 2
        y[1, index] = value
        y[2, index, 1:] = 6.0
        picked = paddle.concat([y[1:, index].flatten(), y[index - 1].flatten()])
        results = [y, picked, *paddle.grad(picked * picked, [x, value])]
        return np.concatenate([result.astype("float32").numpy().ravel() for result in results])

    assert_array_equal(run("float16"), run("float32"))


def test_integers_are_exact(paddle):
    paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
    assert int(paddle.to_tensor([2**60 + 1, 2]).sum()) == 2**60 + 3


def train(paddle, level, dtype, graph):
    """The losses of a net whose kernels take optional, list, integer and many floating-point arguments."""
    nn, random = paddle.nn, np.random.default_rng(0)
    layers = [nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.LayerNorm(36)]
    model = nn.Sequential(*layers, nn.Linear(36, 5))
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.set_value(random.normal(0, 0.3, weight.shape).astype("float32"))
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clip)
    if level == "O2":
        model, optimizer = paddle.amp.decorate(model, optimizer, level, dtype)
    if graph:
        model = paddle.jit.to_static(model, full_graph=True)
    scaler = paddle.amp.GradScaler(level != "O0", 1024.0)
    x, y = paddle.to_tensor(random.random((8, 1, 8, 8), "float32")), paddle.to_tensor(random.integers(0, 5, 8))
    losses = []
    for _ in range(4):
        with paddle.amp.auto_cast(level != "O0", level=level, dtype=dtype):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.minimize(optimizer, loss)
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "to_static"])
@pytest.mark.parametrize(
    ("level", "dtype", "rtol"), [("O0", "float16", 1e-6), ("O1", "float16", 0.01), ("O2", "bfloat16", 0.08)]
)
def test_trains_like_the_cpu_without_leaving_the_device(paddle, tmp_path, level, dtype, rtol, graph):
    os.environ["PARITY_SIM_LOG"] = log = f"{tmp_path}/launches"
    paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
    got = train(paddle, level, dtype, graph)
    paddle.set_device("cpu")
    assert_allclose(got, train(paddle, "O0", dtype, False), rtol)
    computed = "float32" if level == "O0" else dtype
    launches = set(Path(log).read_text().splitlines())
    assert {f"{kernel} {computed}" for kernel in ("conv2d", "conv2d_grad", "matmul_grad")} <= launches


def test_master_weights_keep_updates_too_small_for_the_parameter(paddle):
    weight = paddle.create_parameter([1], "float16", default_initializer=paddle.nn.initializer.Constant(1))
    optimizer = paddle.optimizer.SGD(1e-4, parameters=[weight], multi_precision=True)
    for _ in range(100):
        weight.sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert weight.item() == np.float16(0.99)


def test_an_empty_parameter_is_still_updated_in_place(paddle):
    weight = paddle.create_parameter([0, 2], "float32", is_bias=True)
    weight.sum().backward()
    paddle.optimizer.RMSProp(0.1, parameters=[weight]).step()
    assert weight.shape == [0, 2]


def test_state_and_statistics_keep_their_dtypes_beside_half_precision(paddle):
    norm = paddle.nn.BatchNorm1D(2)
    x = paddle.create_parameter([3, 2], "float16")
    optimizer = paddle.optimizer.Momentum(parameters=[x])
    y = norm(x)
    y.sum().backward()
    optimizer.step()
    (velocity,) = optimizer.state_dict().values()
    assert {y.dtype, x.grad.dtype, velocity.dtype} == {paddle.float16}
    assert {norm.weight.grad.dtype, norm.state_dict()["_mean"].dtype} == {paddle.float32}


def test_random_numbers_follow_the_seed_and_the_saved_state_but_not_the_cpu(paddle):
    def draw():
        return np.stack([paddle.rand([16]).numpy(), paddle.nn.functional.dropout(paddle.ones([16])).numpy()])

    paddle.seed(1)
    first = draw()
    state = paddle.get_rng_state()
    second = draw()
    assert (first != second).any(axis=1).all()
    paddle.set_rng_state(state)
    assert_array_equal(draw(), second)
    paddle.seed(1)
    assert_array_equal(draw(), first)
    paddle.set_device("cpu")
    paddle.seed(1)
    assert (draw() != first).any(axis=1).all()


def python(env, code, **switches):
    env = {**env, **{f"PARITY_SIM_{name.upper()}": value for name, value in switches.items()}}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120)


def test_switches_choose_type_cards_dtypes_and_kernels_and_the_process_ends_cleanly(sim_env):
    code = """if True:
        import paddle
        assert paddle.device.get_available_custom_device() == ["mine:0", "mine:1"]
        kernels = paddle.base.core._get_registered_phi_kernels("function")
        own = lambda name: {key.split()[-1][:-1] for key in kernels[name] if "mine" in key}
        assert own("conv2d") == {"float16", "float64"} and own("relu") == set()
        paddle.set_device("mine:1")
        assert paddle.ones([2], "float16").exp().place.custom_device_id() == 1
    """
    done = python(sim_env, code, type="mine", devices="2", dtypes="float16,float64", without="relu")
    assert done.returncode == 0, done.stderr


def test_a_mistyped_switch_is_refused_by_name(sim_env):
    done = python(sim_env, "import paddle", without="rellu")
    assert done.returncode != 0
    assert "PARITY_SIM_WITHOUT names 'rellu'" in done.stderr


def test_a_kernel_runs_while_another_thread_makes_the_pool_grow(paddle):
    """A DataLoader's thread does that. The kernel holds the device, and the other thread holds the allocator."""
    from parity.worker.memory import block

    place = paddle.set_device("intel_hpu")
    x = paddle.ones([1 << 22])
    with ThreadPoolExecutor() as threads:
        for _ in range(10):
            growing = threads.submit(lambda: time.sleep(0.002) or block(1 << 26, place))
            doubled = x + x
            assert growing.result()._ptr() and doubled.numpy().min() == 2
            del growing, doubled
            paddle.device.empty_cache()


def test_two_results_that_share_a_hole_between_guards_are_no_overrun(paddle):
    from parity.worker import memory

    paddle.set_device("intel_hpu")
    sizes = iter([[128], [25, 25]])  # The guards are set for the first, so the others each take half a hole.

    def run(before_step):
        before_step()
        return [paddle.to_tensor(np.ones(size, "float32")) for size in next(sizes)]

    assert memory.probe(run) == ("", 0)
