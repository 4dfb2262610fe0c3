"""Getting the ranks' settings from Paddle's launcher, and joining the process group with them."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
import time
from typing import Any, Iterator

import paddle
from paddle.base import core

from parity import wire
from parity.errors import Unsupported
from parity.protocol.requests import gist
from parity.vocabulary import card_of
from parity.worker import device
from parity.worker.runtime.probing import calling, place_of

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# What Paddle says when it, or the plug-in, lacks a call or a dtype, or takes no strided tensor.
_REFUSAL = re.compile(
    r"Unimplemented|NotImplemented|does not support|is not supported|must be contiguous|"
    r"Invalid CustomCCL reduction|Unsupported reduce type|Unknown reduce_op|Gloo cannot use|"
    r"start row index must be less",
    re.IGNORECASE,
)
_exchanges = 0


def assign(count: int, hosts: int, master: str | None) -> list[dict[str, str]]:
    """The variables that `paddle.distributed.launch` gives each of this host's ranks. It waits for the other hosts."""
    from paddle.distributed.launch.context import Context, node
    from paddle.distributed.launch.context.device import Device, DeviceType
    from paddle.distributed.launch.controllers import CollectiveController

    for name in [name for name in os.environ if name.startswith("PADDLE_")]:
        del os.environ[name]  # A cluster's own settings would send the ranks elsewhere.
    if not master or master.startswith("127."):
        node.Node.get_host_ip = lambda _: "127.0.0.1"
    meeting = ["--nnodes", str(hosts), "--master", master] if master else []
    sys.argv = ["launch", "--nproc_per_node", str(count), "--log_dir", "", "--enable_gpu_log", "false", *meeting, "-"]
    context = Context()
    context.node.device = Device(DeviceType.CPU)  # The host knows which cards are free, and the launcher does not.
    controller = CollectiveController(context)
    controller.build_pod()
    settings = (container.env.items() for container in controller.pod.containers)
    return [{name: value for name, value in items if name.startswith("PADDLE_")} for items in settings]


def join(variables: dict[str, str], on_host: bool) -> None:
    here = device.current()
    library = "gloo" if on_host or here.type == "cpu" else {"gpu": "nccl", "xpu": "bkcl"}.get(here.type, "xccl")
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(name, None)
    os.environ.update(variables, PADDLE_WITH_GLOO="0", PADDLE_DISTRI_BACKEND=library)
    if library != "gloo":  # Up to Paddle 3.2, a plug-in's collectives go by the second of these.
        os.environ.update({f"FLAGS_selected_{here.type}s": card_of(here.device)[1:], "PADDLE_XCCL_BACKEND": here.type})
    host, port = variables["PADDLE_MASTER"].split(":")
    if host.startswith("127."):
        os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    if variables["PADDLE_TRAINER_ID"] != "0":
        _await_store(host, int(port))
    paddle.distributed.init_parallel_env()
    paddle.set_device(here.device)
    if library == "xccl":  # A group connects inside its first call, which would then be blamed for a failure.
        rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
        paddle.empty([1])  # It makes the card the current one.
        with refusals(), calling("xccl_comm_init_rank"):
            store, place = core.create_or_get_global_tcp_store(), core.Place()
            place.set_place(place_of())
            core.CommContextManager.create_xccl_comm_context(store, "parity", place, rank, ranks, "")


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _REFUSAL.search(line := gist(type(error).__name__, str(error))):
            raise Unsupported(line) from error
        raise


def _await_store(host: str, port: int) -> None:
    """Paddle sleeps for seconds if rank 0 is not yet listening when it first tries."""
    while True:
        try:
            return socket.create_connection((host, port)).close()
        except ConnectionRefusedError:
            time.sleep(0.005)


def of_all_hosts(answer: Any) -> list:
    """Every rank's answer, so that each host can judge them all. They go by Paddle's store, which is not under test."""
    global _exchanges
    _exchanges += 1
    store, ranks = core.create_or_get_global_tcp_store(), range(paddle.distributed.get_world_size())
    store.set(f"parity/{_exchanges}/{paddle.distributed.get_rank()}", b"".join(wire.encode(answer)).hex())
    return [wire.loads(bytes.fromhex(store.get(f"parity/{_exchanges}/{rank}").decode())) for rank in ranks]
