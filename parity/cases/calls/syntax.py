"""Reading a list of calls. A line is parsed, and never evaluated."""

from __future__ import annotations

import ast
import codecs
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from parity.cases.op import EVERY_DTYPE, call
from parity.errors import Unsupported, UsageError
from parity.vocabulary import precision_named

_API = re.compile(r"paddle\.([\w.]+)\s*\(", re.ASCII)
_TENSOR_DTYPE = re.compile(r"""tensor\([^"']*["'](\w+)""")
# A string, which stays as it is; or what is no Python: `Place(gpu:0)`, and `list[]`.
_NOT_PYTHON = re.compile(r"""("[^"]*"|'[^']*')|\b(\w*Place)\([^()]*\)|\blist\s*(?=\[)""")
_CONSTANTS = {"Ellipsis": ..., "inf": math.inf, "nan": math.nan}
_MODULES = ("math", "numpy", "np", "paddle")
_TENSOR_KEYWORDS = ("place", "is_contiguous", "strides", "stop_gradient")


class Line(NamedTuple):
    number: int
    text: str

    @property
    def api(self) -> str:
        """Its path under `paddle`, or nothing if the line is no such call."""
        return match[1] if (match := _API.match(self.text)) else ""

    @property
    def only_dtype(self) -> str | None:
        """That of all its tensors, if they plainly have one. This takes a fraction of the time of parsing."""
        dtypes = set(_TENSOR_DTYPE.findall(self.text.lower()))
        return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(EVERY_DTYPE) else None


@dataclass(frozen=True, eq=False)
class Listed:
    """A tensor of which a list gives all but the values."""

    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read(file: Path) -> list[Line]:
    """Without blank lines, `#` comments and repetitions."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the list of calls {file}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    numbers: dict[str, int] = {}
    for number, text in enumerate(re.split(r"\r\n|\r|\n", data.decode("utf-16" if wide else "utf-8", "replace")), 1):
        numbers.setdefault(text.replace("\ufeff", "").strip(), number)  # joined files have a BOM each
    lines = [Line(number, text) for text, number in numbers.items() if text and not text.startswith("#")]
    if not any(line.api for line in lines):
        raise UsageError(f'{file} has no line such as paddle.tanh(Tensor([2, 3],"float32"), )')
    return lines


def parse(text: str, names: Mapping[str, Any] | None = None) -> call:
    """The arguments of a call, in which a word of `names` stands for its value. Bad syntax is a `UsageError`."""
    source = _NOT_PYTHON.sub(lambda match: match[1] or ("None" if match[2] else ""), text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source, mode="eval").body
        if not isinstance(tree, ast.Call) or not _dotted(tree.func):
            raise UsageError("it is not one call")
        return _arguments(tree, names or {})
    except SyntaxError as error:
        raise UsageError(error.msg) from None
    except (ValueError, RecursionError, MemoryError, OverflowError) as error:
        raise UsageError(str(error) or "it is nested too deeply") from None


def _arguments(node: ast.Call, names: Mapping[str, Any]) -> call:
    made = call(*(_value(argument, names) for argument in node.args))
    for keyword in node.keywords:
        if keyword.arg is None or keyword.arg in made.kwargs:
            raise UsageError("each keyword needs a name of its own")
        made.kwargs[keyword.arg] = _value(keyword.value, names)
    return made


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(str(text)):
            return text.lower() if text.lower() in EVERY_DTYPE else text
        case ast.Constant(value) if not isinstance(value, bytes):
            return value
        case ast.UnaryOp(ast.USub(), operand) if type(value := _value(operand, names)) in (int, float, complex):
            return -value
        case ast.BinOp(real, ast.Add() | ast.Sub(), ast.Constant(complex() as imaginary)) if _is_number(
            value := _value(real, names)
        ):
            return complex(value, imaginary.imag if isinstance(node.op, ast.Add) else -imaginary.imag)
        case ast.List(items):
            return [_value(item, names) for item in items]
        case ast.Tuple(items):
            return tuple(_value(item, names) for item in items)
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Name() | ast.Attribute() if (name := _bare(node)) in (*_CONSTANTS, *EVERY_DTYPE):
            return _CONSTANTS.get(name, name)
        case ast.Call(ast.Name("Dtype" | "VarType" | "type"), [inner], []) if _dotted(inner):
            return _dtype(_dotted(inner).rpartition(".")[2].rstrip("_"))
        case ast.Call(function) if _bare(function) in ("Tensor", "Size", "tuple", "slice", "complex"):
            return _built(_bare(function), _arguments(node, names))
    raise UsageError(f"{ast.unparse(node)[:60]} is not a value that a list may hold")


def _built(kind: str, made: call) -> Any:
    match kind, made.args:
        case "Tensor", (list(shape) | tuple(shape), str(dtype)) if set(made.kwargs) <= set(_TENSOR_KEYWORDS):
            if not all(type(size) is int and size >= 0 for size in shape):
                raise UsageError(f"{shape} is not a shape")
            return Listed(tuple(shape), _dtype(dtype), _layout(made.kwargs))
        case _ if made.kwargs:
            pass
        case "Size", (list(shape),):
            return shape
        case "tuple", items:
            return items
        case "slice", parts if 1 <= len(parts) <= 3 and all(part is None or type(part) is int for part in parts):
            return slice(*parts)
        case "complex", parts if len(parts) == 2 and all(map(_is_number, parts)):
            return complex(*parts)
    raise UsageError(f"{kind}(…) does not take these arguments")


def _layout(keywords: Mapping[str, Any]) -> str:
    if keywords.get("is_contiguous", True):
        return "contiguous"
    strides = keywords.get("strides")
    in_order = isinstance(strides, list) and all(map(_is_number, strides)) and strides == sorted(strides, reverse=True)
    return "sliced" if in_order else "transposed"


def _dtype(text: str) -> str:
    name = {"uint16": "bfloat16", "float": "float32", "int": "int64"}.get(text.lower(), text.lower())
    if name.startswith(("float8", "fp8", "uint32", "uint64")):
        raise Unsupported(f"no op is checked in {name}")
    if (name := precision_named(name)) not in EVERY_DTYPE:
        raise UsageError(f"{text} is not a dtype")
    return name


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _dotted(node: ast.expr) -> str:
    """`a.b.c` as text; nothing for any other expression."""
    if isinstance(node, ast.Attribute):
        return (holder := _dotted(node.value)) and f"{holder}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _bare(node: ast.expr) -> str:
    module, _, name = _dotted(node).rpartition(".")
    return name if module in ("", *_MODULES) else ""
