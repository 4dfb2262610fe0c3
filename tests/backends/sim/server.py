"""Runs each requested test function in a fork of this process, and answers with its exit status and output."""

import ctypes
import functools
import json
import os
import runpy
import signal
import sys
import tempfile
import traceback

import paddle

from parity.backends.sim.build import LIBRARY

library = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY))
library.parity_sim_set_faults.restype = ctypes.c_char_p
library.parity_sim_take_changed.restype = ctypes.c_int64
load = functools.cache(runpy.run_path)


def plant(text):
    if refusal := library.parity_sim_set_faults(text.encode()):
        raise ValueError(refusal.decode())


def run(test, arguments, output):
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    paddle.disable_signal_handler()
    signal.alarm(120)
    try:
        test(**arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


provided = {"paddle": paddle, "plant": plant, "changed": library.parity_sim_take_changed}
for line in sys.stdin:
    path, name, arguments, asked = json.loads(line)
    test = load(path)[name]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        if (child := os.fork()) == 0:
            run(test, {**arguments, **{name: provided[name] for name in asked}}, output)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        print(json.dumps([status, output.read()]), flush=True)
