"""Reading a curve from a watched run's report, a training log or a CSV file."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from parity.curves.curve import Curve, in_order
from parity.curves.logs import SUITES, Line, training_lines
from parity.errors import UsageError
from parity.report.document import Report
from parity.report.sign_off import checksum_of_losses
from parity.vocabulary import abridged

_LARGEST = 1 << 30  # bytes
_STEP_COLUMNS = ("step", "steps", "global_step", "global step", "iter", "iters", "iteration", "id", "epoch")
_HEADING = re.compile(rf'^(.*[,;\t])? *"?({"|".join(_STEP_COLUMNS)}|loss)"? *([,;\t]|$)', re.IGNORECASE | re.MULTILINE)
_NO_LOSS = re.compile(r"\blr\b|rate|time|acc|epoch", re.IGNORECASE)
_NOT_A_NUMBER = ("#NUM!", "#N/A", "#DIV/0!", "#VALUE!")  # as spreadsheets spell it
_MOST_NAMED = 12


def read(path: Path, series: str | None = None) -> Curve:
    """Raises `UsageError` unless the file holds that series, or else one that is plainly the loss."""
    if path.is_dir() or path.suffix == ".json":
        return _of_report(path, series)
    try:
        if path.stat().st_size > _LARGEST:
            raise UsageError(f"{path} is larger than 1 GiB; keep only its lines that have a loss")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if path.suffix.lower() not in (".csv", ".tsv") and (found := training_lines(text)):
        return _curve(path, f"a {found[0].name} log", found[1], series, found[0].is_averaged)
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text; save it as that, or as CSV UTF-8")
    if path.suffix.lower() not in (".csv", ".tsv"):
        names = ", ".join(dict.fromkeys(suite.name for suite in SUITES))
        raise UsageError(f"{path} has no training step as {names} log them; a table must be named .csv")
    try:
        return _curve(path, "a CSV file", _rows(path, text), series)
    except csv.Error as error:
        raise UsageError(f"{path} is not CSV: {error}") from None


def _of_report(path: Path, series: str | None) -> Curve:
    """Each rank has the loss of its own part of a batch. Their mean is the whole batch's."""
    report = Report.load(path)
    try:
        account = report.environment.get("watch", {})
        ranks = {rank["rank"]: dict(rank["losses"]) for rank in account.get("ranks", ()) if rank.get("losses")}
        named = {"loss": list(ranks.values())} | {f"rank{n}": [own] for n, own in ranks.items() if n is not None}
        if not ranks:
            raise UsageError(f"{path} holds no losses; it must be the report of `parity watch` on a script that trains")
        if (series := series or "loss") not in named:
            raise UsageError(f"{path} has no series {series!r}; it has {', '.join(named)}")
        steps = sorted(set.intersection(*map(set, named[series])))
        values = np.mean([[float(own[step]) for step in steps] for own in named[series]], 0)
        curve = Curve(path, "a watched run", series, *in_order(zip(steps, values, strict=True)))
        backend, is_simulated = report.environment["named"][0], any(result.simulated for result in report.results)
        curve = replace(curve, checksum=checksum_of_losses(report.environment))
        return replace(curve, command=list(map(str, account["command"])), backend=backend, is_simulated=is_simulated)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"the losses in {path} are damaged ({type(error).__name__}: {error})") from None


def _rows(path: Path, text: str) -> list[Line]:
    """Where a comma is the decimal point, a spreadsheet separates its cells by semicolons."""
    heading = _HEADING.search(text)  # a title may stand above it
    above, text = (text[: heading.start()].count("\n"), text[heading.start() :]) if heading else (0, text.lstrip("\n"))
    delimiter = max("\t;,", key=text.partition("\n")[0].count)
    table = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    thousands = re.compile(rf"[\s{'.' if delimiter == ';' else ','}](?=\d{{3}}(\D|$))")
    names = [name.strip() for name in next(table, [])]
    if not names or not math.isinf(_number(names[0], math.inf)):
        raise UsageError(f"{path} needs a first row that names its columns, such as: step,loss")
    if len(named := [name.lower() for name in names if name]) > len(set(named)):
        raise UsageError(f"{path} has two columns of one name")
    column = next((name for usual in _STEP_COLUMNS for name in names if name.lower() == usual), None)
    lines: list[Line] = []
    for cells in (cells for cells in table if any(map(str.strip, cells))):
        if any(map(str.strip, cells[len(names) :])):
            raise UsageError(f"{path}, row {above + table.line_num}: it has more cells than the first row has names")
        row = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if cell.strip()}
        if list(row.items()) == [(name, name) for name in row]:  # two files have been joined
            continue
        step = _number(thousands.sub("", row.pop(column, "")).replace(",", "."), math.nan) if column else len(lines)
        if not (0 <= step < 2**53 and step == int(step)):
            raise UsageError(f"{path}, row {above + table.line_num}: its {column!r} is not a whole number")
        lines.append((int(step), {name: cell.replace(",", ".") for name, cell in row.items()}))
    return lines


def _curve(path: Path, source: str, lines: Sequence[Line], series: str | None, is_averaged: bool = False) -> Curve:
    series = _chosen(path, list(dict.fromkeys(name for _, numbers in lines for name in numbers)), series)
    texts = [(step, numbers[series]) for step, numbers in lines if series in numbers]
    try:
        steps, values = in_order((step, math.nan if text in _NOT_A_NUMBER else float(text)) for step, text in texts)
    except ValueError as error:
        raise UsageError(f"{path}: in {series!r}, {error}") from None
    places = [Decimal(text).as_tuple().exponent for _, text in texts if math.isfinite(_number(text, math.nan))]
    resolution = 10.0 ** min(float(np.median(np.array(places or [-20], float))), 0)
    return Curve(path, source, series, steps, values, is_averaged, resolution)


def _chosen(path: Path, names: Sequence[str], requested: str | None) -> str:
    if not names:
        raise UsageError(f"{path} holds no numbers")
    exact = [name for name in names if name.lower() == (requested or "loss").lower()]
    others = [name for name in names if not _NO_LOSS.search(name)]
    losses, values = (
        [name for name in names if "loss" in name.lower()],
        [name for name in names if name.lower() == "value"],
    )
    for candidates in [exact] if requested else [exact, losses or values or others]:
        if len(candidates) == 1:
            return candidates[0]
    problem = f"has no series {requested!r}" if requested else "does not tell which series is the loss"
    raise UsageError(f"{path} {problem}; name one with --series: {abridged(names, _MOST_NAMED)}")


def _number(text: str, otherwise: float) -> float:
    try:
        return float(text)
    except ValueError:
        return otherwise
