"""One-line changes to a function, by rule."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tree_sitter import Node

from parity.mutation.source import Function

Edit = tuple[int, int, bytes]  # the bytes from one offset to another, and what replaces them
# These only refuse bad arguments, or print. A slip in them changes no result.
_CHECKS = re.compile(rb"(PD_CHECK|PADDLE_ENFORCE\w*|(PD|PADDLE)_THROW|V?LOG|(static_)?assert|Fail)\s*\(")
_OPERATORS = {
    b"+": b"-", b"-": b"+", b"*": b"+", b"/": b"*", b"%": b"/", b"+=": b"=", b"-=": b"+=", b"*=": b"=", b"/=": b"*=",
    b"&&": b"||", b"||": b"&&", b"==": b"!=", b"!=": b"==", b"++": b"--", b"--": b"++", b"!": b"",
}  # fmt: skip
_BOUNDS = {b"<": b"<=", b"<=": b"<", b">": b">=", b">=": b">"}


@dataclass(frozen=True)
class Mutant:
    function: Function
    rule: str
    line: int
    column: int
    edit: Edit

    @property
    def id(self) -> str:
        return f"{self.function.file}:{self.line}:{self.column}:{self.rule}"

    def applied_to(self, text: bytes) -> bytes:
        start, end, replacement = self.edit
        return text[:start] + replacement + text[end:]


def draw(functions: Iterable[Function], seed: int) -> list[Mutant]:
    """One for each line that has any, in random order. So a long line counts for no more than a short one."""
    chance = random.Random(seed)
    by_line: dict[tuple[str, int], list[Mutant]] = {}
    for mutant in (mutant for function in functions for mutant in mutants_of(function)):
        by_line.setdefault((mutant.function.file, mutant.line), []).append(mutant)
    return [chance.choice(mutants) for mutants in chance.sample(list(by_line.values()), len(by_line))]


def mutants_of(function: Function) -> Iterator[Mutant]:
    text, offset = function.body.text or b"", function.body.start_byte
    for node, (rule, edits) in itertools.product(_nodes(function.body), RULES.items()):
        for edit in edits(node):
            before = text[: edit[0] - offset]
            line = function.body.start_point.row + 1 + before.count(b"\n")
            yield Mutant(function, rule, line, len(before.rpartition(b"\n")[2]) + 1, edit)


def _nodes(node: Node) -> Iterator[Node]:
    if not _CHECKS.match(node.text or b""):
        yield node
        yield from (inner for child in node.children for inner in _nodes(child))


def _replacing(node: Node, text: bytes) -> Edit:
    return node.start_byte, node.end_byte, text


def _operator(node: Node) -> Iterator[Edit]:
    operator = node.child_by_field_name("operator")
    if operator and operator.text in _OPERATORS and node.type != "pointer_expression":
        yield _replacing(operator, _OPERATORS[operator.text])


def _bound(node: Node) -> Iterator[Edit]:
    """A comparison or a constant that is off by one."""
    operator, text = node.child_by_field_name("operator"), node.text or b""
    if node.type == "binary_expression" and operator and operator.text in _BOUNDS:
        yield _replacing(operator, _BOUNDS[operator.text])
    elif node.type == "number_literal" and re.fullmatch(rb"-?\d+", text):
        yield _replacing(node, b"%d" % (int(text) - 1 if int(text) > 0 else int(text) + 1))


def _index(node: Node) -> Iterator[Edit]:
    """A subscript that stays at the first element."""
    for index in node.named_children if node.type == "subscript_argument_list" else ():
        if index.type != "number_literal":
            yield _replacing(index, b"0")


def _dropped(node: Node) -> Iterator[Edit]:
    if node.type in ("expression_statement", "break_statement", "continue_statement") and node.text != b";":
        yield _replacing(node, b";" + b"\n" * (node.text or b"").count(b"\n"))


def _swapped(node: Node) -> Iterator[Edit]:
    """Neighbours that look alike, such as `x_dims` and `y_dims`, have one type. Others would rarely compile."""
    arguments = node.named_children if node.type == "argument_list" else []
    for first, second in itertools.pairwise(arguments):
        left, right = first.text or b"", second.text or b""
        differences = sum(a != b for a, b in zip(left, right, strict=False)) + abs(len(left) - len(right))
        if 0 < differences <= 2:
            between = (node.text or b"")[first.end_byte - node.start_byte : second.start_byte - node.start_byte]
            yield first.start_byte, second.end_byte, right + between + left


RULES: dict[str, Callable[[Node], Iterator[Edit]]] = {
    "operator": _operator,
    "bound": _bound,
    "index": _index,
    "dropped": _dropped,
    "swapped": _swapped,
}
