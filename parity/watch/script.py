"""Starting the user's command so that each of its Python processes records its ops."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import filelock

import parity
from parity.backends.base import Backend
from parity.errors import UsageError
from parity.protocol.log import without_trace
from parity.protocol.recording import WATCH_VARIABLE
from parity.watch.recording import Recording, RecordingInfo

_STARTUP = Path(parity.__file__).with_name("worker") / "script" / "startup"
_BLINDING = ("GLOG_minloglevel", "GLOG_log_prefix", "GLOG_logtostderr")  # they would hide or change the log of launches


def interpreter_of(command: Sequence[str]) -> str | None:
    """The command's own Python, if it starts with one that is not in this environment."""
    program = shutil.which(command[0])
    if not program:
        raise UsageError(f"cannot run {command[0]!r}: there is no such executable file")
    program = os.path.abspath(program)
    is_ours = os.path.dirname(program) == os.path.dirname(sys.executable)
    return program if re.fullmatch(r"python[\d.]*", os.path.basename(program)) and not is_ours else None


def about(command: Sequence[str], backend: Backend) -> RecordingInfo:
    # The script keeps Paddle's own settings, under which an NVIDIA card may use TF32.
    tf32 = backend.name in ("gpu", "xpu") and not backend.simulated and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    arithmetic = [*backend.arithmetic, "tf32"] if tf32 else list(backend.arithmetic)
    return RecordingInfo(list(command), backend.name, backend.device, backend.simulated, arithmetic)


@contextlib.contextmanager
def running(
    recording: Recording, backend: Backend, window: range | None, stop: bool
) -> Iterator[subprocess.Popen[bytes]]:
    """The script has the terminal, and Ctrl-C is for it to act on. When it has ended, the recording says how.

    Unless the recording is kept, the block must read it along, since the script waits when much is unread.
    """
    reader = filelock.FileLock(recording.folder / "reader")
    instructions = {
        "folder": str(recording.folder.absolute()),
        "reader": None if recording.is_kept else reader.lock_file,
        "device": asdict(backend.set_up),
        "window": window and [window.start, window.stop],
        "stop": stop,
    }
    env = {
        **{name: value for name, value in os.environ.items() if name not in _BLINDING},
        **{name: value for name, value in backend.env.items() if name.startswith(("CUSTOM_DEVICE", "PARITY_SIM"))},
        WATCH_VARIABLE: json.dumps(instructions),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
    }
    if backend.name == "cpu":
        del env["CUSTOM_DEVICE_ROOT"]
    try:
        script = subprocess.Popen(recording.about.command, env=env)
    except OSError as error:
        raise UsageError(f"cannot run {recording.about.command[0]!r}: {error.strerror}") from None
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: script.terminate()),
    }
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under `nohup`
        handlers[signal.SIGHUP] = signal.signal(signal.SIGHUP, lambda *_: script.send_signal(signal.SIGHUP))
    try:
        with contextlib.nullcontext() if recording.is_kept else reader:
            yield script
    finally:
        status = script.wait()  # an error of ours must not cost the user's run
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for file in recording.logs():  # a process that died has left its last words there
            with contextlib.suppress(OSError):
                sys.stderr.write(without_trace(file.read_text(errors="replace")))
        recording.finish(status)
