"""What every backend says of itself."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from parity.protocol import DeviceSetUp
from parity.settings import Settings
from parity.vocabulary import MODES, PRECISIONS, card_of

# A process can be forked safely only while it has one thread; and one thread sums in one order.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
CAN_FORK = sys.platform == "linux"


@dataclass(frozen=True)
class Backend:
    name: str
    device: str  # as `paddle.set_device` takes it
    python: str | None = None  # None is the host's interpreter
    env: Mapping[str, str] = field(default_factory=dict, hash=False)  # set before Paddle is imported
    late_env: Mapping[str, str] = field(default_factory=dict, hash=False)  # set after it, so after a fork
    shell_flags: bool = True  # whether the `FLAGS_…` of the user's shell reach it
    modes: tuple[str, ...] = MODES
    precisions: tuple[str, ...] = field(default=PRECISIONS, compare=False)  # narrowed once its worker is up
    simulated: bool = False
    tf32: bool = False
    arithmetic: tuple[str, ...] = ()  # what Paddle's own source declares for it, as --parity-arithmetic would
    on_host: tuple[str, ...] = ()  # its kernels that compute on the host, which no log of Paddle's shows
    gradients: bool = True  # whether they can be read
    driver: str = "paddle"  # "ipu" where programs go through IpuStrategy
    reusable: bool = True  # whether one process may run several cases
    forkable: bool = False  # whether it is software, whose new processes are forks and cost next to nothing
    one_of_several: bool = field(default=False, compare=False)  # other cards of its type are tested beside it
    advice: str = ""  # what to try when it is absent

    @property
    def label(self) -> str:
        """Its name, and its card where that is needed to tell it apart."""
        return self.name + card_of(self.device) * self.one_of_several

    def declarations(self, settings: Settings) -> tuple[str, ...]:
        """Its declared arithmetic. Nothing holds for the CPU, and a bundle has only what it was recorded with."""
        own = () if settings.bundle else self.arithmetic
        return () if self.name == "cpu" else (*own, *settings.arithmetic, *(["tf32"] if self.tf32 else ()))

    @property
    def set_up(self) -> DeviceSetUp:
        return DeviceSetUp(self.name, self.device, self.simulated, self.driver, self.tf32, dict(self.late_env))


@dataclass(frozen=True)
class Target:
    """One place and way to run a case."""

    backend: Backend
    mode: str
    precision: str
    lacks: str = field(default="", compare=False)  # the mode or precision, if it was asked of a backend without it

    @property
    def id(self) -> str:
        label = self.backend.label + ("(simulated)" if self.backend.simulated and self.backend.name != "sim" else "")
        return f"{label}-{self.mode}-{self.precision}"
