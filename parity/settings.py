"""What a run can be told. Each field is a `--parity-…` option and a `parity_…` setting of the ini file."""

from __future__ import annotations

import math
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from parity.errors import UsageError, unknown
from parity.vocabulary import card_of, mode_named, precision_named, type_of

LEVELS = ("smoke", "quick", "full")
GATES = ("all", "ordinary")


@dataclass(frozen=True)
class Option:
    """How a setting is typed. One with no `metavar` is a switch; a `many` one is repeatable and comma-separated."""

    name: str
    metavar: str | None
    help: str
    parse: Callable[[str], Any] = str
    many: bool = False

    @property
    def flag(self) -> str:
        return f"--parity-{self.name}"

    @property
    def key(self) -> str:
        return f"parity_{self.name.replace('-', '_')}"

    @property
    def for_parser(self) -> dict[str, Any]:
        """The keywords of `add_argument`. An option that is not given is None, so that a file's setting can apply."""
        takes = {"action": "append" if self.many else "store", "metavar": self.metavar}
        return {"dest": self.key, "help": self.help, "default": None} | (
            takes if self.metavar else {"action": "store_true"}
        )

    def read(self, given: bool | str | Sequence[str]) -> Any:
        if isinstance(given, bool):
            return given
        try:
            if isinstance(given, str):
                return self.parse(given.strip())
            words = [word.strip() for text in given for word in text.split(",") if word.strip()]
            if not words:
                raise UsageError("no name was given")
            return tuple(dict.fromkeys(map(self.parse, words)))
        except (UsageError, ValueError) as error:
            raise UsageError(f"{self.flag}: {error}") from None


def _option(default: Any, *args: Any, **kwargs: Any) -> Any:
    return field(default=default, metadata={"option": Option(*args, **kwargs)})


def _level(text: str) -> str:
    if text.lower() not in LEVELS:
        raise unknown("level", text, LEVELS)
    return text.lower()


def _gate(text: str) -> str:
    if text.lower() not in GATES:
        raise unknown("gate", text, GATES)
    return text.lower()


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise UsageError(f"{text!r} is not a positive number of seconds")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise UsageError(f"{text!r} is not a whole number below 2**31")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise UsageError(f"{text!r} is not a whole number")
    return int(text)


def _power(text: str) -> int:
    exponent = re.fullmatch(r"2(?:\*\*|\^)(\d\d?)", text)
    count = 2 ** int(exponent[1]) if exponent else _count(text)
    if count > 2**40:
        raise UsageError(f"{text!r} is more than 2**40")
    return count


def _pattern(text: str) -> str:
    if not text:
        raise UsageError("no name was given")
    return text


def _shard(text: str) -> tuple[int, int]:
    index, _, count = (part.strip() for part in text.partition("/"))
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise UsageError(f"{text!r} is not I/N with I from 1 to N")
    return int(index), int(count)


def _endpoint(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+:\d{1,5}", text):
        raise UsageError(f"{text!r} is not HOST:PORT")
    return text


def _interpreter(text: str) -> str:
    program = shutil.which(os.path.expanduser(text))
    if not program:
        raise UsageError(f"{text!r} is not an executable file")
    return os.path.abspath(program)  # not resolved: a virtual environment's python is a link to another one


def path(text: str) -> Path:
    return Path(text).expanduser().absolute()


@dataclass(frozen=True)
class Settings:
    devices: tuple[str, ...] = _option((), "device", "TYPE[:N]", "test this device alone; repeatable", many=True)
    ops: tuple[str, ...] = _option((), "op", "NAME[,NAME]", "op checks by API or kernel name", many=True)
    precisions: tuple[str, ...] = _option(
        (), "dtype", "DTYPE[,DTYPE]", "dtypes or AMP levels, such as fp16 or O2", precision_named, many=True
    )
    modes: tuple[str, ...] = _option(
        (), "mode", "MODE[,MODE]", "eager, to_static, sot or static", mode_named, many=True
    )
    level: str = _option(
        "quick", "level", "smoke|quick|full", "smoke is the shortest; full adds shapes and a search", _level
    )
    seed: int = _option(0, "seed", "N", "the seed of every input and initial weight (default 0)", _seed)
    simulate: bool = _option(False, "simulate", None, "stand sim in for named hardware that is absent")
    python: str | None = _option(None, "python", "PATH", "the interpreter whose Paddle is under test", _interpreter)
    timeout: float = _option(300.0, "timeout", "SECONDS", "for one case, without a worker's start", _seconds)
    known: Path | None = _option(None, "known", "FILE", "a TOML file of known failures", path)
    strict: bool = _option(False, "strict", None, "count fallback, unsupported and inconclusive as failures")
    report: Path | None = _option(None, "report", "DIR", "write report.json, report.html and repro/ there", path)
    mnist: Path | None = _option(None, "mnist", "DIR", "train lenet on the MNIST IDX files in this folder", path)
    continue_run: bool = _option(False, "continue", None, "keep the results already in the report, and run the rest")
    shard: tuple[int, int] | None = _option(None, "shard", "I/N", "run the I-th of N parts, counted from 1", _shard)
    arithmetic: tuple[str, ...] = _option(
        (), "arithmetic", "[KERNEL:]NAME", "what the hardware legitimately does, such as matmul:tf32", many=True
    )
    tf32: bool = _option(False, "tf32", None, "let a GPU or XPU use TF32 in float32 matmul and convolution")
    bundle: Path | None = _option(None, "bundle", "DIR", "run the op checks that `parity record` stored there", path)
    cases: Path | None = _option(None, "cases", "FILE", "check the calls of this list instead of the catalogue", path)
    cases_limit: int = _option(
        1 << 23, "cases-limit", "N", "the most elements in a listed call's inputs, or outputs (default 2**23)", _count
    )
    gate: str = _option("all", "gate", "all|ordinary", "ordinary: failures at edge inputs alone do not count", _gate)
    nondeterministic: bool = _option(False, "nondeterministic", None, "leave a GPU or NPU its default algorithms")
    sample: str | None = _option(None, "sample", "PATTERN", "of op checks, only the samples of this name", _pattern)
    elements: int = _option(0, "elements", "N", "also try each op past so many elements, such as 2**31", _power)

    search: float = _option(0.0, "search", "SECONDS", "look for wrong programs so long on each backend", _seconds)
    cinn: bool = _option(False, "cinn", None, "let CINN compile the graphs of to_static, on a GPU")
    hosts: int = _option(1, "hosts", "N", "run the collectives across N hosts, with the same command on each", _count)
    master: str | None = _option(None, "master", "HOST:PORT", "where those hosts meet", _endpoint)

    def __post_init__(self) -> None:
        if not self.hosts or (self.hosts > 1) != bool(self.master):
            raise UsageError("--parity-hosts, with a number above 1, and --parity-master go together")
        if self.bundle and self.cases:
            raise UsageError("--parity-cases needs the reference, so it does not go with --parity-bundle")
        if self.elements and (self.bundle or self.cases):
            raise UsageError("--parity-elements does not go with a bundle or a list of calls, whose sizes are fixed")

    def named_cards(self, backend: str) -> list[int]:
        """The cards that were named by number. If there are any, no other is touched: it may be someone else's."""
        cards = [card_of(name)[1:] for name in self.devices if type_of(name).lower() == backend]
        return list(dict.fromkeys(map(int, cards))) if all(map(str.isdecimal, cards)) else []

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {setting.name: setting.metadata["option"] for setting in fields(cls)}

    def arguments(self) -> list[str]:
        """The command line that gives these settings."""
        words = []
        for setting in fields(self):
            option, value = setting.metadata["option"], getattr(self, setting.name)
            if value != setting.default:
                parts = value if isinstance(value, tuple) else [value]
                text = ("," if option.many else "/").join(map(str, parts))
                words.append(option.flag if option.metavar is None else f"{option.flag}={text}")
        return words

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Settings:
        """Settings from what was typed, by field name. None stands for not given."""
        options = cls.options()
        return cls(**{name: options[name].read(value) for name, value in given.items() if value is not None})
