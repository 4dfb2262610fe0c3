"""Proof of placement: which kernels ran on the device, in which dtypes, and which fell back to the CPU.

A tensor's place proves nothing, since a fallback's result is copied back to the device. What Paddle's dispatchers
print does, on any device: the kernel key of each eager call, and of each instruction when an executor first runs a
program. So a graph is seen only if its first run is observed.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator

from paddle.base import core

from parity.errors import Blind
from parity.protocol.devices import Launch, Placement
from parity.protocol.log import begun_kernels
from parity.worker import device, log

# Paddle has read it by now. A process that inherited it, such as an extension's build, could abort as it exits.
_VERBOSE = os.environ.pop("GLOG_vmodule", "")
_EAGER_KEY = re.compile(r"\] \w+ API (?:dist branch: )?kernel key: \[(\w+), [^,]+, (\w+)\]")
_EAGER_FALLBACK = re.compile(r"\] missing \w+ kernel: ")
_EAGER_KERNEL = re.compile(r"\] (\w+) (?:API )?kernel: \{")
_EAGER_RAW = re.compile(r"PrepareImpl - kernel name: (\w+_raw) \| kernel key: \((\w+), .*?, (\w+)\)")
_PIR = re.compile(r'kernel_key:<backend:(\w+)\|layout:[^|]*\|dtype:(\w+)>,kernel_name:"(?:custom_op\.)?(\w+)"')
_LEGACY = re.compile(
    r"\] (?:op type:)?(\w+)( : finally selected |, expected_)kernel_key: ?"
    r"\{data_type\[(.*?)\]; data_layout\[(.*?)\]; place\[Place\((\w+)"
)
_CPP_DTYPES = {"float": "float32", "double": "float64", "int": "int32"}
# Instructions that compute nothing, or only shapes and attributes, which belong on the host.
_PLUMBING = re.compile(
    r"(data|feed|fetch\w*|shadow_\w+|memcpy\w*|full_int_array|shape(64)?|share_(data|buffer)\w*|"
    r"load_combine|transfer_layout|onednn_to_paddle_layout)$"
)


class Seen:
    """The launches of an `observe` block, complete once it has ended. In eager mode they are in the calls' order."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def summary(self) -> Placement:
        return Placement.from_launches(self.launches)


_depth = 0
_reported: list[Launch] = []
_interrupted: list[Seen] = []


@contextlib.contextmanager
def observe(from_log: bool = False) -> Iterator[Seen]:
    """Collect the launches of the block.

    After an exception the log is left as it is, so that the host can read which kernel raised. A device that compiles
    whole programs calls `report` with its launches. With `from_log`, only the log is read.
    """
    global _depth
    seen, start, reported = Seen(), log.mark(), len(_reported)
    _depth += 1
    trace(True)
    try:
        yield seen
    except Exception:
        _interrupted[:] = [seen]
        raise
    finally:
        _depth -= 1
        if from_log or not device.current().is_ipu:
            seen.launches.extend(launches_in(log.since(start)))
        if not from_log:
            seen.launches.extend(_reported[reported:])
        if not _depth:
            trace(False)
            _reported.clear()
    if not log.takes_more():
        raise Blind("the log that proves placement cannot be written; the temporary folder may be full")
    if not _depth:
        log.cut(start)


def interrupted() -> Placement | None:
    """What was seen before an exception ended an `observe` block, once. Its fallbacks are in the order of running."""
    if not _interrupted:
        return None
    seen, order = _interrupted.pop().summary(), {name: i for i, name in enumerate(begun_kernels(log.tail()))}
    return Placement(seen.device, dict(sorted(seen.fallback.items(), key=lambda pair: order.get(pair[0], -1))))


def report(launches: list[Launch]) -> None:
    """Add launches that the log does not name: those of a compiled program, and those of sparse kernels."""
    if _depth:
        _reported.extend(launches)


def trace(on: bool) -> None:
    trace_kernels(on)
    core.globals()["FLAGS_print_ir"] = on


def trace_kernels(on: bool) -> bool:
    """Returns whether it could be switched. Paddle 2.6 cannot switch its log off again."""
    if hasattr(core, "set_vlog_level"):
        levels = (entry.split("=") for entry in _VERBOSE.split(","))
        core.set_vlog_level({module: int(level) * on for module, level in levels})
    return hasattr(core, "set_vlog_level")


def launches_in(text: str) -> Iterator[Launch]:
    backend = dtype = ""
    for line in text.splitlines():
        if "kernel" not in line:
            continue
        if key := _EAGER_KEY.search(line):
            backend, dtype = key.groups()
        elif _EAGER_FALLBACK.search(line):
            backend = "CPU"
        elif backend and (kernel := _EAGER_KERNEL.search(line)):
            yield from _launch(kernel[1], dtype, backend)
        elif raw := _EAGER_RAW.search(line):
            yield from _launch(raw[1], raw[3], raw[2])
        elif lowered := _PIR.search(line):
            if not (lowered[3] == "full" and "place:Place(cpu)" in line and device.current().type != "cpu"):
                yield from _launch(lowered[3], lowered[2], lowered[1])  # that `full` holds an attribute
        elif legacy := _LEGACY.search(line):
            yield from _legacy_launch(*legacy.groups())


def _legacy_launch(op: str, how: str, cpp_dtype: str, layout: str, place: str) -> Iterator[Launch]:
    """A predictor logs only the kernel that it hopes for, so the registry must tell whether that fell back."""
    kernel, cpp_dtype = core._get_phi_kernel_name(op), re.sub(r"^.*::|_t$", "", cpp_dtype)
    dtype, where = _CPP_DTYPES.get(cpp_dtype, cpp_dtype), "ONEDNN" if layout == "ONEDNN" else place
    if "expected" in how and where == "cpu" and dtype == "int32" and device.current().name != "cpu":
        return iter(())  # it computes a shape, which belongs on the host
    spellings = (kernel + end for end in ("", "_raw", "_infer", "_with_xshape"))
    if (
        "expected" in how
        and where != "ONEDNN"
        and not any(dtype in device.kernels().get(spelling, ()) for spelling in spellings)
    ):
        where = "cpu"
    return _launch(kernel, dtype, where)


def is_plumbing(kernel: str) -> bool:
    return bool(_PLUMBING.match(kernel))


def _launch(kernel: str, dtype: str, backend: str) -> Iterator[Launch]:
    on_cpu = backend.lower() == "cpu"
    if not is_plumbing(kernel) and not (on_cpu and (kernel, dtype) == ("assign_raw", "int64")):  # a shape's copy
        own, hosts = device.current().kernel_backend, ("cpu", "onednn")
        yield Launch(kernel, dtype, on_device=backend.lower() == own if own in hosts else backend.lower() not in hosts)
