"""What real hardware needs of its backend, as far as that can be shown without it."""

import sys
from dataclasses import replace

import pytest

from parity.backends import installation
from parity.backends.base import Target
from parity.backends.gpu import gpu
from parity.backends.npu import npu
from parity.backends.sim.backend import sim
from parity.backends.xpu import xpu
from parity.cases.ops import catalogue
from parity.checks.base import execute
from parity.checks.ops.check import OpCheck
from parity.checks.selection import Selection
from parity.checks.training.plan import plan_resume
from parity.errors import Unavailable
from parity.runner import discovery
from parity.runner.launch import cards_for_ranks
from parity.runner.pool import WorkerPool
from parity.runner.process import Process
from parity.settings import Settings
from parity.vocabulary import ipu_model_is_on


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """An interpreter whose Paddle is made of these folders."""

    def install(*folders):
        for folder in ("paddle/version", *folders):
            (tmp_path / folder).mkdir(parents=True)
        (tmp_path / "paddle/__init__.py").touch()
        (tmp_path / "paddle/version/__init__.py").write_text("full_version = '0.0.0'")
        (tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"')
        (tmp_path / "python").chmod(0o755)
        return Settings(python=str(tmp_path / "python"))

    return install


def test_a_paddle_that_is_too_old_is_refused_with_what_to_build(installed):
    with WorkerPool(installed("paddle/fluid")) as pool:
        assert "older than 2.6" in (why := discovery.find(pool, ["ipu"]).absent["ipu"]) and "-DWITH_IPU=ON" in why


def test_sim_is_not_advised_for_a_wheel_that_loads_no_plugin(installed):
    settings = installed("paddle/base", "paddlepaddle_gpu-3.3.1.dist-info")
    assert not installation.locate(settings.python).takes_plugins
    with pytest.raises(Unavailable, match="GPU and XPU wheels load none"):
        sim(settings)
    with WorkerPool(settings) as pool:
        assert "--parity-simulate" not in discovery.find(pool, ["gpu"]).absent["gpu"]


def test_the_switches_follow_the_options(monkeypatch):
    free = Settings(nondeterministic=True)
    assert ["FLAGS_cudnn_deterministic" in gpu(settings).env for settings in (Settings(), free)] == [True, False]
    assert ["npu_deterministic" in npu(settings).env for settings in (Settings(), free)] == [True, False]
    assert npu(Settings()).env["FLAGS_npu_jit_compile"] == "0"
    monkeypatch.setenv("FLAGS_npu_jit_compile", "1")
    assert npu(Settings()).env["FLAGS_npu_jit_compile"] == "1"
    assert "XPU_PADDLE_FC_LOCAL_INT16" in xpu(Settings()).env
    assert not xpu(Settings(precisions=("float16", "O2"))).env
    monkeypatch.setenv("POPLAR_IPUMODEL", "0")
    assert not ipu_model_is_on()


def test_a_card_that_keeps_the_variance_as_cudnn_does_passes_as_a_gpu(pool):
    card = replace(sim(faults="batch_norm:unbiased_variance"), arithmetic=gpu(Settings()).arithmetic)
    op = catalogue()["batch_norm.statistics"]
    assert execute(OpCheck(name=op.name, op=op, target=Target(card, "eager", "float32")), pool).verdict == "pass"
    handed_over = [
        check for check in plan_resume(Selection(Settings(), [card])) if check.variant in ("to_cpu", "from_cpu")
    ]
    assert {execute(check, pool).verdict.value for check in handed_over} == {"pass"}


def test_a_kernel_that_computes_on_the_host_is_named(pool):
    card, op = replace(sim(), on_host=npu(Settings()).on_host), catalogue()["uniform"]
    result = execute(OpCheck(name=op.name, op=op, target=Target(card, "eager", "float32")), pool)
    assert "uniform may compute on the host" in result.notes[-1]


@pytest.mark.parametrize(
    ("named", "turn", "cards"),
    [
        (("sim:3", "sim:1"), (0, 1), [3, 1]),
        (("sim:2",), (0, 1), [2]),
        (("sim",), (0, 1), [1, 2, 3, 0]),
        (("sim",), (0, 2), [3, 1]),
        (("sim",), (1, 2), [2]),
        (("sim:0", "sim:1"), (0, 2), [0]),
        (("sim:0", "sim:1", "sim:2", "sim:3"), (0, 2), [2, 0]),
    ],
)
def test_ranks_take_only_cards_that_were_named_and_that_no_other_worker_holds(pool, monkeypatch, named, turn, cards):
    monkeypatch.setattr(pool, "settings", Settings(devices=named))
    monkeypatch.setattr(pool, "turn", turn)
    assert cards_for_ranks(pool, replace(sim(devices="4"), simulated=False), 4) == cards


@pytest.fixture
def card(tmp_path):
    """A device that is not known to be software, and whose runtime does this as it loads."""

    def card(loading):
        (tmp_path / "sitecustomize.py").write_text(f"import mmap, threading, time; held = {loading}")
        device = sim(type="mydev")
        return replace(device, forkable=False, env={**device.env, "PYTHONPATH": str(tmp_path)})

    return card


@pytest.fixture
def started(pool, monkeypatch):
    """The types of the devices for which an interpreter is started."""
    pool.facts(sim())
    types, spawn = [], Process.spawn

    def counted(python, env, reaper):
        types.append(env.get("PARITY_SIM_TYPE"))
        return spawn(python, env, reaper)

    monkeypatch.setattr(Process, "spawn", counted)
    return types


def test_all_reloads_share_two_processes_of_a_real_device(pool, card, started):
    planned = plan_resume(Selection(Settings(), [card("open('/dev/zero')")]))
    checks = [check for check in planned if check.variant in ("Adam", "Momentum", "Lamb")]
    assert len(checks) > 2
    assert {execute(check, pool).verdict.value for check in checks} == {"pass"}
    assert started.count("mydev") == 2


@pytest.mark.parametrize(
    ("loading", "interpreters"),
    [("None", 1), ("threading.Thread(target=time.sleep, args=[600], daemon=True).start()", 2), ("mmap.mmap(-1, 8)", 2)],
)
def test_a_plugin_is_forked_only_if_it_holds_nothing_once_it_has_loaded(pool, card, started, loading, interpreters):
    device = card(loading)
    for _ in range(2):
        with pool.fresh(device) as worker:
            worker.call("parity.worker.device:take_card")
    assert started == ["mydev"] * interpreters
