"""The catalogue's ops in PyTorch, by name, with Paddle's arguments. Only those that PyTorch has a function for."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

Api = Callable[..., Any]
APIS: dict[str, Api] = {}


def with_keywords(function: Api, **names: str) -> Api:
    """The function, taking Paddle's names for its keywords."""
    names = {"axis": "dim", "epsilon": "eps", **names}
    return lambda *args, **kwargs: function(*args, **{names.get(key, key): value for key, value in kwargs.items()})


def alike(module: Any, names: str, adapt: Callable[[Api], Api] = with_keywords) -> None:
    APIS.update({name: adapt(getattr(module, name)) for name in names.split()})


def reduction(function: Api) -> Api:
    return lambda x, axis=None, **more: function(x, list(range(x.ndim)) if axis is None else axis, **more)


def scan(function: Api) -> Api:
    return lambda x, axis=None: function(x.flatten(), 0) if axis is None else function(x, axis)


def any_layout(function: Api) -> Api:
    def laid_out(x: Any, *args: Any, data_format: str = "NCHW", **kwargs: Any) -> Any:
        if data_format.endswith("C"):
            return function(x.movedim(-1, 1), *args, **kwargs).movedim(1, -1)
        return function(x, *args, **kwargs)

    return laid_out


def matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Any:
    return F.layer_norm(
        x,
        shape,
        *(parameter if parameter is None else parameter.reshape(shape) for parameter in (weight, bias)),
        epsilon,
    )


def avg_pool(function: Api, x: Any, exclusive: bool = True, **geometry: Any) -> Any:
    return function(x, count_include_pad=not exclusive, **geometry)


def interpolate(x: Any, size: Any = None, **options: Any) -> Any:
    return F.interpolate(x, size.tolist() if isinstance(size, torch.Tensor) else size, **options)


def attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    heads_first = (operand.transpose(1, 2) for operand in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(1, 2)


def solve_triangular(a: Any, b: Any, upper: bool = True, transpose: bool = False, unitriangular: bool = False) -> Any:
    return torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )


alike(
    torch,
    """add subtract multiply divide floor_divide remainder pow maximum minimum fmax fmin atan2 hypot logaddexp copysign
    heaviside lerp clip nan_to_num abs neg sign square reciprocal sqrt rsqrt floor ceil trunc round frac deg2rad rad2deg
    exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinc erf erfinv lgamma
    digamma sigmoid mm bmm mv inner outer addmm baddbmm kron einsum cumprod diff trapezoid cumulative_trapezoid
    dist cdist""",
)
alike(
    F,
    """relu relu6 leaky_relu elu celu selu silu mish softplus softsign hardswish tanhshrink glu cosine_similarity
    normalize pairwise_distance mse_loss l1_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
    soft_margin_loss poisson_nll_loss hinge_embedding_loss margin_ranking_loss triplet_margin_loss nll_loss
    cross_entropy""",
)
alike(torch.special, "gammaln i0 i0e i1 i1e")
alike(torch, "sum mean amax amin logsumexp nansum nanmean var std", reduction)
alike(torch, "cumsum logcumsumexp cummax cummin", scan)
APIS |= {
    "pow.scalar": with_keywords(torch.pow, y="exponent"),
    "pow.negative": with_keywords(torch.pow, y="exponent"),
    "logit": torch.logit,
    "polygamma": lambda x, n: torch.polygamma(n, x),
    "multigammaln": torch.special.multigammaln,
    "gelu": lambda x, approximate=False: F.gelu(x, approximate="tanh" if approximate else "none"),
    "log_sigmoid": F.logsigmoid,
    "swish": F.silu,
    "prelu": any_layout(F.prelu),
    "hardtanh": with_keywords(F.hardtanh, min="min_val", max="max_val"),
    "hardshrink": with_keywords(F.hardshrink, threshold="lambd"),
    "softshrink": with_keywords(F.softshrink, threshold="lambd"),
    "softmax": lambda x, axis=-1: F.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: F.log_softmax(x, axis),
    "max": reduction(torch.amax),
    "min": reduction(torch.amin),
    "prod": lambda x, axis=None, **more: x.prod(**more) if axis is None else x.prod(axis, **more),
    "matmul": matmul,
    "dot": lambda x, y: torch.dot(x, y),
    "linear": lambda x, weight, bias: F.linear(x, weight.T, bias),
    "bilinear": lambda x, y, weight, bias: F.bilinear(x, y, weight, bias if bias is None else bias[0]),
    "cross": with_keywords(torch.linalg.cross),
    "tensordot": with_keywords(torch.tensordot, axes="dims"),
    "linalg.triangular_solve": solve_triangular,
    "linalg.cholesky_solve": lambda x, y, upper=False: torch.cholesky_solve(x, y.triu() if upper else y.tril(), upper),
    "smooth_l1_loss": F.huber_loss,
    "scaled_dot_product_attention": attention,
    "grid_sample": partial(F.grid_sample, align_corners=True),
    "affine_grid": partial(F.affine_grid, align_corners=True),
    "layer_norm": layer_norm,
    "group_norm": any_layout(with_keywords(F.group_norm)),
    "instance_norm": F.instance_norm,
    "local_response_norm": any_layout(F.local_response_norm),
    "unfold": with_keywords(
        F.unfold, kernel_sizes="kernel_size", strides="stride", paddings="padding", dilations="dilation"
    ),
    "fold": with_keywords(
        F.fold, kernel_sizes="kernel_size", strides="stride", paddings="padding", dilations="dilation"
    ),
    "depthwise_conv2d": any_layout(F.conv2d),
    "depthwise_conv2d_transpose": any_layout(F.conv_transpose2d),
}
APIS |= {
    f"batch_norm{suffix}": any_layout(with_keywords(F.batch_norm)) for suffix in ("", ".eval", ".half", ".eval.half")
}
APIS |= {f"interpolate.{mode}": any_layout(interpolate) for mode in ("linear", "bilinear", "trilinear", "bicubic")}
for name in ("multi_dot", "inv", "det", "solve", "pinv", "matrix_power", "matrix_exp", "svdvals", "vector_norm"):
    APIS[f"linalg.{name}"] = with_keywords(getattr(torch.linalg, name), p="ord")
for rank in ("1d", "2d", "3d"):
    APIS |= {
        f"conv{rank}": any_layout(getattr(F, f"conv{rank}")),
        f"conv{rank}_transpose": any_layout(getattr(F, f"conv_transpose{rank}")),
        f"max_pool{rank}": any_layout(getattr(F, f"max_pool{rank}")),
        f"avg_pool{rank}": any_layout(partial(avg_pool, getattr(F, f"avg_pool{rank}"))),
        f"adaptive_avg_pool{rank}": any_layout(getattr(F, f"adaptive_avg_pool{rank}")),
    }


def running_statistics(x: Any, mean: Any, variance: Any, *parameters: Any, training: bool, momentum: float) -> Any:
    F.batch_norm(x, mean, variance, *parameters, training=training, momentum=1 - momentum)
    return mean, variance


# Only for measuring arithmetic: their conventions are not Paddle's on every sample.
PROBED: dict[str, Api] = {"scale": lambda x, scale: x * scale, "batch_norm.statistics": running_statistics}
