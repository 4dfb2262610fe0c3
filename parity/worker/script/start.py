"""Importing Paddle for a script, with its log switched on, and making the device its default."""

from __future__ import annotations

import json
import os
from typing import Callable

from parity.protocol import EAGER_TRACE, WATCH_VARIABLE, DeviceSetUp
from parity.worker.script.diversion import Diversion


def start(import_paddle: Callable[[], None]) -> None:
    orders = json.loads(os.environ[WATCH_VARIABLE])
    if not os.path.isdir(orders["folder"]):  # this process has outlived the command that started it
        return import_paddle()
    stem = os.path.join(orders["folder"], f"{os.uname().nodename}-{os.getpid()}")
    diversion = Diversion(f"{stem}.log")
    os.environ["GLOG_vmodule"] = EAGER_TRACE
    diversion.switch(True)
    import_paddle()

    import paddle

    from parity.worker import device
    from parity.worker.script.steps import Steps

    device.adopt(DeviceSetUp(**orders["device"]))
    paddle.set_device(device.current().device)
    Steps(f"{stem}.calls", diversion, range(orders["start"], orders["start"] + orders["steps"]), orders["stop"]).begin()
