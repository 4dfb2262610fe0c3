"""Each fault of a runtime is one finding that names its entry, and an honest runtime has none."""

import math
from dataclasses import replace

import pytest

from parity.backends.base import Target
from parity.cases.ops import catalogue
from parity.checks.ops.plan import checks, plan_ops
from parity.checks.runtime.plan import plan_further_cards, plan_runtime
from parity.result import Verdict

FAULTS = """
memory_copy_h2d:tail  memory_copy_h2d:skipped  memory_copy_h2d:out_of_bounds  memory_copy_h2d:aligned
memory_copy_d2h:tail  memory_copy_d2h:skipped  memory_copy_d2h:aligned  memory_copy_d2h:raise,above=1000
memory_copy_d2d:tail  memory_copy_d2d:crash  memory_copy_p2p:tail  memory_copy_p2p:skipped
async_memory_copy_h2d:unstaged  async_memory_copy_h2d:shared_staging  async_memory_copy_h2d:wrong_stream
async_memory_copy_d2h:tail  async_memory_copy_d2h:no_wait  async_memory_copy_d2h:wrong_stream
async_memory_copy_d2d:out_of_bounds  async_memory_copy_d2d:no_wait  async_memory_copy_d2d:wrong_stream
async_memory_copy_p2p:aligned  async_memory_copy_p2p:exit
synchronize_stream:skipped  synchronize_device:skipped  synchronize_event:skipped  query_stream:skipped
record_event:skipped  record_event:keeps_first  record_event:stale_stream  record_event:unlocked
query_event:skipped  query_event:blocks  stream_wait_event:skipped  stream_wait_event:latest_record
record_event:skips_waits  stream_wait_event:once  destroy_stream:drops_work  synchronize_device:one_thread
memory_copy_h2d:unlocked  memory_copy_d2h:unlocked  memory_copy_d2d:unlocked
stream_wait_event:last_only  query_event:stays_done  create_event:ring  device_memory_allocate:size_classes
destroy_event:erases_others  set_device:one_thread  set_device:shared  set_device:skipped
device_memory_allocate:overlap  device_memory_allocate:claims_success  device_memory_allocate:stays_full
device_memory_allocate:exit,above=1e13  device_memory_deallocate:skipped
""".split()  # noqa: SIM905


def on_first_card(check):
    return check.target.backend.label == "sim"


def of_ops(*names):
    return lambda check: check.kind != "op" or (check.name in names and check.target.precision == "float32")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_an_entry_is_one_finding_that_names_it(run, fault):
    _, titles = run(plan_runtime, faults=fault, only=on_first_card)
    assert titles == [f"entry {fault.partition(':')[0]} on sim"]


@pytest.mark.parametrize("schedule", range(2))
def test_an_honest_runtime_passes_on_any_schedule(run, schedule):
    faults = "async_memory_copy_d2h:late" * (schedule % 2)
    results, titles = run(plan_runtime, schedule=schedule, faults=faults, only=on_first_card)
    assert not titles
    assert schedule or {result.verdict for result in results} == {Verdict.PASS}


def test_null_entries_are_honest(run):
    entries = "memory_copy_p2p,async_memory_copy_p2p,async_memory_copy_h2d"
    assert not run(plan_runtime, without=entries, only=on_first_card)[1]


def test_a_copy_that_loses_a_whole_last_chunk_is_named(run):
    def only(check):
        return on_first_card(check) and check.name == "memory_copy_h2d"

    _, titles = run(plan_runtime, faults="memory_copy_h2d:last_chunk", largest=1 << 24, only=only)
    assert titles == ["entry memory_copy_h2d on sim"]


def test_a_copy_that_loses_the_end_of_a_large_buffer_hides_no_kernel(run):
    def only(check):
        return on_first_card(check) and check.name in ("async_memory_copy_d2d", "relu") and of_ops("relu")(check)

    faults = "async_memory_copy_d2d:cut_short;relu:scale"
    _, titles = run(plan_runtime, plan_ops, faults=faults, largest=math.inf, only=only)
    assert set(titles) == {"entry async_memory_copy_d2d on sim", "kernel relu on sim"}


@pytest.mark.parametrize(
    "fault", ["memory_copy_h2d:tail", "memory_copy_d2h:cut_short,size=256", "synchronize_stream:skipped"]
)
def test_no_kernel_is_blamed_for_a_broken_entry_even_if_only_ops_run(run, fault):
    results, titles = run(plan_ops, faults=fault, only=of_ops("relu", "matmul"))
    assert titles == [f"entry {fault.partition(':')[0]} on sim"]
    assert {result.kernel for result in results if result.verdict.failed} == {fault.partition(":")[0]}


def test_a_fallback_that_a_broken_copy_spoils_is_no_kernel_to_register(run):
    def plan(selection):
        return checks(catalogue()["complex"], Target(selection.backends[0], "eager", "float32"), [""])

    (result,), titles = run(plan, faults="memory_copy_d2h:tail")
    assert (result.verdict, titles) == (Verdict.FALLBACK, ["entry memory_copy_d2h on sim"])


@pytest.mark.parametrize(
    ("fault", "title"),
    [
        ("relu:scale,card=1", "kernel relu on sim:1"),
        ("relu_grad:scale,card=1", "kernel relu_grad on sim:1"),
        ("relu:scale", "kernel relu on sim"),
    ],
)
def test_a_finding_names_the_card_if_only_that_is_wrong(run, fault, title):
    assert set(run(plan_further_cards, plan_ops, faults=fault, only=of_ops("relu"))[1]) == {title}


def test_a_copy_that_takes_the_first_card_is_found_on_the_second(run):
    _, titles = run(plan_runtime, plan_further_cards, faults="memory_copy_h2d:first_card", only=of_ops("relu"))
    assert titles == ["entry memory_copy_h2d on sim:1"]


def test_cards_that_share_a_generator_are_found(run):
    _, titles = run(plan_runtime, faults="uniform:first_generator", only=lambda check: check.name == "uniform")
    assert titles == ["kernel uniform on sim"]


@pytest.mark.parametrize(("kernel", "usual_stream"), [("nonzero", 0), ("matmul", 0), ("relu", 1), ("bernoulli", 0)])
def test_a_kernel_that_does_not_wait_for_its_inputs_fails_its_own_check(run, kernel, usual_stream):
    results, titles = run(plan_ops, faults=f"{kernel}:no_wait,usual_stream={usual_stream}", only=of_ops(kernel))
    assert titles == [f"kernel {kernel} on sim"]
    assert {result.cause for result in results} - {None} == {"does not wait for its stream"}


def test_with_one_card_named_no_other_is_touched(run, smoke_pool, monkeypatch):
    monkeypatch.setattr(smoke_pool, "settings", replace(smoke_pool.settings, devices=("sim:0",)))
    results, titles = run(plan_runtime, faults="set_device:crash,card=1;device_memory_allocate:crash,card=1")
    assert not titles
    assert "only one is named" in next(result.message for result in results if result.name == "memory_copy_p2p")
