"""What a worker is told of its device, and what it says of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Mapping, Sequence

from parity.wire import message

CINN = "ENABLE_CINN_IN_DY2ST"  # the variable that lets CINN compile the graphs of `to_static`


@message
@dataclass(frozen=True)
class DeviceSetUp:
    name: str
    device: str
    simulated: bool
    driver: str
    tf32: bool = False
    env: dict[str, str] = field(default_factory=dict)


@message
@dataclass(frozen=True)
class Facts:
    """What a backend's worker says of itself."""

    paddle_version: str
    paddle_commit: str
    python_version: str
    numpy_version: str
    flags: dict[str, str]
    kernels: dict[str, list[str]]  # the dtypes in which the device registers each
    known_kernels: list[str]  # those that this Paddle has on any device
    plugins: dict[str, int]  # the checksum of each plug-in library
    cards: int = 1  # that are visible
    card: int = 0  # the one that it computes on
    compute_capability: int | None = None  # of an NVIDIA card; 8.6 is 86


@message
@dataclass(frozen=True)
class Launch:
    kernel: str
    dtype: str
    on_device: bool


@message
@dataclass(frozen=True)
class Placement:
    """The kernels that ran on the device and those that fell back to the CPU, each with its dtypes."""

    device: dict[str, list[str]] = field(default_factory=dict)
    fallback: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def from_launches(cls, launches: Iterable[Launch]) -> Placement:
        placement = cls()
        for launch in dict.fromkeys(launches):
            kernels = placement.device if launch.on_device else placement.fallback
            kernels.setdefault(launch.kernel, []).append(launch.dtype)
        return placement

    def __or__(self, other: Placement) -> Placement:
        return Placement(_union(self.device, other.device), _union(self.fallback, other.fallback))

    @property
    def launched(self) -> list[str]:
        return list({**self.device, **self.fallback})


def _union(*maps: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    kernels = sorted(set().union(*maps))
    return {kernel: sorted({dtype for dtypes_of in maps for dtype in dtypes_of.get(kernel, ())}) for kernel in kernels}
