"""The source of a worker's function with all that it uses, for a script that has nothing of ours."""

from __future__ import annotations

import ast
from pathlib import Path

import parity

_OUR_ERRORS = "parity.errors"


def standalone(module: str, name: str) -> list[str]:
    """Top-level statements, in an order in which they run. The module is read, never imported."""
    statements = ast.parse(
        Path(parity.__file__).parent.parent.joinpath(*module.split(".")).with_suffix(".py").read_text()
    )
    names_used, needed = {name}, []
    while more := [
        statement for statement in statements.body if statement not in needed and _binds(statement) & names_used
    ]:
        needed += more
        names_used |= {
            node.id for statement in more for node in ast.walk(_bare(statement)) if isinstance(node, ast.Name)
        }
    lines = []
    for statement in sorted(needed, key=lambda statement: statement.lineno):
        if isinstance(statement, ast.ImportFrom) and (origin := statement.module or "").startswith("parity."):
            for used in _binds(statement) & names_used:
                lines += [f"{used} = RuntimeError"] if origin == _OUR_ERRORS else standalone(origin, used)
        else:
            lines.append(ast.unparse(statement))
    return list(dict.fromkeys(lines))


def _binds(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    targets = getattr(statement, "targets", [getattr(statement, "target", ast.Pass())])
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _bare(statement: ast.stmt) -> ast.stmt:
    """The statement without its functions' annotations, which would only lengthen the script."""
    for node in ast.walk(statement):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.Name("object")
    return statement
