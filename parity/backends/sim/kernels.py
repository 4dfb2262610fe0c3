"""The list of sim's kernels, and the table of their argument names that is compiled into it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import tomlkit

LIST = Path(__file__).with_name("kernels.toml")
OWN = sorted((Path(__file__).with_name("native") / "own").glob("*.cc"))  # kernels that the CPU lacks
_VARIANTS = ("", "_grad", "_double_grad", "_raw", "_raw_grad", "_infer", "_with_xshape")
_FUNCTION = re.compile(r"void\s+(\w+?)(?:Dense)?Kernel\(\s*const Context\s*&[^,]*,([^)]*)\)")
_REGISTRATION = re.compile(r"^SIM_KERNEL\((\w+),\s*(\w+)Kernel\b", re.MULTILINE)
_ACTIVATION = re.compile(r"^DECLARE_ACT\w+\(\s*(\w+),([\w\s,]+)\)", re.MULTILINE)


def _section(name: str) -> dict[str, Any]:
    return tomlkit.parse(LIST.read_text()).unwrap()[name]


def families() -> dict[str, list[str]]:
    """The forward kernels of each family."""
    return {family: names.split() for family, names in _section("families").items()}


def table(include: Path) -> str:
    """C++ initializers of `{kernel, family, inputs, attributes, outputs, is_own}`, given Paddle's headers."""
    arguments = _argument_names([*OWN, *sorted((include / "paddle" / "phi" / "kernels").glob("*.h"))])
    own = dict(registration for source in OWN for registration in _REGISTRATION.findall(source.read_text()))
    functions = _section("functions") | own
    rows = []
    for family, names in families().items():
        for kernel in (name + variant for name in names for variant in _VARIANTS):
            groups = arguments.get(functions.get(kernel, kernel).replace("_", "").lower(), ([], [], []))
            cells = [kernel, family, *map(" ".join, groups)]
            rows.append("{" + ", ".join(f'"{cell}"' for cell in cells) + f", {int(kernel in own)}}},\n")
    return "".join(rows)


def _argument_names(headers: list[Path]) -> dict[str, tuple[list[str], ...]]:
    """The names of each kernel function's inputs, attributes and outputs, by its name in lower case."""
    names: dict[str, tuple[list[str], ...]] = {}
    for header in headers:
        text = re.sub(r"//.*|/\*.*?\*/|\bUNUSED\b", "", header.read_text(errors="replace"))
        for function, parameters in _FUNCTION.findall(text):
            groups: tuple[list[str], ...] = ([], [], [])
            for parameter in map(str.strip, parameters.split(",")):
                group = 1 if "Tensor" not in parameter else 0 if parameter.startswith("const") else 2
                groups[group].append(re.findall(r"\w+", parameter)[-1])
            names.setdefault(function.lower(), groups)
        for function, attributes in _ACTIVATION.findall(text):
            suffix = "grad" if "grad" in header.name else ""
            names.setdefault(function.lower() + suffix, ([], re.findall(r"\w+", attributes), []))
    return names
