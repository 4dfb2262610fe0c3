"""How an op is declared: what to call, what it means, and which inputs it takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from parity.cases.domains import Domain, Shape, drawn, real
from parity.vocabulary import FLOATS, MODES, VARIANTS

SIGNED = ("int8", "int16", "int32", "int64")
INTEGERS = (*SIGNED, "uint8")
COMPLEX = ("complex64", "complex128")
NUMBERS = FLOATS + INTEGERS
EVERY_DTYPE = (*NUMBERS, "bool", *COMPLEX)
# An op for each `_double_grad` kernel that Paddle registers.
TWICE_DIFFERENTIABLE = (
    "abs", "add", "avg_pool2d", "batch_norm", "batch_norm.half", "celu", "conv2d", "conv3d", "cos", "divide", "elu",
    "instance_norm", "instance_norm.half", "leaky_relu", "log", "matmul", "matmul.broadcast", "multiply", "pow.scalar",
    "relu", "rsqrt", "sigmoid", "sin", "softplus", "sqrt", "square", "subtract", "tanh",
)  # fmt: skip

Form = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor argument yet to be drawn."""

    shape: Shape
    domain: Domain
    dtype: str | None
    grad: bool


def tensor(*shape: int, domain: Domain = real, dtype: str | None = None, grad: bool = True) -> Tensor:
    """In the dtype under test, unless this or the domain names one. `grad=False` is for labels and the like."""
    return Tensor(shape, domain, dtype or domain.dtype, grad)


def given(values: Any, dtype: str | None = None, grad: bool = False) -> Tensor:
    """A tensor with these very values."""
    return tensor(*np.shape(values), domain=drawn(lambda random, shape: values), dtype=dtype, grad=grad)


class DtypeUnderTest:
    """An argument that becomes the name of the dtype under test, for an op with no tensor to take it from."""


tested_dtype = DtypeUnderTest()


class call:
    """What a form returns to give keywords. A tuple stands for positional arguments, and anything else for one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


def unary(domain: Domain = real) -> Form:
    return lambda *shape: tensor(*shape, domain=domain)


def binary(left: Domain = real, right: Domain | None = None, broadcast: bool = True) -> dict[str, Form]:
    """Two tensors: of one shape, then in each way of broadcasting."""

    def pair(first: Shape, second: Shape) -> tuple[Tensor, Tensor]:
        return tensor(*first, domain=left), tensor(*second, domain=right or left)

    broadcasts: dict[str, Form] = {
        "row": lambda rows=6, columns=5: pair((rows, columns), (columns,)),
        "smaller-first": lambda rows=6, columns=5: pair((columns,), (rows, columns)),
        "both-broadcast": lambda a=2, b=4, c=5, d=3: pair((a, 1, c, d), (b, 1, d)),
        "middle": lambda a=2, b=4, c=5, d=6: pair((a, b, c, d), (b, 1, d)),
        "scalar": lambda n=7: pair((), (n,)),
    }
    return {"": lambda *shape: pair(shape, shape), **(broadcasts if broadcast else {})}


@dataclass(frozen=True, eq=False)
class Op:
    """One declaration, from which every check of an op follows. `docs/kernels/ops.md` explains each field."""

    api: str  # its path under `paddle`
    truth: Callable[..., Any] | None  # NumPy code with the same arguments; None is Paddle's CPU in float64
    inputs: Form | Mapping[str, Form] = field(default_factory=unary)  # from sizes to arguments
    _: KW_ONLY
    attrs: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] = ()  # values to try, or whole combinations
    ranks: tuple[int, int] = (0, 5)  # for a form that takes `*shape`
    dtypes: Sequence[str] = FLOATS
    grad: bool = True
    kernel: str | Sequence[str] = ""  # the main one first; by default it is named as the API is
    name: str = ""  # by default the API's path, without `nn.functional.`
    run: Any = None  # "module:function" to call in the worker instead of the API
    run_as_api: bool = False  # `run` takes the API's own arguments, so it serves for a listed call too
    composite: bool = False  # it is several kernels, so half precision is rounded between steps
    holds: Callable[..., Mapping[str, Any]] | None = None  # properties, from (outputs, *args, **kwargs)
    free: Collection[int] | bool = ()  # the outputs of which only `holds` judges the values
    random: bool = False  # its outputs are free, the same under one seed and different from call to call
    mutates: bool = False  # it writes to its inputs
    view: bool = False  # its output shares the first input's memory
    pointwise: bool = False  # each element of its output depends on that element of each input alone
    rowwise: bool = False  # the same for each row along the last axis, unless an `axis` says otherwise
    ieee: bool = False  # IEEE 754 defines it, and so the sign of a zero result
    widens: Sequence[str] = ()  # the dtypes for which a float32 result is right too
    modes: Sequence[str] = MODES
    without: Mapping[str, str] = field(default_factory=dict)  # samples that mean nothing for it: name pattern, why
    not_on_cpu: Mapping[str, str] = field(default_factory=dict)  # the same for those that only a device can take
    largest: int = 1 << 17  # the most that any one size may be
    giant: bool = False  # whether the full level tries tens of millions of elements

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or self.api.removeprefix("nn.functional."))

    @property
    def kernels(self) -> tuple[str, ...]:
        return (self.kernel or self.api.rpartition(".")[2],) if isinstance(self.kernel, str) else tuple(self.kernel)

    @property
    def variants(self) -> tuple[str, ...]:
        """Its checks: of its outputs, its gradients, and theirs where Paddle has a kernel for those."""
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
        return [dict(each) for each in self.attrs]

    @cached_property
    def parameters(self) -> dict[str, list[inspect.Parameter]]:
        return {name: list(inspect.signature(form).parameters.values()) for name, form in self.forms.items()}

    def is_free(self, output: int) -> bool:
        return self.random or (self.free if isinstance(self.free, bool) else output in self.free)

    def call_for(self, form: str, sizes: Shape, attrs: Mapping[str, Any]) -> call | None:
        """None where the form says that these sizes and attributes do not go together."""
        seen = {each.name for each in self.parameters[form] if each.kind is each.KEYWORD_ONLY}
        made = self.forms[form](*sizes, **{name: value for name, value in attrs.items() if name in seen})
        if made is None:
            return None
        made = made if isinstance(made, call) else call(*made) if isinstance(made, tuple) else call(made)
        # The form has the last word on an attribute that it has seen; one with an underscore is for it alone.
        passed = {k: v for k, v in attrs.items() if not k.startswith("_") and not (k in seen and k in made.kwargs)}
        return call(*made.args, **{**made.kwargs, **passed})
