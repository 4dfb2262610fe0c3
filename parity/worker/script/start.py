"""Importing Paddle for a script, with its log switched on, and making the device its default."""

from __future__ import annotations

import json
import os
from typing import Callable

from parity.protocol.devices import DeviceSetUp
from parity.protocol.log import EAGER_TRACE
from parity.protocol.recording import WATCH_VARIABLE
from parity.worker.script.output import Output
from parity.worker.script.stderr_redirect import StderrRedirect


def start(import_paddle: Callable[[], None]) -> None:
    orders = json.loads(os.environ[WATCH_VARIABLE])
    if not os.path.isdir(orders["folder"]):  # this process has outlived the command that started it
        return import_paddle()
    output = Output(orders["folder"], orders["reader"])
    try:
        redirect: StderrRedirect | None = StderrRedirect(output.log)
        os.environ["GLOG_vmodule"] = EAGER_TRACE
    except OSError as error:
        redirect = None
        output.stop(str(error.strerror))
    import_paddle()

    import paddle

    from parity.worker import device

    device.adopt(DeviceSetUp(**orders["device"]))
    paddle.set_device(device.current().device)
    if redirect:
        from parity.worker.script.process import Process

        Process(orders, output, redirect)
