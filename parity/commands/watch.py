"""Run an unmodified training script on a device, and judge each op on the values that it really got.

    parity watch --device npu -- python train.py -c config.yaml

The command is trusted code. If it fails, its exit status is passed on; otherwise the status is 1 if an op is wrong,
and 5 if the device computed something that was not judged, or nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from parity.backends.base import Backend
from parity.commands._options import DEVICE, GATE, add_settings, named_backends, settings_from
from parity.commands._outcome import conclude, judging
from parity.errors import ParityError, UsageError
from parity.judge.arithmetic import Arithmetic
from parity.report.document import Report
from parity.report.environment import describe
from parity.report.folder import Folder
from parity.result import Result
from parity.runner import discovery
from parity.runner.discovery import Discovery
from parity.runner.pool import WorkerPool
from parity.settings import path
from parity.verdict.exit import Status
from parity.vocabulary import type_of
from parity.watch import script
from parity.watch.account import account_of, summary_lines
from parity.watch.recording import Recording
from parity.watch.verdicts import Verdicts, must_be_tested

_NOTHING_SEEN = (
    "no op was seen. The command must run Python with Paddle, for at least as many steps as --start skips; "
    "and it must keep the PYTHONPATH that it is given, so not reset that or pass -E, -I or -S to Python"
)
_BLIND = (
    "Paddle's log, which is the only proof of what ran on the device, stayed empty. "
    "The script may have turned it off, or the disk may be full"
)
_FIRST_STEPS = 3
_SECONDS_UNSAVED = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="-- COMMAND...")
    parser.add_argument("--steps", type=int, metavar="N", help="judge only so many steps in a row (with --start, 3)")
    parser.add_argument("--start", type=int, metavar="STEP", help="the first of them, counted from 0")
    parser.add_argument("--stop", action="store_true", help="end the script after them")
    parser.add_argument("--record", type=path, metavar="DIR", help="only record, to be judged elsewhere")
    parser.add_argument("--from", dest="recorded", type=path, metavar="DIR", help="judge that recording")
    add_settings(parser, *DEVICE, *GATE)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    command = args.script[1:] if args.script[:1] == ["--"] else args.script
    _check_usage(args, command, len(settings.devices))
    Arithmetic.declared(settings.arithmetic)
    settings = replace(settings, python=settings.python or (script.interpreter_of(command) if command else None))
    with judging(settings) as (session, folder):
        pool = session.pool
        if args.recorded:
            recording = Recording.open(args.recorded)
            backend = _device(pool) if settings.devices else None
            environment = describe(pool, Discovery([backend] if backend else []))
            verdicts = Verdicts(session, _as_run(backend, recording), recording)
        else:
            backend = _device(pool)
            environment = describe(pool, Discovery([backend]))
            pool.worker(backend).close()  # the card may admit only one process
            place = args.record or pool.scratch / "recording"
            recording = Recording.create(place, script.about(command, backend), is_kept=bool(args.record))
            verdicts = Verdicts(session, _as_run(backend, recording), recording)
            with script.running(recording, backend, _window(args), args.stop) as process:
                if not args.record:
                    _judge_along(process, verdicts, recording, environment, folder)
        if args.record:
            return _recorded(recording)
        _warn(verdicts.catch_up())
        _save_unfinished(verdicts, recording, environment, folder)  # a diagnosis takes a while
        report = _report(verdicts.results(has_device=bool(backend)), verdicts, recording, environment)
        report.errors, account = _errors(recording, verdicts), report.environment["watch"]
        lines = summary_lines(account) if account["ranks"] else [_NOTHING_SEEN]
        status = conclude(report, folder, settings.known, lines)
        return status if args.recorded else _script_status(recording) or status


def _window(args: argparse.Namespace) -> range | None:
    """The steps that the user asks for. With none, the whole run is watched."""
    if args.start is None and args.steps is None and not args.stop:
        return None
    return range(args.start or 0, (args.start or 0) + (args.steps or _FIRST_STEPS))


def _judge_along(
    process: subprocess.Popen[bytes],
    verdicts: Verdicts,
    recording: Recording,
    environment: dict[str, Any],
    folder: Folder | None,
) -> None:
    """A fault is in the report before it is printed, so that it is there however this process ends."""
    due = time.monotonic() + _SECONDS_UNSAVED
    while process.poll() is None:
        for line in verdicts.catch_up():
            _save_unfinished(verdicts, recording, environment, folder)
            _warn([line])
        if (began := time.monotonic()) > due:
            _save_unfinished(verdicts, recording, environment, folder)
            due = time.monotonic() + _SECONDS_UNSAVED * max(1, 10 * (time.monotonic() - began))
        time.sleep(0.05)


def _save_unfinished(
    verdicts: Verdicts, recording: Recording, environment: dict[str, Any], folder: Folder | None
) -> None:
    """A full disk may have room again by the end."""
    if folder:
        with contextlib.suppress(ParityError):
            folder.finish(replace(_report(verdicts.results_so_far(), verdicts, recording, environment), finished=False))


def _report(found: Iterable[Result], verdicts: Verdicts, recording: Recording, environment: dict[str, Any]) -> Report:
    results = list(found)
    required = [result.id for result in results if must_be_tested(result)]
    own = {"named": [recording.about.backend], "required": required, "watch": account_of(recording.about, verdicts)}
    return Report(environment | own, results)


def _check_usage(args: argparse.Namespace, command: list[str], devices: int) -> None:
    if bool(command) == bool(args.recorded) or (args.recorded and args.record):
        raise UsageError("give either a command, as in `parity watch --device npu -- python train.py`, or --from DIR")
    if (args.steps is not None and args.steps < 1) or (args.start or 0) < 0:
        raise UsageError("--steps must be at least 1, and --start at least 0")
    if devices > 1 or (command and not devices):
        raise UsageError("name one device with --device; the script's own launcher may use several of its cards")
    if args.record and args.parity_report:
        raise UsageError("--record judges nothing, so give --report to `parity watch --from` instead")


def _device(pool: WorkerPool) -> Backend:
    device_type = type_of(discovery.canonical(pool.settings.devices[0]))
    if "eager" not in discovery.as_declared(device_type, pool.settings).modes:
        raise UsageError("this backend runs only graphs, whose ops cannot be watched; try `parity check`")
    return named_backends(pool)[0]


def _as_run(backend: Backend | None, recording: Recording) -> Backend:
    """The backend as the script used it, which is with the arithmetic of Paddle's default settings."""
    recorded = recording.about.as_backend()
    if backend and backend.name != recorded.name:
        raise UsageError(f"{recording.folder} was recorded on {recorded.name}, not on {backend.name}")
    return replace(backend, arithmetic=recorded.arithmetic) if backend else recorded


def _warn(lines: Iterable[str]) -> None:
    for line in lines:
        with contextlib.suppress(OSError):  # the terminal may have gone
            print(f"parity: {line}", file=sys.stderr, flush=True)


def _recorded(recording: Recording) -> int:
    seen = next(recording.unread_entries(), None) is not None and not recording.stops()
    _warn(f"the recording lacks the rest of the run: {why}" for why in recording.stops())
    if not recording.stops():
        _warn([f"recorded; judge it with `parity watch --from {recording.folder}`" if seen else _NOTHING_SEEN])
    _warn(recording.deaths().values())
    return _script_status(recording) or (
        Status.FAILED if recording.deaths() else Status.OK if seen else Status.NOTHING_RAN
    )


def _errors(recording: Recording, verdicts: Verdicts) -> list[str]:
    status = _script_status(recording)
    errors = [f"the script exited with status {status}"] if status else list(recording.damage())
    return errors + [_BLIND] * any(audit.was_blind for audit in verdicts.audits.values())


def _script_status(recording: Recording) -> int:
    """The script's exit status as a shell gives it, with 128 added to a signal's number."""
    status = recording.about.status or 0
    return status if status >= 0 else 128 - status
