"""Each fault of a collective library names its entry, in the checks of the collectives and in parallel training."""

import os
import socket
from dataclasses import replace

import pytest

from parity.backends.cpu import cpu
from parity.checks.collectives.plan import plan_collectives
from parity.checks.selection import Selection
from parity.checks.training.plan import plan_resume, plan_training
from parity.result import Verdict
from parity.settings import Settings

# Each with the call and the dtype whose check shows it.
FAULTS = {
    "xccl_all_reduce:other_reduction": "all_reduce int64",
    "xccl_all_reduce:other_reduction,op=prod": "all_reduce float16",
    "xccl_all_reduce:integer_via_float": "all_reduce int64",
    "xccl_all_reduce:half_inside": "all_reduce float32",
    "xccl_all_reduce:own_order": "all_reduce bfloat16",
    "xccl_all_reduce@bfloat16:exit": "all_reduce bfloat16",
    "xccl_all_reduce@int64:raise": "all_reduce int64",
    "xccl_all_reduce:wrong_stream": "all_reduce float32",
    "xccl_all_reduce:no_wait": "all_reduce float32",
    "xccl_all_reduce:cut_short,size=65536": "all_reduce float32",
    "xccl_all_reduce:shared_workspace": "all_reduce float32",
    "xccl_all_reduce:other_reduction,op=max,above=60000": "all_reduce float32",
    "xccl_all_gather@float16:cut_short,size=65536": "all_gather float16",
    "xccl_broadcast:masked": "broadcast float32",
    "xccl_recv:no_wait": "send float32",
    "xccl_reduce:first_root": "reduce float16",
    "xccl_reduce:scale,factor=1.001": "reduce float32",
    "xccl_reduce_scatter:reversed": "reduce_scatter float16",
    "xccl_broadcast:first_root": "broadcast float16",
    "xccl_broadcast:out_of_bounds": "broadcast float16",
    "xccl_all_gather:reversed": "all_gather float16",
    "xccl_all_gather:tail": "all_gather float16",
    "xccl_all_to_all:refuses_empty": "alltoall_single float32",
    "xccl_all_to_all:skipped": "alltoall float16",
    "xccl_send:tail": "send float16",
    "xccl_send:no_wait": "batch_isend_irecv float32",
    "xccl_send:crash": "scatter float16",
    "xccl_recv:tail": "gather float16",
    "xccl_recv:crash": "send float16",
    "xccl_comm_init_rank:rank_as_card": "broadcast float16",
    "stream_wait_event:skipped": "all_reduce float32",
}


def only(*names):
    return lambda check: f"{check.name} {check.target.precision}" in names


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_one_finding_that_names_its_entry(run, fault):
    needs_three = "own_order" in fault or "rank_as_card" in fault
    _, titles = run(plan_collectives, faults=fault, only=only(FAULTS[fault]), devices="3" if needs_three else "2")
    assert titles == [f"entry {fault.partition(':')[0].partition('@')[0]} on sim"]


def test_an_honest_library_passes_on_a_seeded_schedule(run):
    results, _ = run(plan_collectives, schedule=1, only=lambda check: check.target.precision == "float32")
    assert {result.verdict for result in results} == {Verdict.PASS}


@pytest.mark.parametrize(
    ("level", "named", "checked"),
    [("smoke", "cpu", "cpu"), ("smoke", "cpu mydev", "mydev"), ("quick", "cpu mydev", "cpu mydev")],
)
def test_beside_a_device_gloo_is_left_out_at_smoke_alone(level, named, checked):
    backends = [replace(cpu(Settings()), name=name) for name in named.split()]
    planned = plan_collectives(Selection(Settings(level=level), backends))
    assert {check.target.backend.name for check in planned} == set(checked.split())


def test_another_nan_in_an_input_is_no_change(run, smoke_pool, monkeypatch):
    """Off the root, Paddle's `gather` puts the input through kernels. Under this seed it holds a NaN."""
    monkeypatch.setattr(smoke_pool, "settings", replace(smoke_pool.settings, seed=1))
    ((result,), _) = run(plan_collectives, only=only("gather bfloat16"))
    assert result.verdict is Verdict.PASS


def test_a_kernel_that_joins_the_parts_is_blamed_in_place_of_the_entry(run):
    _, titles = run(plan_collectives, faults="stack:scale", only=only("reduce_scatter float32"))
    assert set(titles) == {"kernel stack on sim"}


def test_a_hang_is_a_verdict_with_the_entry_and_leaves_no_process(run, smoke_pool, monkeypatch):
    monkeypatch.setattr(smoke_pool, "settings", replace(smoke_pool.settings, timeout=1))
    watched = []
    monkeypatch.setattr(smoke_pool._reaper, "watch", watched.append)
    results, titles = run(plan_collectives, faults="xccl_send:hang", only=only("send float32", "send float16"))
    assert titles == ["entry xccl_send on sim"]
    assert [result.verdict for result in results] == [Verdict.TIMEOUT, Verdict.INCONCLUSIVE]
    parents = {process.pid for process in smoke_pool._parents.values()}
    assert len(watched) >= 3 and not [pid for pid in set(watched) - parents if os.path.exists(f"/proc/{pid}")]


@pytest.mark.parametrize(
    ("switches", "why"), [({"devices": "1"}, "two cards"), ({"without": "xccl_reduce"}, "CCLReduce")]
)
def test_with_one_card_or_no_entry_it_is_unsupported(run, switches, why):
    ((result,), _) = run(plan_collectives, only=only("reduce float32"), **switches)
    assert result.verdict is Verdict.UNSUPPORTED and why in result.message


@pytest.fixture
def quick(smoke_pool, monkeypatch):
    monkeypatch.setattr(smoke_pool, "settings", replace(smoke_pool.settings, level="quick"))


@pytest.mark.parametrize(
    ("workload", "fault"),
    [
        ("llama_tensor_parallel", "xccl_all_reduce:scale,factor=1.0001"),
        ("llama_sharded", "xccl_reduce:tail,tile=100"),
        ("llama_pipelined", "xccl_send@float32:tail,tile=500"),
        ("llama_pipelined", "xccl_recv:skipped"),
        ("data_parallel", "xccl_all_reduce@float32:half_inside"),
    ],
)
def test_parallel_training_names_the_collective(run, quick, workload, fault):
    _, titles = run(plan_training, faults=fault, only=lambda check: check.name == workload)
    assert titles == [f"entry {fault.partition(':')[0].partition('@')[0]} on sim"]


@pytest.mark.slow
def test_a_checkpoint_that_paddle_reads_too_early_names_the_copy(run, quick):
    _, titles = run(plan_resume, faults="async_memory_copy_d2h:late", only=lambda check: "llama" in check.name)
    assert titles == ["entry async_memory_copy_d2h on sim"]


@pytest.mark.slow
def test_two_hosts_each_find_what_goes_wrong_on_the_other(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = f"127.0.0.1:{free.getsockname()[1]}"
    run = ["run", "parity/suite/test_collectives.py", "-k", "all_gather", "--parity-device=sim", "--parity-dtype=fp16"]
    run += ["--parity-hosts=2", f"--parity-master={master}"]
    hosts = [
        project.start("parity", *run, PARITY_SIM_DEVICES="1", PARITY_SIM_FAULTS=faults)
        for faults in ("", "xccl_all_gather:reversed")
    ]
    for host in hosts:
        output, _ = host.communicate()
        assert host.returncode == 1 and "1. entry xccl_all_gather on sim" in output, output
