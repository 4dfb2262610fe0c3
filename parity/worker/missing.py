"""Telling a kernel that is not there from one that is, and raises. The words of an exception alone cannot."""

from __future__ import annotations

import dis
import os
import re
import traceback
from types import TracebackType
from typing import Any, Iterator

import paddle

from parity.errors import Unsupported
from parity.protocol.requests import gist
from parity.worker import device
from parity.worker.capability import is_beyond

_NO_KERNEL = re.compile(
    r"kernel.*(is not registered|not found|fail to fallback|should not be empty|are registered in)|"
    r"does not have kernel|no kernels which are registered|kernel output args \(0\) defs",
    re.IGNORECASE,
)
_REFUSED = re.compile(
    r"only support.* (CUDA|GPU)|data type of .* must be|Check data type error|FLAGS_use_stride_kernel is closed|"
    r"(not |un)support(ed|s)? (the )?(data ?type|dtype)|(data ?type|dtype).* (not |un)support",
    re.IGNORECASE,
)
# Kernels that the CPU registers, but that only raise, or that need to be told a GPU's architecture.
_STUB = re.compile(
    r"(Do not support \w+ for cpu kernel|arch only support|only supports GPU)[\s\S]*/kernels/(fusion/)?cpu/"
)
_SOURCE = re.compile(r"\(at (\S+):\d+\)")
# The parts of Paddle that choose a kernel or build a graph, and so run before any kernel does.
_DISPATCH = re.compile(
    r"paddle/(phi/(core/kernel_factory|api/|infermeta/)|fluid/(eager|framework|imperative|pir|pybind)/)"
)
_OF_ANOTHER_PACKAGE = re.compile(r"(module '(?!paddle)[\w.]+'|'(?!paddle)\w+(\.\w+)+' object) has no attribute")
_NOT_IN_PADDLE = re.compile(
    r"module 'paddle[\w.]*((?<!legacy)' has no attribute '|' has no attribute '(fused|sparse)_)\w+'"
)
_NO_FLOAT8 = re.compile(r"data type 'float8\w+' not understood")
# The APIs whose CPU kernel kills a process without AVX-512, with each name that the kernel has had.
_NEED_AVX512 = {
    "fused_rms_norm": ("fused_rms_norm_quant", "rms_norm"),
    "fused_layer_norm": ("fused_bias_residual_layernorm",),
}
_KEY = re.compile(r"\(\w+, [^,]+, (\w+)\) of (?:kernel )?`(\w+)`")


def missing_kernel(error: BaseException) -> str | None:
    """The line in which Paddle's dispatcher says that it found no kernel, if the registry bears that out.

    A kernel that refuses the card is missing too, if the card's compute capability bears that out.
    """
    if (capability := device.compute_capability()) and is_beyond(capability, str(error)):
        return f"it needs another compute capability than {capability / 10}: {gist(type(error).__name__, str(error))}"
    if _STUB.search(str(error)):
        return str(error).strip().splitlines()[0]
    line = _line(error, _NO_KERNEL)
    key = _KEY.search(line or "")
    # The registry also lists the kernels that make views, and those may have been switched off.
    has_views = all(paddle.get_flags("FLAGS_use_stride_kernel").values())
    return None if key and has_views and key[1] in device.kernels().get(key[2], ()) else line


def missing_inside(error: BaseException) -> str | None:
    """The kernel that another one looked up and did not find, as Paddle's views look up `contiguous`."""
    key = _KEY.search(str(error)) if _NO_KERNEL.search(str(error)) and is_native(error) else None
    return key[2] if key and key[1] not in device.kernels().get(key[2], ()) else None


def refusal(error: BaseException) -> str | None:
    """The line in which Paddle turns down a dtype or a device, before it has come to any kernel."""
    return _line(error, _REFUSED)


def absent_function(error: BaseException) -> str | None:
    """The words in which this Paddle, or this build of it, says that it has no such function or dtype."""
    words = _NO_FLOAT8 if isinstance(error, TypeError) else _NOT_IN_PADDLE
    match = words.search(str(error)) if isinstance(error, (AttributeError, TypeError)) else None
    return match[0] if match else None


def unfit_on_cpu(api: str, dtype: str) -> str | None:
    """Why a call must not be made, if it would come to a CPU kernel that only some processors survive."""
    names = _NEED_AVX512.get(api.rpartition(".")[2], ())
    kernel = next((name for name in names if hasattr(paddle._C_ops, name)), None)
    if kernel is None or (device.current().type != "cpu" and dtype in device.kernels().get(kernel, ())):
        return None
    return f"it would come to the CPU's kernel `{kernel}`, which kills a process without AVX-512"


def broken_installation(error: BaseException) -> str | None:
    """Why Paddle's own Python code cannot use a package beside it, which is absent or of the wrong version."""
    frames = traceback.extract_tb(error.__traceback__)
    importer = [frame.filename for frame in frames if not frame.filename.startswith("<frozen importlib")][-1:]
    mismatch = isinstance(error, AttributeError) and _OF_ANOTHER_PACKAGE.match(str(error))
    if (mismatch or isinstance(error, ImportError)) and any(map(_in_paddle, importer)):
        return f"Paddle {paddle.__version__} does not work with the packages installed beside it: {error}"
    return None


def is_native(error: BaseException) -> bool:
    """Whether compiled code threw it. Python code may have wrapped it since, as `to_static` does."""
    return any(not _raised_at(cause.__traceback__) for cause in _chain(error))


def before_kernels(error: BaseException) -> bool:
    """Whether Paddle's own code raised it, before it had come to any kernel."""
    if is_native(error):
        source = _SOURCE.search(str(error))
        return bool(source and _DISPATCH.search(source[1]) and "/kernels/" not in source[1])
    return all(_in_paddle(_raised_at(cause.__traceback__)) for cause in _chain(error))


def _line(error: BaseException, words: re.Pattern[str]) -> str | None:
    lines = str(error).splitlines() if before_kernels(error) else ()
    return next((line.strip() for line in lines if words.search(line)), None)


def _in_paddle(file: str) -> bool:
    return file.startswith(os.path.dirname(paddle.__file__) + os.sep) or file == "<string>"  # to_static uses exec


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _raised_at(entry: TracebackType | None) -> str:
    """The file of the `raise` statement that began a traceback; empty if it began in a call of compiled code."""
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None:
        return ""
    code = entry.tb_frame.f_code
    return code.co_filename if dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS" else ""


def exported(module: Any, name: str) -> Any:
    if not hasattr(module, name):
        raise Unsupported(f"Paddle {paddle.__version__} has no {name}")
    return getattr(module, name)
