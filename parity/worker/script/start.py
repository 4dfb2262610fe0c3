"""Importing Paddle for a script, with its log switched on, and making the device its default."""

from __future__ import annotations

import atexit
import json
import os
import sys
from typing import Callable, NoReturn

from parity.protocol import EAGER_TRACE, UNCAUGHT, WATCH_VARIABLE, DeviceSetUp, gist
from parity.worker.script.diversion import Diversion
from parity.worker.script.output import Output, stem_in


def start(import_paddle: Callable[[], None]) -> None:
    orders = json.loads(os.environ[WATCH_VARIABLE])
    if not os.path.isdir(orders["folder"]):  # this process has outlived the command that started it
        return import_paddle()
    log = f"{stem_in(orders['folder'])}.log"
    diversion = Diversion(log)
    os.environ["GLOG_vmodule"] = EAGER_TRACE
    diversion.switch(True)
    import_paddle()

    import paddle

    from parity.worker import device
    from parity.worker.script.steps import Steps

    device.adopt(DeviceSetUp(**orders["device"]))
    paddle.set_device(device.current().device)
    watched = range(orders["start"], orders["start"] + orders["steps"])
    steps = Steps(Output(orders["folder"], paddle.__version__), diversion, watched, orders["stop"])
    _at_the_end(steps.finish, log)
    steps.begin()


def _at_the_end(finish: Callable[[], None], log: str) -> None:
    """The log is deleted only after an orderly end, so that the host can tell a death whatever a shell returns."""
    pid, exit_at_once = os.getpid(), os._exit

    def end() -> None:
        if os.getpid() != pid or not os.path.exists(log):
            return
        finish()
        if error := getattr(sys, "last_value", None):
            with open(log, "a") as file:
                print(UNCAUGHT + gist(type(error).__name__, str(error)), file=file)
        else:
            os.unlink(log)

    def end_and_exit(status: int) -> NoReturn:
        try:
            if not status:
                end()
        finally:
            exit_at_once(status)

    atexit.register(end)
    os._exit = end_and_exit
