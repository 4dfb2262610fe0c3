import sys
import time
from dataclasses import replace

import psutil
import pytest

from parity.backends.base import Backend
from parity.backends.cpu import REFERENCE
from parity.errors import Unavailable, Unsupported
from parity.runner.pool import WorkerPool
from parity.runner.process import RemoteError, WorkerCrash, WorkerTimeout
from parity.settings import Settings

ANTICS = """
import ctypes, os, subprocess, sys
from parity.errors import Unsupported

pid = os.getpid

def noisy(value):
    for descriptor in (1, 2):
        os.write(descriptor, b"\\0\\xff noise" * 50000)
    return value, sys.stdin.read()

def crash():
    print("my last words")
    ctypes.string_at(0)

def hang():
    print("about to hang")
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock, as a kernel does

def fail(ours, message="no such luck"):
    raise (Unsupported if ours else KeyError)(message)

def count(to):
    yield from range(to)

def start_child():
    return subprocess.Popen(["sleep", "600"]).pid
"""


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("antics")
    (folder / "antics.py").write_text(ANTICS)
    return replace(REFERENCE, env={**REFERENCE.env, "PYTHONPATH": str(folder)})


@pytest.fixture
def worker(pool, backend):
    with pool.case():
        yield pool.worker(backend)


def gone(pid):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def test_printing_and_reading_stdin_cannot_reach_the_protocol(worker):
    assert worker.call("antics:noisy", value=[1, "two"]) == ([1, "two"], "")


def test_a_worker_is_reused_and_a_fresh_one_is_another_process(pool, backend, worker):
    with pool.fresh(backend) as fresh:
        other = fresh.call("antics:pid")
    assert worker.call("antics:pid") == worker.call("antics:pid") != other
    assert gone(other)


def test_a_backend_that_is_not_reusable_gets_a_process_for_each_case(pool, backend):
    pids = set()
    for _ in range(2):
        with pool.case():
            pids.add(pool.worker(replace(backend, reusable=False)).call("antics:pid"))
    assert len(pids) == 2


@pytest.mark.parametrize("forkable", [True, False])
def test_a_crash_costs_one_call_and_shows_the_last_output(pool, backend, forkable, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("card = open('/dev/zero')")
    holding = {**backend.env, "PYTHONPATH": f"{backend.env['PYTHONPATH']}:{tmp_path}"}
    with pool.fresh(backend if forkable else replace(backend, forkable=False, env=holding)) as worker:
        with pytest.raises(WorkerCrash, match=r"(?s)SIGSEGV.*my last words"):
            worker.call("antics:crash")
        assert list(worker.stream("antics:count", to=2)) == [0, 1]


def test_a_hang_costs_one_case_and_the_start_is_off_the_clock(backend):
    with WorkerPool(Settings(timeout=1)) as pool:  # less than importing Paddle takes
        worker = pool.worker(backend)
        with pool.case():
            child = worker.call("antics:start_child")
        with pool.case(), pytest.raises(WorkerTimeout, match=r"(?s)within 1 s.*about to hang"):
            worker.call("antics:hang")
        assert gone(child)
        with pool.case():
            assert worker.call("antics:pid") > 0


def test_exceptions_come_back_and_only_a_device_error_costs_the_process(worker):
    pid = worker.call("antics:pid")
    with pytest.raises(Unsupported, match="no such luck"):
        worker.call("antics:fail", ours=True)
    with pytest.raises(RemoteError, match="KeyError") as raised:
        worker.call("antics:fail", ours=False)
    assert "antics.py" in raised.value.raised.traceback
    assert worker.call("antics:pid") == pid
    with pytest.raises(RemoteError):
        worker.call("antics:fail", ours=False, message="(External) CUDA error(700)")
    assert worker.call("antics:pid") != pid


def test_an_abandoned_stream_leaves_nothing_for_the_next_call(worker):
    assert next(worker.stream("antics:count", to=10**9)) == 0
    assert list(worker.stream("antics:count", to=3)) == [0, 1, 2]


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGINT"])
def test_a_killed_host_leaves_no_worker_behind(project, backend, signal):
    project.write(
        "host.py",
        """
        import signal
        from parity.runner.pool import WorkerPool

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
        with WorkerPool() as pool:
            pool.reference().call("antics:start_child")
            pending = pool.reference().submit("antics:hang")
            print(pool.scratch, flush=True)
            pending.result()
        """,
    )
    with project.start("host", PYTHONPATH=backend.env["PYTHONPATH"]) as host:
        scratch = host.stdout.readline().strip()
        family = [child.pid for child in psutil.Process(host.pid).children(recursive=True)]
        host.send_signal(getattr(psutil.signal, signal))
        host.communicate()
    assert len(family) >= 3
    assert all(map(gone, family))
    assert not (project.path / scratch).exists()


def test_an_interpreter_without_paddle_is_unavailable(pool, tmp_path):
    (tmp_path / "paddle.py").write_text("raise ImportError('libcudart.so is missing')")
    with pytest.raises(Unavailable, match=r"libcudart\.so is missing"):
        pool.facts(Backend("gpu", "gpu", sys.executable, env={"PYTHONPATH": str(tmp_path)}))


def test_an_argument_that_the_binding_refuses_is_not_blamed_on_the_kernel_before_it(pool, tmp_path):
    script = tmp_path / "refused.py"
    script.write_text(
        "import paddle; from parity.worker.placement import observe\n"
        "with observe(): paddle._C_ops.softmax(paddle.ones([3]).tanh(), 'last')"
    )
    with pool.case(), pytest.raises(RemoteError, match="argument") as raised:
        pool.reference().call("runpy:run_path", path_name=str(script))
    assert raised.value.kernel is None
