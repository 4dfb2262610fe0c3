"""What the host and a worker both read in a worker's log: which kernel or entry of the runtime was running."""

from __future__ import annotations

import re

# Paddle says which kernel it chose only in its verbose log, and only if `GLOG_vmodule` is this when it is imported.
TRACE = "api=6,backward_api=6,backward_api_base=6,dygraph_api=6,fused_api=6,fused_backward_api*=6,api_custom_impl=6"
TRACE += ",phi_kernel_instruction=6,onednn_instruction=6,kernel_factory=3,interpreter_util=4,prepared_operator=6"
_LAUNCH = re.compile(
    r"\] (?:op type:)?(\w+)(?: (?:API )?kernel: \{|, expected_kernel_key)|"
    r"\] (?:Begin run op \w+\.(\w+?)_? kernel|Run op onednn_op\.(\w+?)_? infer meta)|"
    r"\] (?:End run|Run) op \w+\.(\w+?)_? kernel"  # oneDNN's instructions say this when they have finished
)


LEGACY_TRACE = f"{TRACE},operator=3"  # for the executor that runs a `.pdmodel` in the predictor
# The same for eager mode alone. Paddle frees this text twice as a process exits, which is harmless only while it fits
# inside a C++ string, in 15 characters. A worker never exits in that way, but a user's script does.
EAGER_TRACE = "*api*=6,k*y=3"
# One of its entries, with the lines in which a kernel's description goes on.
_TRACE_ENTRY = re.compile(r'^I\d{4} [\d:.]+ +\d+ (\w*api\w*|k\w*y)\.\w+:\d+\] .*\n([\t"\]].*\n|\n)*', re.MULTILINE)


def without_trace(log: str) -> str:
    return _TRACE_ENTRY.sub("", log)


_UNBOUND = re.compile(r"op \[\w+\.(\w+?)_?\] kernel \w+ args")  # it is registered with another signature


def raising_kernel(message: str, log: str) -> str | None:
    """The kernel behind an exception of compiled code.

    There is none if the binding refused an argument, or if the dispatcher found none to launch.
    """
    if "pybind/op_function_common.cc" in message or "The kernel with key (CPU" in message:
        return None
    unbound = _UNBOUND.search(message)
    return unbound[1] if unbound else last_kernel(log)


_IN_ONEDNN = re.compile(r"onednn_op\.(\w+) raises")


def left_on_cpu(log: str) -> str:
    """If the log shows that oneDNN raised, a sentence that says so. Otherwise it is empty.

    After one fallback, a graph in bfloat16 may continue in oneDNN's kernels, whose errors are not the device's.
    """
    match = _IN_ONEDNN.search(log)
    return f"Paddle left {match[1]} on the CPU after a fallback, and oneDNN could not run it" if match else ""


def begun_kernels(log: str) -> list[str]:
    return [name for launch in _LAUNCH.findall(log) for name in launch[:3] if name]


def last_kernel(log: str) -> str | None:
    """The kernel that was running at the end of a worker's log, as far as the log tells."""
    running: list[str] = []
    for eager, begun, begun_in_onednn, ended in _LAUNCH.findall(log):
        if eager:
            running = [eager]
        elif not ended:
            running.append(begun or begun_in_onednn)
        elif ended in running:  # a graph's executor has several threads
            running.remove(ended)
    return running[-1] if running else None


# Begins a line of the log that names the entry being called. With no name, the entry has returned.
CALLING = "parity: calling "


def called_entry(log: str) -> str | None:
    """The entry of the runtime that was being called at the end of a worker's log."""
    return [None, *re.findall(f"^{CALLING}(.*)$", log, re.MULTILINE)][-1] or None
