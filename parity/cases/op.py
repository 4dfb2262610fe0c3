"""How an op is declared: what to call, what it means, and which inputs it takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from parity.cases.domains import Domain, Shape, drawn, real
from parity.vocabulary import FLOATS, OP_MODES, VARIANTS

SIGNED = ("int8", "int16", "int32", "int64")
INTEGERS = (*SIGNED, "uint8")
COMPLEX = ("complex64", "complex128")
NUMBERS = FLOATS + INTEGERS
EVERY_DTYPE = (*NUMBERS, "bool", *COMPLEX)
# An op for each `_double_grad` kernel that Paddle registers.
TWICE_DIFFERENTIABLE = (
    "abs", "add", "avg_pool2d", "batch_norm", "batch_norm.half", "celu", "conv2d", "conv3d", "cos", "divide", "elu",
    "instance_norm", "instance_norm.half", "leaky_relu", "log", "matmul", "matmul.broadcast", "multiply", "pow.scalar",
    "relu", "reshape", "rsqrt", "sigmoid", "sin", "softplus", "sqrt", "square", "subtract", "tanh",
)  # fmt: skip
KILLS_THE_CPU = "it is known to crash Paddle's CPU kernel, and each crash costs a process"

Form = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor argument yet to be drawn."""

    shape: Shape
    domain: Domain
    dtype: str | None
    grad: bool
    broadcasts: int = 0  # how many of its leading axes


def tensor(
    *shape: int, domain: Domain = real, dtype: str | None = None, grad: bool = True, broadcasts: bool | int = False
) -> Tensor:
    """A tensor argument whose values will be drawn.

    Args:
        *shape: Its sizes.
        domain: The values that it may take.
        dtype: The default is the domain's dtype, or else the dtype under test.
        grad: Whether its gradient is checked. Pass False for labels and the like.
        broadcasts: Whether its axes may be missing or of size one. A number says how many of the leading ones may.
    """
    return Tensor(shape, domain, dtype or domain.dtype, grad, len(shape) if broadcasts is True else broadcasts)


def given(values: Any, dtype: str | None = None, grad: bool = False) -> Tensor:
    """A tensor argument with exactly these values. `dtype` and `grad` are as for `tensor`."""
    return tensor(*np.shape(values), domain=drawn(lambda random, shape: values), dtype=dtype, grad=grad)


class DtypeUnderTest:
    """An argument that becomes the name of the dtype under test, for an op with no tensor to take it from."""


tested_dtype = DtypeUnderTest()


class call:
    """The arguments of one call. A form returns this to give keywords.

    A form may also return a tuple of positional arguments, or a single argument.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


def unary(domain: Domain = real) -> Form:
    """The form of an op that takes one tensor of any shape, with values from `domain`."""
    return lambda *shape: tensor(*shape, domain=domain)


def binary(left: Domain = real, right: Domain | None = None, broadcast: bool = True) -> dict[str, Form]:
    """The forms of an op that takes two tensors.

    Args:
        left: The values of the first tensor.
        right: The values of the second. The default is `left`.
        broadcast: Whether to try each way of broadcasting too, and not only equal shapes.
    """

    def pair(first: Shape, second: Shape, broadcasts: bool = False) -> tuple[Tensor, Tensor]:
        operand = partial(tensor, broadcasts=broadcasts)
        return operand(*first, domain=left), operand(*second, domain=right or left)

    broadcasts: dict[str, Form] = {
        "row": lambda rows=6, columns=5: pair((rows, columns), (columns,)),
        "smaller-first": lambda rows=6, columns=5: pair((columns,), (rows, columns)),
        "both-broadcast": lambda a=2, b=4, c=5, d=3: pair((a, 1, c, d), (b, 1, d)),
        "middle": lambda a=2, b=4, c=5, d=6: pair((a, b, c, d), (b, 1, d)),
        "scalar": lambda n=7: pair((), (n,)),
    }
    return {"": lambda *shape: pair(shape, shape, broadcast), **(broadcasts if broadcast else {})}


@dataclass(frozen=True, eq=False)
class Op:
    """The declaration from which every check of an op follows. `docs/kernels/ops.md` has examples.

    Args:
        api: Its path under `paddle`.
        truth: NumPy code that takes the same arguments. With None, the truth is Paddle's CPU in float64.
        inputs: A form, which is a function from sizes to arguments. Or a dict of forms by name.
        attrs: The values to try for each attribute, or a list of whole combinations.
        as_declared: The attributes that take only those values. Others, such as `axis`, are also tried at their limits.
        ranks: The lowest and highest rank, for a form that takes `*shape`.
        dtypes: The dtypes in which it is checked.
        grad: Whether its gradients are checked.
        kernel: The kernel under test, or several with the main one first. The default is the API's last name.
        name: Its name in test ids. The default is `api` without `nn.functional.`.
        run: A "module:function" that the worker calls instead of the API.
        reference: With no definition: a user's packed function, which the CPU runs in place of the op itself.
        run_as_api: `run` takes the API's own arguments, so a listed call can use it too.
        composite: It is several kernels, so half precision is rounded between steps.
        holds: `holds(outputs, *args, **kwargs)` gives, by name, the properties that a right result has.
        free: The outputs whose values only `holds` judges, or True for all.
        random: Its outputs are free, the same under one seed, and different from call to call.
        mutates: It writes to its inputs.
        keeps: Those that it must leave as they are even so, by keyword or by position among the tensors.
        view: Its output shares the first input's memory.
        pointwise: Each element of its output depends only on that element of each input.
        rowwise: Each row of its output depends only on that row. Rows lie along `axis`, or the last axis.
        independent_axis: From its arguments, the axis of batch or channels whose slices it treats apart, or None.
        ieee: IEEE 754 defines it, so a zero result must have the right sign.
        widens: The dtypes for which a float32 result is right too.
        origins: For an op with no definition: by a tensor's position, how large the numbers are that it is added to.
        unbounded: For an op with no definition: the CPU is asked however large the inputs are.
        modes: The modes in which it is checked.
        if_registered: It is checked only on a device that has its kernel, since no eager model needs that.
        flags: Paddle's flags, as they are to be set during its calls.
        without: The samples that mean nothing for it, as `{name pattern: reason}`.
        not_on_cpu: The samples that Paddle's CPU must not be given, in the same form.
        only_at_full: The samples that are left to the full level, in the same form.
        largest: The most that any one size may be.
        giant: Whether the full level tries tens of millions of elements.
    """

    api: str
    truth: Callable[..., Any] | None
    inputs: Form | Mapping[str, Form] = field(default_factory=unary)
    _: KW_ONLY
    attrs: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] = ()
    as_declared: Collection[str] = ()
    ranks: tuple[int, int] = (0, 5)
    dtypes: Sequence[str] = FLOATS
    grad: bool = True
    kernel: str | Sequence[str] = ""
    name: str = ""
    run: Any = None
    reference: Any = None
    run_as_api: bool = False
    composite: bool = False
    holds: Callable[..., Mapping[str, Any]] | None = None
    free: Collection[int] | bool = ()
    random: bool = False
    mutates: bool = False
    keeps: Sequence[str | int] = ()
    view: bool = False
    pointwise: bool = False
    rowwise: bool = False
    independent_axis: Callable[..., int | None] | None = None
    ieee: bool = False
    widens: Sequence[str] = ()
    origins: Mapping[int, float] = field(default_factory=dict)
    unbounded: bool = False
    modes: Sequence[str] = OP_MODES
    if_registered: bool = False
    flags: Mapping[str, Any] = field(default_factory=dict)
    without: Mapping[str, str] = field(default_factory=dict)
    not_on_cpu: Mapping[str, str] = field(default_factory=dict)
    only_at_full: Mapping[str, str] = field(default_factory=dict)
    largest: int = 1 << 17
    giant: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or self.api.removeprefix("nn.functional."))

    @property
    def kernels(self) -> tuple[str, ...]:
        return (self.kernel or self.api.rpartition(".")[2],) if isinstance(self.kernel, str) else tuple(self.kernel)

    @property
    def variants(self) -> tuple[str, ...]:
        """The checks that it has: of its outputs, its gradients, and second gradients if Paddle has that kernel."""
        if not self.grad or self.random:
            return VARIANTS[:1]
        return VARIANTS if self.name in TWICE_DIFFERENTIABLE else VARIANTS[:2]

    @property
    def usual_dtype(self) -> str:
        return "float32" if "float32" in self.dtypes else self.dtypes[0]

    @property
    def forms(self) -> Mapping[str, Form]:
        return self.inputs if isinstance(self.inputs, Mapping) else {"": self.inputs}

    @cached_property
    def settings(self) -> list[dict[str, Any]]:
        """The attributes to try, one value at a time."""
        if isinstance(self.attrs, Mapping):
            return [{name: value} for name, values in self.attrs.items() for value in values]
        return [dict(attributes) for attributes in self.attrs]

    @cached_property
    def parameters(self) -> dict[str, list[inspect.Parameter]]:
        return {name: list(inspect.signature(form).parameters.values()) for name, form in self.forms.items()}

    def takes(self, form: str, attribute: str) -> bool:
        """Whether the form receives this attribute."""
        return any(
            parameter.name == attribute and parameter.kind is parameter.KEYWORD_ONLY
            for parameter in self.parameters[form]
        )

    def is_free(self, output: int) -> bool:
        return self.random or (self.free if isinstance(self.free, bool) else output in self.free)

    def call_for(self, form: str, sizes: Shape, attrs: Mapping[str, Any]) -> call | None:
        """The call that a form gives, or None if it says that these sizes and attributes do not go together."""
        taken_by_form = {name for name in attrs if self.takes(form, name)}
        made = self.forms[form](*sizes, **{name: value for name, value in attrs.items() if name in taken_by_form})
        if made is None:
            return None
        made = made if isinstance(made, call) else call(*made) if isinstance(made, tuple) else call(made)
        # A form may override an attribute that it takes. One that starts with an underscore is for the form alone.
        passed = {
            k: v for k, v in attrs.items() if not k.startswith("_") and not (k in taken_by_form and k in made.kwargs)
        }
        return call(*made.args, **{**made.kwargs, **passed})
