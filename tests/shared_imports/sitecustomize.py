"""Lets the workers of the tests' many commands share their imports of Paddle, which would take half of their time.

A command starts a process that imports Paddle, and forks its workers from that. Here such a process leaves a copy of
itself behind. A later one with the same settings hands its channel to a fork of that copy, and ends.

`conftest.py` puts this folder on `PYTHONPATH`. A test that sets its own, and the shipped suite, do without it.
"""

import os
import sys

AT_IMPORT = ("CUDA_", "CUSTOM_DEVICE", "FLAGS_", "GLOG_", "LD_", "MKL_", "OMP_", "OPENBLAS_", "PARITY_SIM_", "PYTHON")
AT_FIRST_USE = ("PARITY_SIM_FAULTS", "PARITY_SIM_LOG", "PARITY_SIM_SCHEDULE")
IDLE_SECONDS = 120


def is_setting(name):
    return name.startswith(AT_IMPORT) and name not in AT_FIRST_USE


def start_worker(folder):
    settings = sorted(item for item in os.environ.items() if is_setting(item[0]))
    address = Path(folder, hashlib.sha256(repr([sys.executable, sys.argv, settings]).encode()).hexdigest()[:16])
    own = {name: value for name, value in os.environ.items() if not is_setting(name)}
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as copy:
        copy.connect(str(address))
        socket.send_fds(copy, [json.dumps([os.getcwd(), own]).encode()], [0, 1, 2])
        if copy.recv(1):
            os._exit(0)
    runpy.run_path(sys.argv[0])["_import_parity_alone"]()
    from parity.worker import serve

    def preload_and_leave_a_copy():
        serve.preload = preload
        late = {name: os.environ.pop(name) for name in AT_FIRST_USE if name in os.environ}
        can_fork = preload()
        if can_fork and is_first_repeat(address):
            leave_a_copy(address, serve, own)
        os.environ.update(late)
        return can_fork

    preload, serve.preload = serve.preload, preload_and_leave_a_copy
    serve.main()


def is_first_repeat(address):
    """Most odd settings occur once, and a copy takes much memory."""
    for marker in (".seen", ".served"):
        with contextlib.suppress(FileExistsError):
            address.with_suffix(marker).touch(exist_ok=False)
            return marker == ".served"
    return False


def leave_a_copy(address, serve, first_variables):
    if child := os.fork():
        os.waitpid(child, 0)
        return
    os.setsid()
    if os.fork():  # The worker must have no child, and its group is killed with it.
        os._exit(0)
    try:
        serve._channel.close()
        os.chdir("/")
        with open(os.devnull, "w") as nothing:
            for descriptor in (1, 2):
                os.dup2(nothing.fileno(), descriptor)
        for name in first_variables:
            os.environ.pop(name, None)
        fork_on_request(address)
        serve.main()
    finally:
        os._exit(0)


def fork_on_request(address):
    """Returns in each fork. The copy ends when it is idle for long, or when the tests have removed its folder."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(address))
        listener.listen()
        while any(select.select([listener], [], [], 1)[0] for _ in range(IDLE_SECONDS) if address.exists()):
            with listener.accept()[0] as worker:
                if not os.fork():
                    return take_over(worker)
        address.unlink(missing_ok=True)
        address.with_suffix(".served").unlink(missing_ok=True)
    os._exit(0)


def take_over(worker):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    text, descriptors, _, _ = socket.recv_fds(worker, 1 << 20, 3)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    folder, variables = json.loads(text)
    os.chdir(folder)
    os.environ.update(variables)
    worker.send(b".")


def has_no_plugin_but_sim():
    """Another plug-in may be built anew in the same folder."""
    root = os.environ.get("CUSTOM_DEVICE_ROOT")
    return root == "" or os.path.dirname(root or "") == os.environ["SHARED_IMPORTS_SIM"]


if sys.argv[0].endswith("worker/__main__.py") and sys.platform == "linux" and has_no_plugin_but_sim():
    import contextlib
    import hashlib
    import json
    import runpy
    import select
    import signal
    import socket
    from pathlib import Path

    start_worker(os.environ["SHARED_IMPORTS"])
