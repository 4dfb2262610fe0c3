"""What the host and a worker say to each other. Both sides import this, so it needs only NumPy and Python 3.8."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any, Iterable, Mapping, Sequence, TypeVar

import numpy as np

from parity.wire import message

Self = TypeVar("Self", bound="Roundoffs")

# Calling a function


@message
@dataclass(frozen=True)
class Request:
    function: str  # `module:function`
    arguments: dict[str, Any]


@message
@dataclass(frozen=True)
class Reply:
    """A function's value. A generator sends one for each item, and then an empty one that is `last`."""

    value: Any = None
    last: bool = True


@message
@dataclass(frozen=True)
class Raised:
    """An exception, in place of a reply."""

    type: str
    message: str
    traceback: str
    deliberate: bool  # it is one of `parity.errors`, and is raised again on the host
    in_suite: bool  # it is a mistake in our own code, in which no device had a part
    native: bool  # compiled code threw it, as a kernel does
    missing: str | None = None  # as for an `Answer`
    placement: Placement | None = None  # of what was being observed, with the last fallback to begin at the end


def gist(type: str, text: str) -> str:
    """An exception in one line. Paddle's messages wrap their point in call stacks."""
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    point = next((line for line in lines if re.match(r"\(\w+\) |\w+Error: ", line)), lines[0])
    return f"{type}: {point[:400]}"


# Devices and placement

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
    def of(cls, launches: Iterable[Launch]) -> Placement:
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


# The runtime

CALLING = (
    "parity: calling "  # begins a line of the log that names the entry being called; with no name, it has returned
)


def called_entry(log: str) -> str | None:
    """The entry of the runtime that was being called at the end of a worker's log."""
    return [None, *re.findall(f"^{CALLING}(.*)$", log, re.MULTILINE)][-1] or None


@message
@dataclass(frozen=True)
class Probed:
    """What one sample of a probe showed."""

    sample: str
    size: int = 0  # the bytes that it copied
    wrong: str = ""  # in which way
    entry: str = ""  # the one at fault, if that is not the probe's own
    blind: str = ""  # why a fault could not have been seen


# Ops

POISON = 0x5B  # what new memory is filled with: a byte that no right result is made of


@message
@dataclass(frozen=True, eq=False)
class Array:
    """A tensor argument. `layout` is how it lies in memory: contiguous, transposed or sliced."""

    data: np.ndarray
    grad: bool = False
    layout: str = "contiguous"


def spec_shapes(arrays: Sequence[Array], unknown_axes: Sequence[Sequence[int]]) -> list[list[int | None]]:
    """The arrays' shapes as a graph declares them, with None for each unknown size."""
    pairs = zip(arrays, unknown_axes or [()] * len(arrays))
    return [[None if i in axes else size for i, size in enumerate(array.data.shape)] for array, axes in pairs]


@message
@dataclass(frozen=True)
class Slot:
    """Where a call's arguments hold the array at this index."""

    index: int


@message
@dataclass(frozen=True)
class Stretch:
    """The arrays at these positions hold two equal periods along their first axis. The device gets `periods` of them.

    Of each output it returns two again: the first, and the one that differs most from it.
    """

    arrays: list[int]
    periods: int


@message
@dataclass(frozen=True)
class OpCall:
    """A sample as a worker takes it. `parity.cases.samples.Sample` explains the fields."""

    arguments: tuple[Any, Any]
    arrays: list[Array]
    upstream: Array | None
    unused: list[int]
    aliasing: str
    second_order: bool = False
    unknown_axes: Sequence[Sequence[int]] = ()
    earlier: Sequence[Array] = ()
    stretch: Stretch | None = None
    guarded: bool = False


@message
@dataclass
class Answer:
    """What one call gave: `values`, or else why there are none. Bundles store these fields by name."""

    values: list[Any] | None = None  # outputs or gradients
    changed: list[int] = field(default_factory=list)  # the inputs that were written to
    again: list[list[Any]] = field(default_factory=list)  # other values that the same call gave
    reseeded: list[list[Any]] = field(default_factory=list)  # under the same seed, then from the next call
    raised: str = ""
    crashed: str = ""
    kernel: str | None = None  # the one that raised or crashed
    unsupported: str = ""  # why it could not run: a kernel, a function or an argument is not there
    unsupported_on_device: bool = False  # what is not there is a kernel, which the device could have had
    absent: bool = False  # the call does not exist here, as an in-place variant may not
    missing: str | None = None  # a kernel that the device lacks, and that another kernel tried to call
    sticky: bool = False  # after this call, calls that had worked raise too
    untried: bool = False  # it was not made, since the calls before it lost their workers and gave no answer
    in_forward: bool = False  # a gradient was asked for, and it raised before the backward pass began
    overrun: str = ""  # how it wrote outside its tensors
    leaked: int = 0  # the bytes that each such call leaves allocated
    early: bool = False  # it read its inputs while the stream had still to write them


@message
@dataclass(frozen=True)
class Answers:
    answers: list[Answer]
    placement: Placement
    crash: Answer | None = None  # one that the calls caused together, and none of them alone
    parameters: list[str] = field(default_factory=list)  # the names of the function's positional ones
    custom: list[str] = field(default_factory=list)  # the C++ extensions' ops and the `PyLayer`s that it called


@message
@dataclass(frozen=True)
class ProgramAnswer:
    """What the script of a generated program gave. `names` are those of its values."""

    answer: Answer
    names: list[str]
    placement: Placement


# Ops as a model calls them. A recording stores these by position, so a change to them needs a new format.

RECORDING_FORMAT = 2  # format 1 lacks `Unseen`, `Losses` and the last fields of a `Tally`, which have defaults
DRAWS = "it draws random numbers"  # why a launch has no truth
IN_GRAPH = "the ops inside to_static or a program cannot be seen"
STOPPED = ".stopped"  # the suffix of a process's log once watching has had to stop there; the reason comes before it
UNCAUGHT = "uncaught exception: "  # begins the last line of the log of a watched process that ended in one
WATCH_VARIABLE = "PARITY_WATCH"  # tells the processes of a watched script what to record, and where
# Among a call's arguments: the start of a dtype's name, the device itself, and a tensor that has no memory yet.
DTYPE, PLACE, UNSET = "dtype:", "place:", "unset:"
CUSTOM = "custom"  # the name of an observation of a user's own op, whose arguments are its truth
CUSTOM_GAP = "it is a custom op, and "  # begins the reason why one was not judged
EXTENSION = "_paddle_cpp_extension_"  # begins the name of the module that Paddle writes for a C++ extension
RUN_VARIABLE = "PARITY_RUN"  # tells the workers of one run from those of another
ADD_IN_TURN = "add_in_turn"  # the name of a call that is not Paddle's: it adds a list of tensors, one `add` at a time
# The ops that compute from their arguments alone. Others are never recorded, and never run for a recording.
RECORDABLE = re.compile(
    r"__[a-z]+__|c_identity|(?!.*(save|load|file|print|program|send|recv|sync_|dist_|barrier|comm_|shadow|feed|fetch|share_))"
    r"(?!c_|mp_|py_|all_(gather|reduce|to)|(broadcast|reduce)(_|_scatter)?$|memcpy)[a-z]\w*"
)


def is_in_place(name: str) -> bool:
    """Whether it is the in-place variant of an op, as `relu_` is and the operator `__add__` is not."""
    return name.endswith("_") and not name.endswith("__")


def writes_to_input(name: str) -> bool:
    return name in ("batch_norm", "__setitem__", "rnn") or is_in_place(name)


@message
@dataclass(frozen=True)
class Site:
    """Where a call was made. The file is the innermost one that is not Paddle's."""

    step: int
    layer: str = ""
    file: str = ""
    line: int = 0


@message
@dataclass(frozen=True)
class Observation:
    """A call of one of `paddle._C_ops` or of a tensor's operator, with what the device returned for it.

    A large call is cut down to a smaller one that has some of the same results. With an `upstream`, `values` are the
    gradients of the arrays that want one.
    """

    name: str
    arguments: tuple[Any, Any]
    arrays: list[Array]  # as the kernel got them, so after AMP's casts
    whole_shapes: list[list[int]]  # of the arrays, before they were cut
    outputs: dict[int, str]  # the dtype of each result that is judged or differentiated, by its position
    launches: list[Launch]
    site: Site
    values: list[Any] = field(default_factory=list)
    upstream: Array | None = None  # the gradients of `outputs`, flat and end to end
    changed: list[int] = field(default_factory=list)  # the arrays that the call wrote to, and should not have
    overflowed: bool = False  # it made a NaN or an infinity from finite inputs
    raised: str = ""
    in_backward: bool = False
    repeats_launch: bool = False  # another observation, of another gradient, has counted this launch

    @property
    def repeatable(self) -> bool:
        """Whether another call would give the same. A dropout would draw another mask than the one recorded."""
        return "kept" not in self.arguments[1]


@message
@dataclass(frozen=True)
class Tally:
    """All that was launched while one step was recorded, whether or not an observation covers it."""

    step: int
    launches: list[tuple[Launch, int]]
    skipped: dict[str, str]  # why a kernel's launch has no observation
    graphs: dict[str, int] = field(default_factory=dict)  # format 1 has here the calls of each graph that was not seen
    loss_scaled: bool = False
    fell_back: Sequence[str] = ()  # the kernels that ran on the CPU because the device has none
    raised: dict[str, str] = field(default_factory=dict)  # the exception of each kernel that raised in a backward pass
    harmless: Sequence[tuple[Launch, int, str]] = ()  # how many of `launches` cannot matter, and why
    one_call: bool = False  # it covers only calls that were the first of their kind, between the watched steps
    blind: bool = False  # the script has turned off the log, so that launches may be missing


@message
@dataclass(frozen=True)
class Unseen:
    """Something that a watched script ran, and whose launches could not be recorded."""

    name: str
    why: str


@message
@dataclass(frozen=True)
class Losses:
    """The loss of each of some steps, watched or not."""

    steps: list[int]
    values: np.ndarray


@message
@dataclass(frozen=True)
class Watched:
    """The first entry of a process's recording."""

    format: int
    rank: int | None
    paddle: str


# Training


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


# Inference


@message
@dataclass(frozen=True)
class Export:
    """The files of an exported model."""

    program: str  # a `.json` or a `.pdmodel`
    weights: str | None


@message
@dataclass(frozen=True)
class Optimised:
    """What a predictor made of a graph."""

    passes: list[tuple[str, int]]  # in order, each with the number of places that it matched
    placement: Placement

    @property
    def ran(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.passes))

    @property
    def fired(self) -> list[str]:
        return list(dict.fromkeys(name for name, matches in self.passes if matches))


@message
@dataclass(frozen=True)
class Predicted:
    outputs: list[np.ndarray]
    placement: Placement


# Collectives

POINT_TO_POINT = ("send", "batch_isend_irecv")


def entry_of_call(name: str, is_sender: bool) -> str:
    """The plug-in's entry behind a call of `paddle.distributed`. Paddle makes some calls of sends and receives."""
    if name in (*POINT_TO_POINT, "gather", "scatter"):
        return "xccl_send" if is_sender else "xccl_recv"
    return "xccl_" + {"barrier": "all_reduce", "alltoall": "all_to_all", "alltoall_single": "all_to_all"}.get(
        name, name
    )


@message
@dataclass(frozen=True)
class CollectiveCall:
    """One rank's part in a sample. `parity.cases.collectives.Sample` explains the last fields."""

    name: str
    group: list[int]
    in_subgroup: bool
    inputs: list[np.ndarray]  # one, or one for each peer
    output_shapes: list[tuple[int, ...]]
    peers: list[int]  # of a point-to-point call's inputs, and then of its outputs
    sized: bool  # whether the call is told the sizes of the parts
    dtype: str
    op: str
    root: int
    form: str
    layout: str
    manner: str

    @property
    def is_in_place(self) -> bool:
        return self.name in ("all_reduce", "reduce", "broadcast")


@message
@dataclass(frozen=True)
class Exchange:
    """What one rank put into a call, and got out of it. All ranks are given by their numbers in the whole job."""

    name: str
    rank: int
    group: list[int]
    op: str
    root: int
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    peers: Sequence[int] = ()
    damage: str = ""  # how it wrote where it should not have
    key: str = ""  # in a recording, the same for all the ranks' parts in one call
    site: Site | None = None
    unjudged: str = ""  # why its outputs could not be read
