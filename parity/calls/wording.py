"""A mismatch's tensor by the op's own argument names. Known failures still go by its number, as in `gradient 0`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from parity.cases.samples import Array, Sample, leaves

_NUMBERED = re.compile(r"(gradient|second gradient|input) (\d+)")


def in_words(tensor: str, sample: Sample, parameters: Sequence[str]) -> str:
    """Such as "the gradient of x, with weight frozen". Empty where the names are not known."""
    numbered = _NUMBERED.fullmatch(tensor)
    if not numbered or leaves(sample.args[len(parameters) :], Array):
        return ""
    names = list(_tensor_names(sample, parameters))
    what, name = numbered[1], names[int(numbered[2])]
    if what == "input":
        return f"the input {name}"
    frozen = "" if sample.frozen is None else f", with {names[sample.frozen]} frozen"
    return f"the {what} of {name}{frozen}"


def _tensor_names(sample: Sample, parameters: Sequence[str]) -> Iterator[str]:
    for name, value in (*zip(parameters, sample.args, strict=False), *sample.kwargs.items()):
        if isinstance(value, Array):
            yield name
        else:
            yield from (f"{name}[{i}]" for i in range(len(leaves(value, Array))))
