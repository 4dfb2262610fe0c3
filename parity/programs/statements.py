"""Writers of statements. Each adds a few lines to a draft, or raises if what it has picked does not fit.

In a template, {a} is the tensor in hand, {s} is the one that a chain began with, and the other fields are `_FIELDS`.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence

from parity.cases.domains import among, between, booleans, indices
from parity.programs.draft import Draft
from parity.programs.tensors import Tensor

ACTIVATIONS = ["F.relu({a})", "paddle.tanh({a})", "F.sigmoid({a})", "F.gelu({a})", "F.silu({a})", "F.hardswish({a})"]
# These keep the sizes of {a}, so either branch of an `if` may have them, and so may the body of a loop.
ELEMENTWISE = [
    "{a} + {b}", "{a} + {c}", "{c} + {a}", "{a} - {c}", "{c} - {a}", "{a} * {b}", "{a} * {c}", "{a} * {k}", "{a} + {k}",
    "{a} * 1", "{k} - {a}", "-{a}", "{a} / {positive}", "paddle.maximum({a}, {c})", "paddle.exp({a})",
    "paddle.sin({a})", "paddle.where({a} > {c}, {a}, {b})", "F.softmax({a}, {axis})", "{a}.clone()", *ACTIVATIONS[:3],
]  # fmt: skip
OTHERS = [
    "{a}.sum()", "{a}.sum({axis})", "{a}.mean({axis}, keepdim=True)", "{a}.max({axis})", "{a} @ {matrix}",
    "F.linear({a}, {matrix})", "paddle.concat([{a}, {b}], {axis})", "paddle.stack([{a}, {b}], {axis})",
    "paddle.cumsum({a}, {axis})", "paddle.zeros_like({a})", "{a}.reshape([{a}.shape[0], -1])", "{a}.detach()",
    "paddle.split({a}, [1, -1], {axis})", "paddle.unbind({a}, -1)", "{a} * {a}.shape[{axis}]",
    "paddle.flip({a}, {axis})",
]  # fmt: skip
CASTS = [
    "{a}.astype({dtype}).astype({a}.dtype)", "{a}.astype('int32').astype({a}.dtype)", "{a}.astype({a}.dtype)",
    "({a} > {c}).astype({a}.dtype) * {b}", "{a}.astype('int64')", "{a} > {c}",
    "({a}.astype('float32') * {b}.astype('float32')).astype({a}.dtype)",
]  # fmt: skip
VIEWS = [
    "{a}[{basic}]", "{a}[{basic}]", "{a}[{basic}]", "{a}.reshape([-1])", "{a}.transpose({order})",
    "{a}.flatten({axis})", "{a}.unsqueeze({axis})", "{a}.squeeze()", "{a}.diagonal()", "{a}.detach()", "{a}",
]  # fmt: skip
IN_PLACE = [
    "{a}.scale_({k})", "{a}.add_({c})", "{a}.add_({b})", "{a}.subtract_({c})", "{a}.multiply_({c})", "{a}.tanh_()",
    "{a}.clip_(-0.75, 0.75)", "{a}.fill_({k})", "{a}.zero_()", "{a}.sin_()",
]  # fmt: skip
CONDITIONS = ["{a}.sum() > 0", "{a}.mean() < {b}.mean()", "{a}.max() > 1.5", "{count} > 1", "({a} > 2).any()"]
# What fusions look for. A step that is a list has alternatives.
CHAINS: list[list[str | list[str]]] = [
    ["paddle.matmul({a}, {matrix})", "{a} + {row}", ACTIVATIONS],
    ["paddle.matmul({a}, {matrix})", "{a} + {row}", "{a} + {b}", "F.layer_norm({a}, {width}, {gain}, {gain})"],
    ["{a} * {k}", "paddle.matmul({a}, {matrix})", "{a} * {k}"],
    ["{a}.transpose({swap})", "paddle.matmul({a}, {matrix})", "{a}.transpose({swap})", "{a}.reshape([0, -1])"],
    ["paddle.matmul({a}, {b}, transpose_y=True)", "{a} * 0.5", "{a} + {c}", "F.softmax({a}, -1)", "{a} @ {s}"],
    ["{a} * {a}", "{a}.mean(-1, keepdim=True)", "paddle.rsqrt({a} + 0.25)", "{s} * {a}", "{a} * {row}"],
    ["{a} - {row}", "{a} / {positive}", "F.layer_norm({a}, {width}, {gain}, {gain})"],
    ["F.sigmoid({a})", "{s} * {a}", "{a} * {b}"],
    [["{a} + {c}", "{a} - {c}", "{a} * {c}"], ACTIVATIONS, ["{a} + {s}", "{a} * {s}"]],
    ["{a} * {k}", "{a} + {k}", "paddle.scale({a}, {k}, {k}, bias_after_scale=False)"],
    ["{a}.transpose({order})", "{a}.transpose({order})", "{a}.reshape([-1])"],
    ["{a}.astype({dtype})", "{a}.astype({s}.dtype)", "{a} + {s}"],
    [["{a} * 1", "{a} + 0", "paddle.concat([{a}])", "{a} * paddle.ones_like({c})", "{a} + paddle.zeros_like({wider})",
      "{a} * paddle.full_like({wider}, 1)"], ACTIVATIONS],
    ["{a}.sum({axis}, keepdim=True)", "{a} + {s}.sum({axis}, keepdim=True)"],
]  # fmt: skip
OF_IMAGES: list[list[str | list[str]]] = [
    [
        ["F.conv2d({a}, {kernel}, padding=1)", "F.conv2d({a}, {kernel}, {channels}, padding=1)"],
        ["F.batch_norm({a}, {mean}, {variance}, {channels}, {channels})", "{a} + {planes}", "{a} * {planes}"],
        ["{a} + {s}", "{a} + {b}", "{a} * {k}"],
        ACTIVATIONS,
    ]
]


def _broadcast(draft: Draft, a: Tensor) -> str:
    sizes = [1 if draft.one_in(4) else size for size in a.shape]
    return draft.operand(sizes[draft.below(a.ndim + 1) if draft.one_in(2) else 0 :])


def _order(draft: Draft, a: Tensor) -> list[int]:
    axes = list(range(a.ndim))
    return [axes.pop(draft.below(len(axes))) for _ in range(a.ndim)]


def _weight(draft: Draft, *sizes: int) -> str:
    return draft.given(sizes, between(-1, 1), prefix="" if draft.one_in(4) else "self.w")


def _slice(draft: Draft, size: int) -> str:
    start, stop = draft.pick(["", "", 1, -2, -size - 1]), draft.pick(["", "", -1, size + 1, 2])
    return draft.pick([":", f"{start}:{stop}", f"{start}:{stop}", f"{start}::2", "::-1", f"{stop}::-2"])


def _index(draft: Draft, a: Tensor, advanced: bool) -> str:
    """An index in any spelling. Its tensors and lists are of one length, so that they broadcast."""
    length, items, axis = draft.pick([2, 1, 3]), list[str](), 0
    while axis < a.ndim and (not items or not draft.one_in(4)):
        kind = draft.pick(["int", "slice", "slice", "none", "ellipsis", *["tensor", "list", "other"] * advanced])
        kind = draft.pick(["mask", "scalar", "column", "bound"]) if kind == "other" else kind
        items.append(_item(draft, kind, a.shape[axis:], length))
        axis += {"none": 0, "ellipsis": draft.below(a.ndim - axis)}.get(kind, 1)
    return ", ".join(items) or draft.pick(["...", "None"])


def _item(draft: Draft, kind: str, sizes: list[int], length: int) -> str:
    size = sizes[0]

    def positions(*shape: int) -> str:
        dtype = "int32" if draft.one_in(8) else "int64"
        return draft.given(shape, indices(size, negative=True, unique=length <= size, dtype=dtype))

    spellings: dict[str, Callable[[], object]] = {
        "int": lambda: draft.below(2 * size) - size,
        "slice": lambda: _slice(draft, size),
        "none": lambda: None,
        "ellipsis": lambda: "...",
        "tensor": lambda: positions(length),
        "list": lambda: [draft.below(2 * size) - size for _ in range(length)],
        "mask": lambda: draft.given(sizes[: 1 + draft.one_in(3)], booleans),
        "scalar": positions,
        "column": lambda: positions(length, 1),
        "bound": lambda: f"{positions()}:",
    }
    return str(spellings[kind]())


_FIELDS: dict[str, Callable[[Draft, Tensor], object]] = {
    "b": lambda draft, a: draft.operand(a.shape),
    "c": _broadcast,
    "k": lambda draft, a: draft.pick([2.0, -1.5, 0.5, 3.0]),
    "axis": lambda draft, a: draft.pick(range(-a.ndim, a.ndim)),
    "order": _order,
    "swap": lambda draft, a: [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2],
    "width": lambda draft, a: a.shape[-1:],
    "dtype": lambda draft, a: repr(draft.pick(["float16", "float32", "float64"])),
    "basic": lambda draft, a: _index(draft, a, advanced=False),
    "index": lambda draft, a: _index(draft, a, advanced=True),
    "count": lambda draft, a: draft.given([], among([0, 1, 2, 3])),
    "positive": lambda draft, a: draft.given(a.shape[1:], between(0.5, 2)),
    "wider": lambda draft, a: draft.operand([2, *a.shape]),
    "matrix": lambda draft, a: _weight(draft, a.shape[-1], draft.pick([a.shape[-1], 3, 2])),
    "row": lambda draft, a: _broadcast(draft, a) if draft.one_in(6) else _weight(draft, a.shape[-1]),
    "gain": lambda draft, a: _weight(draft, a.shape[-1]),
    "kernel": lambda draft, a: _weight(draft, a.shape[1], a.shape[1], 3, 3),
    "channels": lambda draft, a: _weight(draft, a.shape[1]),
    "planes": lambda draft, a: _weight(draft, *draft.pick([[1, a.shape[1], 1, 1], [a.shape[1], 1, 1], a.shape[-1:]])),
    "mean": lambda draft, a: draft.given(a.shape[1:2], prefix="self.w", grad=False),
    "variance": lambda draft, a: draft.given(a.shape[1:2], between(0.5, 2), prefix="self.w", grad=False),
}


def filled(draft: Draft, templates: str | Sequence[str], a: str = "", start: str = "") -> str:
    """One of the templates, with new choices for each of its fields."""
    template, a = templates if isinstance(templates, str) else draft.pick(templates), a or draft.recent()
    pieces = []
    for text, name, _, _ in string.Formatter().parse(template):
        pieces += [
            text,
            {None: "", "a": a, "s": start}[name] if name in (None, "a", "s") else _FIELDS[name](draft, draft[a]),
        ]
    return "".join(map(str, pieces))


def arithmetic(draft: Draft) -> None:
    draft.assign(filled(draft, OTHERS if draft.one_in(3) else ELEMENTWISE))


def cast(draft: Draft) -> None:
    draft.assign(filled(draft, CASTS))


def view(draft: Draft) -> None:
    draft.assign(filled(draft, VIEWS))


def subscript(draft: Draft) -> None:
    draft.assign(filled(draft, "{a}[{index}]"))


def _writable(draft: Draft) -> str:
    """A tensor that may be written to. If there is none, or now and then, a new one is computed."""

    def fits(tensor: Tensor) -> bool:
        return not (tensor.memory.sealed or (tensor.memory.holder and tensor.memory.takes_gradient))

    if draft.floats(fits) and not draft.one_in(6):
        return draft.recent(fits)
    return draft.assign(filled(draft, ["{a} * {k}", "{a} + {c}", "{a}.clone()", "paddle.zeros_like({a})"]))


def in_place(draft: Draft) -> None:
    target = _writable(draft)
    if draft.one_in(3):
        target = draft.assign(filled(draft, VIEWS, target))
    draft.add(filled(draft, IN_PLACE, target))


def assignment(draft: Draft, field: str = "{basic}") -> None:
    """`x[index] = value`, or `x[index] += value`."""
    target = _writable(draft)
    index, part = filled(draft, field, target), draft.variable()
    draft.evaluation.execute(f"{part} = ({target} * 1)[{index}]")  # only its sizes are wanted
    draft.add(
        f"{target}[{index}] {draft.pick(['=', '=', '=', '+=', '*='])} {filled(draft, ['{b}', '{c}', '{k}'], part)}"
    )


def scattered_assignment(draft: Draft) -> None:
    assignment(draft, "{index}")


def chain(draft: Draft) -> None:
    """A pattern that a fusion looks for, or a near miss: a step is left out, or is read by something else too."""
    is_image = draft.one_in(5)
    last = start = (
        draft.given([*draft.sizes(1), 2, 3, 3], prefix="x") if is_image else draft.recent(lambda x: x.ndim > 1)
    )
    if is_image:
        draft.declarations["nn.functional.batch_norm"] = "batch_norm.eval"
    for step in draft.pick(OF_IMAGES if is_image else CHAINS):
        if not draft.one_in(10):
            last = draft.assign(filled(draft, step, last, start))


def _update(draft: Draft, target: str, like: str, depth: int) -> list[str]:
    """The lines of a block that give `target` a value of the sizes of `like`."""
    source = draft.pick(draft.floats(lambda tensor: tensor.shape == draft[like].shape))
    lines = [f"{target} = {source if draft.one_in(4) else filled(draft, ELEMENTWISE, source)}"]
    if depth and draft.one_in(5):
        lines += [f"if {filled(draft, CONDITIONS)}:", *_block(_update(draft, target, like, depth - 1))]
    return lines


def _block(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def branch(draft: Draft, condition: str = "") -> None:
    like, target, condition = draft.recent(), draft.variable(), condition or filled(draft, CONDITIONS)
    first, second = (_update(draft, target, like, 1) for _ in range(2))
    draft.evaluation.scope[target] = draft[like]  # so that a statement can be fitted to it
    forms = [
        [f"if {condition}:", *_block(first), "else:", *_block(second)],
        [f"{first[0]} if {condition} else {second[0].partition(' = ')[2]}"],
        [*second, f"if {condition}:", *_block(first)],
        [f"{target} = {like} * 2.0", f"if {condition}:", *_block([filled(draft, IN_PLACE, target)])],
    ]
    draft.add("\n".join(draft.pick([*forms, *forms[:3]])), target)


def loop(draft: Draft) -> None:
    """A loop whose length depends on a tensor. Each has a counter, so that wrong numbers cannot make it endless."""
    like, target, counter = draft.recent(), draft.variable(), draft.variable()
    draft.evaluation.scope[target] = draft[like]
    body = _block([f"{target} = {filled(draft, ELEMENTWISE, target)}" for _ in range(1 + draft.one_in(3))])
    count, test = filled(draft, "{count}"), filled(draft, CONDITIONS, target)
    start, step = f"{counter} = paddle.zeros([], 'int64')", f"    {counter} = {counter} + 1"
    forms = [
        [start, f"while {counter} < {count}:", *body, step],
        [start, f"while paddle.logical_and({counter} < 3, {test}):", *body, step],
        [f"for _ in range({count}):", *body],
        ["for _ in range(3):", *body, f"    if {test}:", "        break"],
    ]
    draft.add("\n".join([f"{target} = {like}" + " * 2.0" * draft.one_in(2), *draft.pick(forms)]), target)


def by_mode(draft: Draft) -> None:
    """A statement that depends on `train()` and `eval()`, or one under `no_grad`."""
    if draft.one_in(3):
        target = draft.variable()
        draft.add(f"with paddle.no_grad():\n    {target} = {filled(draft, ELEMENTWISE)}", target)
    else:
        branch(draft, "self.training")


def buffered(draft: Draft) -> None:
    """A buffer that counts or indexes, or one that keeps a running statistic."""
    a = draft.recent(lambda tensor: tensor.ndim > 1)
    if draft.one_in(2):
        counts = draft.given([2], among([3, 2049, 70000, 2**24 + 1]), prefix="self.b")
        draft.assign(f"{counts}.clone()")
        return
    running = draft.given(draft[a].shape[-1:], prefix="self.b")
    update = draft.pick(["{}.add_({})", "{}[:] = {}", "{}.scale_(0.5).add_({})"])
    draft.add(update.format(running, f"{a}.mean({list(range(draft[a].ndim - 1))}).detach()"))
    draft.assign(f"{a} - {running}")
