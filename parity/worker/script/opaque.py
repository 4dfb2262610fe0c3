"""The ways in which a script launches kernels that the recorder cannot see: graphs and predictors."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple

import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core
from paddle.jit.dy2static import program_translator

from parity.protocol import IN_GRAPH


class Opaque(NamedTuple):
    """A function of Paddle's. `name` takes a call's first argument, and gives no name if the call launches nothing."""

    owner: Any
    attribute: str
    name: Callable[[Any], str]
    why: str = IN_GRAPH


def opaque_functions() -> Iterator[Opaque]:
    in_predictor = "the ops inside a predictor cannot be seen; check its model with `parity infer`"
    candidates = [
        Opaque(program_translator.StaticFunction, "__call__", lambda graph: graph.dygraph_function.__qualname__),
        # An export traces a graph and does not run it. Paddle must still find its own functions, and not our wrappers.
        Opaque(program_translator.ProgramCache, "_build_once", lambda _: ""),
        Opaque(paddle.static.Executor, "run", lambda _: "a static program"),
        Opaque(paddle.static.Executor, "train_from_dataset", lambda _: "a static program"),
        *(Opaque(ops, "run_program", lambda _: "a loaded program") for ops in (_C_ops, _legacy_C_ops)),
        *(
            Opaque(predictor, method, lambda _: "a predictor", in_predictor)
            for predictor in (core.PaddleInferPredictor, core.AnalysisPredictor)
            for method in ("run", "zero_copy_run")
        ),
    ]
    if not hasattr(_C_ops, "_run_custom_op"):
        candidates.append(Opaque(core.eager, "_run_custom_op", lambda _: "a custom op", "Paddle 2 hides its tensors"))
    return (function for function in candidates if hasattr(function.owner, function.attribute))


def runs_eagerly(first_argument: Any) -> bool:
    """Whether it is a `to_static` function, and the script has switched that off."""
    is_static = isinstance(first_argument, program_translator.StaticFunction)
    return is_static and not program_translator.ProgramTranslator().enable_to_static
