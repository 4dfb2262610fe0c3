"""Run an unmodified training script on a device, and judge each op on the values that it really got.

    parity watch --device npu -- python train.py -c config.yaml

The command is trusted code. If it fails, its exit status is passed on; otherwise the status is 1 if an op is wrong,
and 5 if none was judged on the device.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterable
from dataclasses import replace

from parity.backends.base import Backend
from parity.commands._options import add_settings, named_backends, settings_from
from parity.commands._outcome import conclude, reporting
from parity.diagnose.doctor import Doctor
from parity.errors import UsageError
from parity.judge.arithmetic import Arithmetic
from parity.known.entries import load
from parity.report.document import Report
from parity.report.environment import describe
from parity.report.folder import Folder
from parity.runner import discovery
from parity.runner.discovery import Discovery
from parity.runner.lab import Lab
from parity.settings import path
from parity.vocabulary import type_of
from parity.watch import script
from parity.watch.recording import Recording
from parity.watch.verdicts import Verdicts, summary_lines

_NOTHING_SEEN = (
    "no op was seen. The command must run Python with Paddle, for at least as many steps as --start skips; "
    "and it must keep the PYTHONPATH that it is given, so not reset that or pass -E, -I or -S to Python"
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="-- COMMAND...")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="how many steps to judge (default 3)")
    parser.add_argument("--start", type=int, default=0, metavar="STEP", help="the first of them, counted from 0")
    parser.add_argument("--stop", action="store_true", help="end the script after them")
    parser.add_argument("--record", type=path, metavar="DIR", help="only record, to be judged elsewhere")
    parser.add_argument("--from", dest="recorded", type=path, metavar="DIR", help="judge that recording")
    add_settings(parser, "devices", "simulate", "python", "timeout", "known", "strict", "arithmetic", "report")


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    command = args.script[1:] if args.script[:1] == ["--"] else args.script
    _check_usage(args, command, len(settings.devices))
    Arithmetic.declared(settings.arithmetic)
    known = load(settings.known) if settings.known else None
    settings = replace(settings, python=settings.python or (script.interpreter_of(command) if command else None))
    with reporting(settings.report) as folder, Lab(settings) as lab:
        if args.recorded:
            recording = Recording.open(args.recorded)
            backend = _device(lab) if settings.devices else None
            environment = describe(lab, Discovery([backend] if backend else []))
            verdicts = Verdicts(lab, _as_run(backend, recording), recording)
        else:
            backend = _device(lab)
            environment = describe(lab, Discovery([backend]))
            lab.worker(backend).close()  # the card may admit only one process
            recording = Recording.create(args.record or lab.scratch / "recording", script.about(command, backend))
            verdicts = Verdicts(lab, _as_run(backend, recording), recording)
            with script.running(recording, backend, range(args.start, args.start + args.steps), args.stop) as process:
                while not args.record and process.poll() is None:
                    _warn(verdicts.catch_up())
                    time.sleep(0.05)
        if args.record:
            return _recorded(recording)
        _warn(verdicts.catch_up())
        results = list(verdicts.results(known))
        doctor = Doctor(lab)
        results = [doctor.of_watched(each, _as_run(backend, recording) if backend else None) for each in results]
        environment |= {"named": [recording.about.backend], "watch": verdicts.account()}
        return _conclude(Report(environment, results), recording, folder, live=not args.recorded)


def _check_usage(args: argparse.Namespace, command: list[str], devices: int) -> None:
    if bool(command) == bool(args.recorded) or (args.recorded and args.record):
        raise UsageError("give either a command, as in `parity watch --device npu -- python train.py`, or --from DIR")
    if args.steps < 1 or args.start < 0:
        raise UsageError("--steps must be at least 1, and --start at least 0")
    if devices > 1 or (command and not devices):
        raise UsageError("name one device with --device; the script's own launcher may use several of its cards")
    if args.record and args.parity_report:
        raise UsageError("--record judges nothing, so give --report to `parity watch --from` instead")


def _device(lab: Lab) -> Backend:
    device_type = type_of(discovery.canonical(lab.settings.devices[0]))
    if "eager" not in discovery.as_declared(device_type, lab.settings).modes:
        raise UsageError("this backend runs only graphs, whose ops cannot be watched; try `parity check`")
    return named_backends(lab)[0]


def _as_run(backend: Backend | None, recording: Recording) -> Backend:
    """The backend as the script used it, which is with the arithmetic of Paddle's default settings."""
    recorded = recording.about.as_backend()
    if backend and backend.name != recorded.name:
        raise UsageError(f"{recording.folder} was recorded on {recorded.name}, not on {backend.name}")
    return replace(backend, arithmetic=recorded.arithmetic) if backend else recorded


def _warn(lines: Iterable[str]) -> None:
    for line in lines:
        print(f"parity: {line}", file=sys.stderr, flush=True)


def _recorded(recording: Recording) -> int:
    seen = next(recording.unread_entries(), None) is not None
    _warn([f"recorded; judge it with `parity watch --from {recording.folder}`" if seen else _NOTHING_SEEN])
    return _script_status(recording) or (0 if seen else 5)


def _conclude(report: Report, recording: Recording, folder: Folder | None, live: bool) -> int:
    status = _script_status(recording)
    if status:
        report.errors.append(f"the script exited with status {status}")
    else:
        report.errors += [f"{file} ends inside an entry" for file in recording.cut_short()]
    account = report.environment["watch"]
    print("\n".join(summary_lines(account)) if account["ranks"] else _NOTHING_SEEN)
    own = conclude(report, folder)
    return status if status and live else own


def _script_status(recording: Recording) -> int:
    """The script's exit status as a shell gives it, with 128 added to a signal's number."""
    status = recording.about.status or 0
    return status if status >= 0 else 128 - status
