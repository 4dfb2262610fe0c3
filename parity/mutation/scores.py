"""What became of each mutant, as a file and as figures."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path

import tomlkit

from parity.errors import UsageError
from parity.known.entries import text_of


class Fate(str, Enum):
    CAUGHT = "caught"
    SURVIVED = "survived"
    SAME_CODE = "compiles to the same code"
    BROKEN = "does not compile"


@dataclass(frozen=True)
class Row:
    id: str
    before: str
    after: str
    kernels: Sequence[str]  # those that run the changed line
    fate: Fate
    check: str = ""  # the first that failed
    message: str = ""
    blamed: Sequence[str] = field(default_factory=list)

    @property
    def is_well_blamed(self) -> bool:
        """Whether its finding names a kernel that runs the changed line, and no other."""
        return bool(self.blamed) and {*self.blamed} <= {*self.kernels}


def save(rows: Sequence[Row], file: Path) -> None:
    file.write_text(json.dumps(list(map(asdict, rows)), indent=1), encoding="utf-8")


def load(file: Path) -> list[Row]:
    try:
        return [Row(**{**row, "fate": Fate(row["fate"])}) for row in json.loads(file.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{file} is not a file that `parity mutate --json` wrote: {error}") from None


def equivalents(file: Path) -> dict[str, str]:
    """The reason why each listed mutant changes no behaviour, by its id."""
    try:
        reasons = tomlkit.parse(text_of(file).removeprefix("\ufeff")).unwrap()
    except ValueError as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    for id, reason in reasons.items():
        if not (isinstance(reason, str) and reason.strip()):
            raise UsageError(f'{file}: {id!r} needs a reason; write "ID" = "why it changes nothing"')
    return reasons


def survivors(rows: Sequence[Row], equivalent: Mapping[str, str]) -> list[Row]:
    return [row for row in rows if row.fate is Fate.SURVIVED and row.id not in equivalent]


def summary(rows: Sequence[Row], equivalent: Mapping[str, str]) -> Iterator[str]:
    missed, caught = survivors(rows, equivalent), [row for row in rows if row.fate is Fate.CAUGHT]
    for row in missed:
        yield from (f"survived: {row.id}, in {', '.join(row.kernels)}", f"  - {row.before}", f"  + {row.after}")
    for row in (row for row in caught if not row.is_well_blamed):
        yield f"caught, but blamed on {', '.join(row.blamed) or 'no kernel'}: {row.id}, in {', '.join(row.kernels)}"
    fates = Counter(row.fate for row in rows)
    yield f"{len(rows)} mutants: {fates[Fate.BROKEN]} do not compile, {fates[Fate.SAME_CODE]} give the same code"
    yield f"set aside as equivalent: {fates[Fate.SURVIVED] - len(missed)}"
    yield f"caught: {_share(len(caught), len(caught) + len(missed))}"
    yield f"blamed on the mutated kernel: {_share(sum(row.is_well_blamed for row in caught), len(caught))}"


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole}" + (f" ({part / whole:.1%})" if whole else "")
