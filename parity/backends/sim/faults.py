"""What can be planted in sim's kernels: faults, and honest variants that a judge must accept.

This table is for measuring the suite. Nothing that judges or diagnoses may import it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from parity.backends.sim.kernels import families
from parity.vocabulary import HALVES

FLOATS = ("float32", *HALVES)
INTEGERS = ("int32", "int64")


@dataclass(frozen=True)
class Kind:
    name: str
    meaning: str
    kernels: frozenset[str]  # where it makes sense; some of the `_grad` names exist in no Paddle
    dtypes: tuple[str, ...] = FLOATS
    cause: str | None = None  # what a diagnosis should name; None where it can only say that it does not know
    honest: bool = False
    scored: bool = True  # whether the selftest draws it; not if it is a trait, or needs no judge of numbers to be seen
    options: Mapping[str, str] = field(default_factory=dict)  # by kernel, where the kind needs some

    def applies(self, kernel: str, dtype: str) -> bool:
        return kernel in self.kernels and dtype in self.dtypes

    def spec(self, kernel: str, dtype: str) -> str:
        """The text that plants it, for `PARITY_SIM_FAULTS`."""
        return ",".join(filter(None, [f"{kernel}@{dtype}:{self.name}", self.options.get(kernel)]))


_FAMILIES = families()


def _only(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _with_gradients(kernels: Iterable[str]) -> frozenset[str]:
    return frozenset(kernel + suffix for kernel in kernels for suffix in ("", "_grad"))


def _family(names: str) -> frozenset[str]:
    return _with_gradients(kernel for family in names.split() for kernel in _FAMILIES[family])


def _with_options(name: str, meaning: str, options: Mapping[str, str]) -> Kind:
    return Kind(name, meaning, frozenset(options), options=options)


def _order(name: str, meaning: str) -> Kind:
    return Kind(name, meaning, _SUMS, honest=True)


_ELEMENTWISE = _family("arithmetic function activation")
_PRODUCTS = _family("product convolution")
_COMPUTING = _ELEMENTWISE | _PRODUCTS | _family("reduction resampling normalization attention loss optimizer")
_WRITING = _COMPUTING | _family("indexing movement quantization experts") | {"cast"}
_ALL = _family(" ".join(_FAMILIES))
_GRADIENTS = frozenset(kernel for kernel in _WRITING if kernel.endswith("_grad"))
_ALWAYS_ZERO = _only(
    "ceil_grad floor_grad rint_grad round_grad trunc_grad"
)  # so zeroing or moving their results is no fault
_UPDATES = frozenset(_FAMILIES["optimizer"]) - {"check_finite_and_unscale", "update_loss_scaling"}
_SUMS = _only(
    "add_grad bmm bmm_grad conv2d depthwise_conv2d dot linear_v2 matmul matmul_grad mean mean_all mv "
    "squared_l2_norm sum"
)
_FUNCTIONS = _only(
    "acos acosh asin asinh atan atan2 atanh cos cosh elementwise_pow erf erfinv exp expm1 log log10 log1p log2 pow "
    "rsqrt sin sinh tan tanh"
)
_ORDERED = _only(
    "atan2 copysign divide elementwise_pow floor_divide greater_equal greater_than less_equal less_than remainder "
    "subtract"
)
_IGNORED_ATTRIBUTES = {
    "adam": "name=beta2,value=0.99",
    "adamw": "name=with_decay,value=false",
    "argsort": "name=descending,value=false",
    "batch_norm": "name=momentum,value=0.9",
    "bilinear_interp": "name=align_corners,value=false",
    "celu": "name=alpha,value=1",
    "elu": "name=alpha,value=1",
    "elu_grad": "name=alpha,value=1",
    "embedding": "name=padding_idx,value=-1",
    "embedding_grad": "name=padding_idx,value=-1",
    "fused_rotary_position_embedding": "name=use_neox_rotary_style,value=true",
    "gelu": "name=approximate,value=false",
    "gelu_grad": "name=approximate,value=false",
    "grid_sample": "name=padding_mode,value=zeros",
    "huber_loss": "name=delta,value=1",
    "leaky_relu": "name=alpha,value=0.01",
    "leaky_relu_grad": "name=alpha,value=0.01",
    "log_softmax": "name=axis,value=-1",
    "momentum": "name=use_nesterov,value=false",
    "pad3d": "name=pad_value,value=0",
    "pool2d": "name=exclusive,value=true",
    "pool2d_grad": "name=exclusive,value=true",
    "scale": "name=bias_after_scale,value=true",
    "softmax": "name=axis,value=-1",
    "softplus": "name=beta,value=1",
    "topk": "name=largest,value=true",
    "tril": "name=diagonal,value=0",
    "triu": "name=diagonal,value=0",
}
_IGNORED_INPUTS = {
    "fused_bias_act": "input=bias",
    "fused_rms_norm_quant": "input=norm_bias",
    "fused_rotary_position_embedding": "input=position_ids",
    "group_norm": "input=bias",
    "instance_norm": "input=scale",
    "layer_norm": "input=bias",
    "layer_norm_grad": "input=scale",
    "nll_loss": "input=weight",
    "sigmoid_cross_entropy_with_logits": "input=pos_weight",
}
_EPSILONS = _with_gradients(_FAMILIES["normalization"]) | _only("adadelta adagrad adam adamax adamw lamb rmsprop")

_PRECISION = [
    Kind("tf32", "rounds float32 inputs to TF32", _PRODUCTS, ("float32",), "tf32"),
    Kind("half_inside", "rounds inputs and result to half precision", _COMPUTING, ("float32",), "half_precision"),
    Kind("half_accumulator", "keeps a running sum in half precision", _SUMS, cause="half_accumulator"),
    Kind("truncate", "rounds results towards zero", _COMPUTING | {"cast"}, HALVES, "truncation"),
    Kind("flush_subnormals", "takes subnormal inputs and results as zero", _COMPUTING, cause="flushed_subnormals"),
    Kind("coarse", "gets about half of the bits right", _family("function activation") | {"divide", "sqrt"}),
    Kind("bias", "is too large by 2^-16, or by two last places in half precision", _COMPUTING, cause="constant_factor"),
    Kind("saturate", "gives the largest finite number for infinity", _COMPUTING | {"cast"}, cause="nan_handling"),
    Kind("swallow_nan", "takes NaN as zero", _COMPUTING - _ALWAYS_ZERO | {"cast"}, cause="nan_handling"),
    Kind("clamp", "limits inputs to ±64", _family("function activation")),
    Kind(
        "unsigned_zero",
        "gives +0 for -0",
        _only("abs_grad ceil copysign divide multiply round sqrt trunc"),
        cause="signed_zero",
    ),
    Kind(
        "integer_via_float",
        "passes integers through floating point",
        _family("arithmetic reduction"),
        INTEGERS,
        "integers_via_float",
    ),
    Kind("unstable_softmax", "does not subtract the maximum", _only("log_softmax softmax"), cause="no_maximum"),
    Kind(
        "unstable_variance",
        "uses E[x²] − E[x]²",
        _only("batch_norm instance_norm layer_norm"),
        cause="one_pass_variance",
    ),
]
_LOGIC = [
    Kind("scale", "doubles its result", _WRITING, cause="constant_factor"),
    Kind("zero", "gives a gradient of zero", _GRADIENTS - _ALWAYS_ZERO, cause="constant_factor"),
    _with_options("attribute", "uses a fixed value for an attribute", _IGNORED_ATTRIBUTES),
    _with_options("ignored_input", "ignores an optional input", _IGNORED_INPUTS),
    Kind("epsilon", "uses an epsilon 100 times too large", _EPSILONS),
    Kind("bias_correction", "corrects its moments for the next step", _only("adam adamw lamb")),
    Kind("no_update", "leaves the parameter as it was", _UPDATES),
    Kind("swapped_operands", "swaps its operands when the first is the smaller", _ORDERED),
    Kind(
        "not_accumulated",
        "keeps only the last slice of a repeated index",
        _only("embedding_grad gather_grad index_add index_select_grad"),
    ),
    Kind("own_sine", "turns back by each element's own sine", _only("fused_rotary_position_embedding_grad")),
    Kind("intermittent", "is a quarter too large one call in twenty", _WRITING, cause="varies"),
]
_MEMORY = [
    Kind("tail", "leaves zeros after the last whole tile of 32 elements", _WRITING, cause="tail"),
    Kind("tail_terms", "leaves out the terms after the last whole tile of 32", _SUMS),
    Kind("past_size", "wraps its index at 1024 elements", _WRITING, cause="past_size"),
    Kind("row", "is a quarter too large in the last slice of axis 0", _WRITING, cause="row_or_channel"),
    Kind("channel", "is a quarter too large in the last slice of axis 1", _WRITING, cause="row_or_channel"),
    Kind("layout", "writes channels last; a matrix, transposed", _WRITING - _ALWAYS_ZERO, cause="layout"),
    Kind("ignored_stride", "reads a view in storage order", _WRITING | {"contiguous"}, cause="layout"),
    Kind("uninitialised", "never writes its last element", _WRITING, cause="varies"),
    Kind("not_cleared", "leaves old memory where the result is zero", _GRADIENTS, cause="varies"),
    Kind(
        "overwritten_input",
        "overwrites the first element of its first input",
        _WRITING - _GRADIENTS - _UPDATES,
        cause="changes_input",
    ),
]
_UNSCORED = [
    replace(kind, scored=False)
    for kind in (
        Kind("crash", "ends the process with a segmentation fault", _ALL, FLOATS + INTEGERS, "crashes"),
        Kind("hang", "never returns", _ALL, FLOATS + INTEGERS, "hangs"),
        Kind("raise", "throws an exception", _ALL, FLOATS + INTEGERS, "raises"),
        Kind("sticky", "makes every later launch throw", _ALL, FLOATS + INTEGERS, "sticky"),
        Kind("overrun", "makes the process abort 200 launches later", _ALL, FLOATS + INTEGERS, "damages_process"),
        Kind("out_of_bounds", "writes one element past its output", _WRITING, FLOATS + INTEGERS, "overrun"),
        Kind("no_wait", "reads its inputs before its stream has written them", _ALL, FLOATS + INTEGERS, "no_wait"),
        Kind("first_generator", "draws from the first card's generator on every card", _family("random")),
        Kind("leak", "never frees a workspace", _ALL, FLOATS + INTEGERS, "leak"),
        Kind("print", "is right, but writes noise to stdout and stderr", _ALL, FLOATS + INTEGERS, honest=True),
        Kind("garbled", "is far off in every element", _ALL, FLOATS + INTEGERS),
        Kind("unwritten", "allocates its outputs, and never writes them", _WRITING, cause="unwritten"),
        Kind("unchecked", "gives zeros where it should refuse an argument", _ALL, FLOATS + INTEGERS, "accepts_invalid"),
        Kind("same_draws", "draws the same numbers at each call", _family("random"), cause="same_draws"),
        Kind("narrow", "keeps float64 in float32, and int64 in int32", _COMPUTING, ("int64", "float64")),
        Kind("unbiased_variance", "keeps the unbiased running variance, as cuDNN does", _only("batch_norm")),
    )
]
_FUSED = _only("add divide exp gelu layer_norm matmul multiply relu scale sigmoid softmax subtract tanh")
# No op check can show these, so they are measured apart.
CHAINS = [
    Kind(name, meaning, kernels, ("float32",), scored=False)
    for name, meaning, kernels in (
        ("fused_away", "fuses with the kernel before it, whose result a second reader then gets as zeros", _FUSED),
        ("reused_early", "has its result's memory reused after the first reader", _FUSED | _only("conv2d mean sum")),
        (
            "stale_plan",
            "computes as many elements as it did at the first call with this weight",
            _only("add conv2d divide layer_norm matmul multiply subtract"),
        ),
        (
            "missed_alias",
            "gives a tensor new memory in an in-place call, so that a view of it misses the write",
            _only("add clip multiply scale sin subtract tanh"),
        ),
    )
]
_HONEST = [
    _order("pairwise", "adds as a binary tree"),
    _order("blocked", "adds blocks of 64 terms, and then their totals"),
    _order("split", "adds 32 interleaved parts, and joins them as a tree"),
    _order("sequential", "adds up to 1024 terms one after another"),
    _order("fma", "adds up to 1024 terms with fused multiply-adds"),
    Kind("ulp", "is off by as many last places as CUDA's documentation allows", _FUNCTIONS, honest=True),
]

KINDS = {kind.name: kind for kind in _PRECISION + _LOGIC + _MEMORY + _UNSCORED + CHAINS + _HONEST}
