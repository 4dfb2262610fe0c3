import pytest

from parity.backends.onednn import onednn
from parity.backends.sim.backend import sim
from parity.settings import Settings

PROGRAM = """
import numpy as np, paddle
from parity.worker import legacy_ir
from parity.worker.placement import observe

def model(x):
    return paddle.nn.functional.relu(paddle.tanh(paddle.matmul(x, x)))

def run(mode, dtype="float32"):
    ones = np.ones((2, 2), dtype)
    with observe() as seen:
        if mode == "static":
            paddle.enable_static()
            if not paddle.framework.use_pir_api():
                legacy_ir.restore_builders()
            with paddle.static.program_guard(paddle.static.Program()):
                out = model(paddle.static.data("x", [2, 2], dtype))
                paddle.static.Executor().run(feed={"x": ones}, fetch_list=[out])
        elif mode == "onednn":  # as Paddle logs it on a processor with bfloat16
            print('kernel_key:<backend:ONEDNN|layout:ONEDNN|dtype:bfloat16>,kernel_name:"matmul"')
        elif mode == "to_static":
            paddle.jit.to_static(model, full_graph=True)(paddle.to_tensor(ones))
        else:
            x = paddle.to_tensor(ones, stop_gradient=False)
            paddle.grad(model(x), x, paddle.to_tensor(ones))
    return seen.summary()
"""


@pytest.fixture(scope="module")
def run(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("placement")
    (folder / "program.py").write_text(PROGRAM)

    def run(backend, mode, env=(), **arguments):
        with pool.case(), pool.fresh(backend, {"PYTHONPATH": str(folder), **dict(env)}) as worker:
            return worker.call("program:run", mode=mode, **arguments)

    return run


def test_an_eager_fallback_is_seen_and_the_next_kernel_is_back_on_the_device(run):
    seen = run(sim(without="tanh"), "eager")
    assert seen.fallback == {"tanh": ["float32"]}
    assert {"matmul", "relu", "tanh_grad", "matmul_grad"} <= set(seen.device)


@pytest.mark.parametrize("mode", ["to_static", "static"])
def test_in_a_graph_one_fallback_takes_the_rest_to_the_cpu(run, mode):
    seen = run(sim(without="tanh"), mode)
    assert (set(seen.device), set(seen.fallback)) == ({"matmul"}, {"tanh", "relu"})


def test_the_legacy_executor_is_seen_too(run):
    seen = run(sim(without="tanh"), "static", env={"FLAGS_enable_pir_api": "0"})
    assert (seen.device["matmul"], seen.fallback["tanh"]) == (["float32"], ["float32"])


def test_the_dtype_is_the_one_that_the_kernel_ran_in(run):
    assert run(sim(without="tanh"), "eager", dtype="float32").device["matmul"] == ["float32"]
    assert run(sim(), "to_static", dtype="float16").device["matmul"] == ["float16"]


def test_what_a_graph_leaves_to_onednn_did_not_run_on_the_device(run):
    assert run(sim(), "onednn").fallback == {"matmul": ["bfloat16"]}


def test_onednn_counts_only_where_it_really_ran(run):
    backend = onednn(Settings())
    assert "matmul" in run(backend, "static").device
    assert run(backend, "eager").device == {}
