"""A plug-in's C++, read for its functions and for the kernels that each one serves."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

_SUFFIXES = (".cc", ".cpp", ".cxx", ".cu", ".h", ".hpp", ".cuh")
# Such as PD_REGISTER_PLUGIN_KERNEL or PD_BUILD_PHI_KERNEL. The kernel's name comes first, and its function later.
_REGISTRATION = re.compile(rb"^[ \t]*[A-Z_]*KERNEL[A-Z_]*\(\s*(\w+)\s*,([^)]*)\)", re.MULTILINE)
_WORD = re.compile(rb"[A-Za-z_]\w*")


@dataclass(frozen=True)
class Function:
    file: str  # relative to the source folder
    name: str
    body: Node
    kernels: tuple[str, ...]  # those that call it, directly or not


def functions(folder: Path) -> list[Function]:
    """Those that some registered kernel reaches. A call is resolved by its name alone, in the caller's file first."""
    parser = Parser(Language(tree_sitter_cpp.language()))
    paths = sorted(path for path in folder.rglob("*") if path.suffix in _SUFFIXES and path.is_file())
    texts = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    bodies: dict[bytes, list[tuple[str, Node]]] = defaultdict(list)
    for file, text in texts.items():
        for name, body in _definitions(parser.parse(text).root_node):
            bodies[name].append((file, body))

    served: dict[tuple[str, bytes, Node], set[str]] = defaultdict(set)

    def reach(kernel: str, caller: str, code: bytes) -> None:
        for name in {*_WORD.findall(code)} & bodies.keys():
            for file, body in [place for place in bodies[name] if place[0] == caller] or bodies[name]:
                if kernel not in served[file, name, body]:
                    served[file, name, body].add(kernel)
                    reach(kernel, file, body.text or b"")

    for file, text in texts.items():
        for kernel, arguments in _REGISTRATION.findall(text):
            reach(kernel.decode(), file, arguments)
    found = [Function(file, name.decode(), body, (*sorted(kernels),)) for (file, name, body), kernels in served.items()]
    return sorted(found, key=lambda function: (function.file, function.body.start_byte))


def _definitions(node: Node) -> Iterator[tuple[bytes, Node]]:
    """A method goes by its class's name, since a kernel names a functor and not its `operator()`."""
    body = node.child_by_field_name("body")
    if node.type in ("struct_specifier", "class_specifier") and body and (name := node.child_by_field_name("name")):
        yield from ((_WORD.findall(name.text or b"")[0], method) for _, method in _definitions(body))
    elif node.type == "function_definition" and body and (declarator := node.child_by_field_name("declarator")):
        name_alone = re.split(rb"[(<]", declarator.text or b"")[0]
        yield from ((word, body) for word in _WORD.findall(name_alone)[-1:] if not word.isupper())
    else:
        for child in node.children:
            yield from _definitions(child)
