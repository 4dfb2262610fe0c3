"""What a training check says to the device's worker and to the reference's, and what they answer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any, Mapping, Sequence, TypeVar

import numpy as np

from parity.protocol.collectives import Exchange
from parity.protocol.devices import Placement
from parity.protocol.recording import Observation, Tally
from parity.wire import message

Self = TypeVar("Self", bound="Roundoffs")


class State(Enum):
    """The kind of a tensor in a training run. Its key is `kind/name`, by the name that the model gives it."""

    PARAMETER = "param"
    BUFFER = "buffer"
    MASTER = "master"
    GRADIENT = "grad"
    SCALER = "scaler"
    OTHER = ""  # a loss, a held-out output, or an optimizer's accumulator

    def key(self, name: str) -> str:
        return f"{self.value}/{name}"

    def named(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors of this kind, by name."""
        return {name_of(key): value for key, value in tensors.items() if kind_of(key) is self}


_STATES = {state.value: state for state in State}
WEIGHTS = (State.PARAMETER, State.BUFFER)
LOSS_SCALE = State.SCALER.key("scale")


def kind_of(key: str) -> State:
    return _STATES.get(key.partition("/")[0], State.OTHER)


def name_of(key: str) -> str:
    return key.partition("/")[2]


def master_of(key: str) -> str:
    """The key of a parameter's master weight. Any other tensor stands for itself."""
    return State.MASTER.key(name_of(key)) if kind_of(key) is State.PARAMETER else key


@message
@dataclass(frozen=True)
class Job:
    """What to train. `parity.cases.training.Workload` explains the fields."""

    model: dict
    loss: dict | None
    optimizer: dict
    batches: list
    mode: str
    precision: str
    seed: int
    steps: int
    steps_per_epoch: int
    weights: dict = field(default_factory=dict)  # initial parameters and buffers, by their names in the model
    held_out: list = field(default_factory=list)
    keys: Sequence[str] = ()  # of a batch's arrays, if it was a dict
    metrics: dict | None = None
    accumulate: int = 1
    by_epoch: Sequence[int] = ()
    scaler: dict | None = None  # GradScaler's arguments; None where the loss is not scaled
    options: dict = field(default_factory=dict)
    unbiased_variance: bool = False  # of the running statistics that the reference should keep
    observed_steps: int = 0  # of each process, in which its ops are recorded


@message
@dataclass(frozen=True)
class NamedModel:
    """What the source of a model that a command line names provides."""

    parts: list[str]  # among the arguments of `parity.train`
    batches: list  # its first ones, each a tuple or a dict of arrays
    specs: list  # the shape and dtype of each input that a saved model declares


@message
@dataclass(frozen=True)
class RunStart:
    """A training process's state before its first step."""

    state: dict[str, Any]
    restores_optimizer: bool
    lost: list[str]  # the checkpoint's keys that saving again, straight after loading, would leave out


@message
@dataclass
class StepRecord:
    """What one update showed."""

    losses: dict[str, float]  # as `Objective` names them, averaged over the accumulated batches
    gradients: Any  # by parameter name: unscaled, before clipping and decay. None on a device that hides them
    draws: Any = None  # the random numbers drawn, for the reference to replay
    rates: dict[str, float] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # after the update
    evaluation: list | None = None  # the loss and output of each held-out batch
    placement: Placement = field(default_factory=Placement)
    reader_seconds: float = 0.0
    step_seconds: float = 0.0
    observed: list[Observation | Tally] = field(default_factory=list)  # of its ops, in the first steps of eager mode
    exchanges: list[Exchange] = field(default_factory=list)  # with the other ranks, since the last step


@message
@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor. The ranks' parts lie end to end along this axis."""

    axis: int
    values: np.ndarray


@message
@dataclass(frozen=True)
class RunEnd:
    next_step: StepRecord | None  # after saving, the step that the run would have taken next
    notes: list[str]


@message
@dataclass(frozen=True)
class Roundoffs:
    """The unit roundoffs of a precision. `declared` has those of the kernels that match each pattern."""

    unit: float  # of each op's result
    wide: float  # inside an optimizer
    accumulator: float
    operand: float  # of a matrix product's inputs, where they are cut short
    underflow: float  # an absolute error
    largest: float
    gain: float  # how many times honest rounding a probe's noise is
    loss_scale: float = 1.0
    declared: Sequence[tuple[str, Roundoffs]] = ()

    def for_kernels(self: Self, kernels: Sequence[str]) -> Self:
        matching = [own for pattern, own in self.declared if any(fnmatchcase(kernel, pattern) for kernel in kernels)]
        if not matching:
            return self
        names = ("unit", "accumulator", "operand", "underflow")
        return replace(
            self, **{name: max(getattr(roundoffs, name) for roundoffs in (self, *matching)) for name in names}
        )


@message
@dataclass(frozen=True)
class Probe:
    """One noisy run of the reference. Those numbered 2k and 2k + 1 are opposite."""

    roundoffs: Roundoffs
    number: int
    seed: int


@message
@dataclass(frozen=True)
class ReferenceInfo:
    """What the reference learned when it built a job."""

    obstacle: str  # why the model cannot run in float64; empty if it can
    searches: bool  # whether the optimizer evaluates the loss itself
    optimizers: list[str]  # their classes' names
    loss: str  # what is taken as the loss, in words


@message
@dataclass(frozen=True)
class TrueStep:
    truth: dict[str, Any]  # losses, gradients and buffers
    rates: dict[str, float]  # of schedulers that never stopped


@message
@dataclass(frozen=True)
class TrueEvaluation:
    truth: dict[str, Any]
    shown: dict[str, Any]  # the device's results, under the same keys
    metrics: dict[str, float]  # of the device's results


@message
@dataclass(frozen=True)
class TrueUpdate:
    truth: dict[str, Any]
    skipped: list[bool]  # for each optimizer, whether its gradients overflowed
    clipped_by: float


@message
@dataclass(frozen=True)
class ProbeShift:
    """How far a probe moved each tensor, and the largest magnitudes that it met."""

    by: dict[str, float]
    largest_activation: float
    largest_gradient: float


@message
@dataclass(frozen=True)
class InferredGradient:
    """A gradient that was read back from the state `witness`, which moves by `slope` times it."""

    witness: str
    slope: float
    gradient: np.ndarray
    truth: np.ndarray


@message
@dataclass(frozen=True)
class WrongStatement:
    """The first statement of a user's model that Paddle gets wrong, and a `rewrite` that avoids it if one is known."""

    file: str
    line: int
    what: str  # is wrong, or makes it so
    got: float
    want: float
    rewrite: str


@message
@dataclass(frozen=True)
class Slopes:
    """What finite differences say of the reference's gradient."""

    wrong: WrongStatement | None
    unchecked: str = ""  # why they can say nothing


@message
@dataclass(frozen=True)
class FreeRun:
    losses: np.ndarray
    metrics: list[dict[str, float]]
