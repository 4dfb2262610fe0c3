"""What every backend says of itself."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from parity.protocol.devices import DeviceSetUp
from parity.settings import Settings
from parity.vocabulary import MODES, OP_MODES, PRECISIONS, card_of

# A process can be forked safely only while it has one thread; and one thread sums in one order.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
CAN_FORK = sys.platform == "linux"


@dataclass(frozen=True)
class Backend:
    """A device, how to start a worker for it, and what it can do. Checks ask these fields, and not the device's name.

    Args:
        name: Its name in test ids, markers and reports.
        device: As `paddle.set_device` takes it.
        python: The interpreter of its workers. None is the host's.
        env: Variables that are set before Paddle is imported.
        late_env: Variables that are set after the import, and so after a fork.
        shell_flags: Whether the `FLAGS_…` of the user's shell reach it.
        modes: The modes that it can run. The first is the usual one.
        precisions: Its dtypes and AMP levels. Those in which it has no kernel are dropped once its worker is up.
        simulated: Whether software stands in for the hardware.
        tf32: Whether it may use TF32 in float32 products.
        arithmetic: What Paddle's own source declares for it, written as for `--parity-arithmetic`.
        on_host: Its kernels that compute on the host, which Paddle's log does not show.
        gradients: Whether its gradients can be read.
        driver: "paddle", or the package under `parity.worker` that compiles whole programs for it.
        reusable: Whether one process may run several cases.
        forkable: Whether it is software, so that new workers can be forked at almost no cost.
        one_of_several: Whether other cards of its type are tested beside it. Discovery sets this.
        is_visited: Whether it is a further card, whose worker ends when the checks move on.
        shares_card: Whether any number of ranks can run on one card, as if each had a host of its own.
        advice: What to try when it is absent.
        op_modes: Those of its modes in which a single op can be checked.
        saves_generator: Whether a checkpoint can hold the state of its random generator.
        for_inference: Whether generated programs run only through its predictor, unless a mode is named.
        plain_scripts: Whether a script can compute on it after `paddle.set_device`, as a reproducer does.
    """

    name: str
    device: str
    python: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    late_env: Mapping[str, str] = field(default_factory=dict, hash=False)
    shell_flags: bool = True
    modes: tuple[str, ...] = MODES
    precisions: tuple[str, ...] = field(default=PRECISIONS, compare=False)
    simulated: bool = False
    tf32: bool = False
    arithmetic: tuple[str, ...] = ()
    on_host: tuple[str, ...] = ()
    gradients: bool = True
    driver: str = "paddle"
    reusable: bool = True
    forkable: bool = False
    one_of_several: bool = field(default=False, compare=False)
    is_visited: bool = field(default=False, compare=False)
    shares_card: bool = False
    advice: str = ""
    op_modes: tuple[str, ...] = OP_MODES
    saves_generator: bool = True
    for_inference: bool = False
    plain_scripts: bool = True

    @property
    def dispatches_kernels(self) -> bool:
        """Whether Paddle picks a registered kernel for each op. If not, it has no kernel table and no fallback."""
        return self.driver == "paddle"

    @property
    def has_runtime(self) -> bool:
        """Whether tensors are copied to it, and wait in its streams."""
        return self.dispatches_kernels and self.device != "cpu"

    @property
    def modes_of_op_checks(self) -> list[str]:
        return [mode for mode in self.modes if mode in self.op_modes]

    @property
    def label(self) -> str:
        """Its name, and its card where that is needed to tell it apart."""
        return self.name + card_of(self.device) if self.one_of_several else self.name

    def declarations(self, settings: Settings) -> tuple[str, ...]:
        """Its declared arithmetic. The CPU has none, and a bundle allows only what it was recorded with."""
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
