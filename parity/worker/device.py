"""The device that this worker computes on: finding it, and saying what it has."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import platform
import re
import zlib
from dataclasses import dataclass

import numpy as np
import paddle
from paddle.base import core

from parity.errors import Unavailable
from parity.protocol.devices import CINN, DeviceSetUp, Facts
from parity.vocabulary import BUILT_IN, card_of, ipu_model_is_on, type_of


@dataclass(frozen=True)
class Device:
    name: str
    device: str
    simulated: bool
    driver: str

    @property
    def type(self) -> str:
        return type_of(self.device)

    @property
    def is_ipu(self) -> bool:
        """Whether it is an IPU or plays one. Paddle then compiles whole programs, and dispatches no op to a kernel."""
        return self.driver == "ipu"

    @property
    def kernel_backend(self) -> str:
        """What Paddle's kernel keys call it, in lower case."""
        return "onednn" if self.name == "onednn" else self.type.lower()


_current = Device("cpu", "cpu", False, "paddle")


def current() -> Device:
    return _current


def adopt(asked: DeviceSetUp) -> None:
    """Take this as the device under test, and leave Paddle's settings as they are."""
    global _current
    if asked.env.get(CINN) == "1" and not paddle.is_compiled_with_cinn():
        raise Unavailable(f"this Paddle ({paddle.__version__}) is built without CINN")
    os.environ.update(asked.env)
    _current = Device(asked.name, _as_paddle_spells(asked.device), asked.simulated, asked.driver)
    kernels.cache_clear()


def take_card() -> None:
    """Make the runtime open its card, which it may put off until the first tensor."""
    paddle.to_tensor(np.zeros(1, "float32")).numpy()


def wait_for_stream() -> None:
    """Only the current stream is waited for. Another may hold a collective that needs this rank to go on."""
    with contextlib.suppress(TypeError, AttributeError):  # this Paddle has no streams for the device
        paddle.device.current_stream().synchronize()


def cards() -> dict[str, int]:
    """How many cards there are of each device type that this Paddle can drive."""
    counts = {"cpu": 1}
    if paddle.is_compiled_with_cuda() or paddle.is_compiled_with_rocm():
        counts["gpu"] = _count("get_cuda_device_count")
    if paddle.is_compiled_with_xpu():
        counts["xpu"] = _count("get_xpu_device_count")
    if core.is_compiled_with_ipu():
        counts["ipu"] = max(_count("get_ipu_device_count"), int(ipu_model_is_on()))
    for plugin in core.get_all_custom_device_type() or ():
        counts[plugin] = sum(type_of(card) == plugin for card in core.get_available_custom_device() or ())
    return counts


def facts() -> Facts:
    return Facts(
        paddle_version=paddle.__version__,
        paddle_commit=paddle.version.commit,
        python_version=platform.python_version(),
        numpy_version=np.__version__,
        flags={name: value for name, value in os.environ.items() if name.startswith("FLAGS_")},
        kernels=kernels(),
        known_kernels=sorted(registry()),
        plugins={os.path.basename(library): _checksum(library) for library in plugin_libraries()},
        cards=cards()[_current.type],
        card=getattr(paddle.framework._current_expected_place_(), "get_device_id", lambda: 0)(),
        compute_capability=compute_capability(),
    )


def compute_capability() -> int | None:
    """That of an NVIDIA card, with 8.6 as 86. Any other device has none."""
    if _current.type != "gpu" or paddle.is_compiled_with_rocm():
        return None
    major, minor = paddle.device.cuda.get_device_capability(int(card_of(_current.device)[1:] or 0))
    return 10 * major + minor


def plugin_libraries() -> list[str]:
    """The libraries that Paddle tried to load. On import it sets this variable to its own folder, if unset."""
    root = os.environ.get("CUSTOM_DEVICE_ROOT")
    return sorted(glob.glob(os.path.join(glob.escape(root), "*.so"))) if root else []


def _checksum(file: str) -> int:
    checksum = 0
    with open(file, "rb") as library:
        while block := library.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _count(function: str) -> int:
    try:
        return int(getattr(core, function)())
    except Exception:  # a missing driver raises
        return 0


def _as_paddle_spells(device: str) -> str:
    asked, card = type_of(device), card_of(device)
    counts = cards()
    name = next((name for name in counts if name.lower() == asked.lower()), None)
    if name is None:
        lack = f"is not built for the {asked.upper()}" if asked in BUILT_IN else f"has no {asked} plug-in"
        raise Unavailable(f"this Paddle ({paddle.__version__}) {lack}")
    if int(card[1:] or 0) >= counts[name]:
        raise Unavailable(f"Paddle sees {counts[name]} {name} card(s), so there is no {name}{card or ':0'}")
    return name + card


@functools.lru_cache(maxsize=None)
def registry() -> dict[str, list[str]]:
    """The keys of each kernel, on every device. Paddle takes as long to list them as to run a thousand ops."""
    return core._get_registered_phi_kernels("function")


@functools.lru_cache(maxsize=None)
def kernels() -> dict[str, list[str]]:
    """The dtypes in which the device registers each kernel."""
    own = {_current.kernel_backend, _current.kernel_backend + "dnn"}
    table: dict[str, list[str]] = {}
    for kernel, keys in registry().items():
        parsed = (re.findall(r"\w+", key) for key in keys if _current.kernel_backend in key.lower())
        dtypes = sorted({words[-1] for words in parsed if words[0].lower() in own})
        if dtypes:
            table[kernel] = dtypes
    return table
