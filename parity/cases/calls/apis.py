"""The APIs that a list may call: those of the catalogue, by any of their names."""

from __future__ import annotations

from functools import cache

from parity.cases.op import Op
from parity.cases.ops import catalogue

_MODULES = ("", "linalg.", "nn.functional.")
_OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "div": "divide", "pow": "pow"},
    **{"floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul", "neg": "neg", "abs": "abs"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
_COMPARISONS = {
    **{"eq": "equal", "ne": "not_equal", "lt": "less_than", "le": "less_equal"},
    **{"gt": "greater_than", "ge": "greater_equal"},
}
# With the operands swapped, the other's definition does not hold.
_REFLECTED = {f"__r{name}__": api for name, api in _OPERATORS.items() if name not in ("neg", "abs", "invert")}
_SAME_AS = {
    **{f"__{name}__": api for name, api in (_OPERATORS | _COMPARISONS).items()},
    **_REFLECTED,
    **_COMPARISONS,
    **{"astype": "cast", "mod": "remainder", "floor_mod": "remainder", "less": "less_than", "clamp": "clip"},
    **{"reverse": "flip", "ger": "outer", "cat": "concat", "concatenate": "concat", "inverse": "inv"},
    **{"take_along_dim": "take_along_axis", "logsigmoid": "log_sigmoid"},
}
_MOVED = {
    **{f"incubate.segment_{how}": f"geometric.segment_{how}" for how in ("sum", "mean", "max", "min")},
    "Tensor.coalesce": "sparse.coalesce",
}
_COMMUTING = {"__radd__": "__add__", "__rmul__": "__mul__"}


@cache
def declarations(api: str) -> list[Op]:
    """Those that may describe a call of `api`. There are none for what is no tensor computation."""
    module, dot, name = _MOVED.get(api, api).rpartition(".")
    if module + dot not in (*_MODULES, "Tensor.", "tensor."):
        return _by_api().get(module + dot + name, [])
    name = _COMMUTING.get(name, name)
    own = _by_api().get(module + dot + name, [])
    if own and not name.startswith("__"):
        return own
    for spelling in (name, name[:-1]) if in_place(api) else (name,):
        for path in (module + _SAME_AS.get(spelling, spelling) for module in _MODULES):
            if path in _by_api():
                return own + _by_api()[path]
    return own


def defines(op: Op, api: str) -> bool:
    """Whether a declaration takes its arguments as that API does."""
    name = api.rpartition(".")[2]
    swapped = name in _REFLECTED and name not in _COMMUTING
    return op.api == api if swapped else op.run is None or op.run_as_api or op.api.startswith("Tensor.")


def in_place(api: str) -> bool:
    return api.endswith("_") and not api.endswith("__")


def callable_apis() -> list[str]:
    """Every path that a list may hold, whether or not Paddle has it."""
    names = {api.rpartition(".")[2] for api in _by_api()} | set(_SAME_AS)
    paths = {module + name + end for module in (*_MODULES, "Tensor.") for name in names for end in ("", "_")}
    return sorted(path for path in {*paths, *_by_api(), *_MOVED} if declarations(path))


@cache
def _by_api() -> dict[str, list[Op]]:
    index: dict[str, list[Op]] = {}
    for op in catalogue().values():
        if not op.api.startswith("_") and (op.run is None or op.api.rpartition(".")[2].islower()):  # no class
            index.setdefault(op.api, []).append(op)
    return index
