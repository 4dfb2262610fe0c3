"""Write the pages that follow from the package's data: `python docs/generate.py`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from parity.backends.sim.faults import KINDS
from parity.cases.layers import LAYERS
from parity.cases.ops import catalogue
from parity.cases.scope import unchecked, vendor_kernels
from parity.checks.ops.census import Census, take_census
from parity.known.entries import Entry, paddle_bugs
from parity.runner.pool import WorkerPool

REFERENCE = Path(__file__).parent / "reference"
NATIVE = REFERENCE.parents[1] / "parity/backends/sim/native"
_NOTICE = "<!-- Written by `python docs/generate.py`; edit that, or the data that it reads. -->"
_MODULES = [
    [
        "`fft`, `signal`",
        "Each transform as it is called, and again on real and imaginary parts (`fft.rfft.parts`) for its gradient",
        "No half precision",
    ],
    [
        "`distribution`",
        "`log_prob`, `entropy` and `kl_divergence` with their gradients, and the distribution of `sample`",
        "Plain parameters, in eager mode and in float32 or float64. No `rsample`, `cdf` or transform",
    ],
    [
        "`geometric`",
        "Segment reductions and message passing with their gradients; reindexing; sampling of neighbours",
        "A sampler must give distinct neighbours of its node. Their chances are not judged",
    ],
    [
        "`sparse`",
        "Each op in COO and in CSR, where Paddle has both, against the dense op. Select one as `sparse.add`",
        "Eager mode. A device without the kernel is `unsupported`, and so is `sim`: only the CPU has run these checks",
    ],
    [
        "`vision.ops`",
        "Boxes, anchors, proposals and suppression. Pooling over boxes, `deform_conv2d` and `yolo_loss` with gradients",
        "No image files",
    ],
]


def bugs_page() -> str:
    lines = [
        "# Paddle's own bugs\n",
        _NOTICE,
        "\nThese are wrong results of Paddle's CPU wheels, from 2.6.2 to 3.3.1. They ship as",
        "[known failures](../vendor/known-failures.md) in `parity/known/paddle/`. A device that goes wrong in the",
        "same way is `inherited`, and one that is right passes. Those for `gpu` are read from Paddle's CUDA source,",
        "and have not been seen on a card.",
        "\nThe older wheels and oneDNN were swept at the default level only. For a bug that only `full` shows, the",
        "lower bound of the versions is therefore assumed.",
    ]
    for family in dict.fromkeys(map(_family, paddle_bugs())):
        rows = (_bug(entry) for entry in paddle_bugs() if _family(entry) == family)
        lines += [f"\n## {family}\n", *_table(["Check", "Paddle", "Where", "What happens"], rows)]
    return "\n".join(lines) + "\n"


def _family(entry: Entry) -> str:
    return Path(entry.source.rpartition(", entry ")[0]).stem.replace("_", " ").capitalize().replace("Cuda", "CUDA")


def _bug(entry: Entry) -> list[str]:
    where = ["any device"] if entry.any_device else []
    where += ["withheld from devices"] if entry.withheld else []
    where += [
        pattern or "forward"
        for key in ("backend", "mode", "precision", "variant")
        for pattern in entry.patterns.get(key, ())
    ]
    names = "any op" if entry.patterns["name"] == ("*",) else _names(entry.patterns["name"])
    return [names, f"`{','.join(sorted(map(str, entry.paddle), reverse=True))}`", _names(where), _text(entry.reason)]


def catalogue_page(census: Census) -> str:
    vendors = vendor_kernels()
    figures = {
        "Distinct public functions that are checked": len(census.checked),
        "... against a NumPy or SciPy definition": len(census.defined),
        "In-place variants that are checked with them": len(census.in_place),
        "Public functions that are not checked, for the reasons below": len(census.listed),
        "Declarations, counting optimizers and other kernels": len(catalogue()),
        "Vendors' kernels that are launched": f"{len(vendors & census.launched)} of {len(vendors)}",
        "[Layers](layers.md)": len(LAYERS),
    }
    lines = [
        "# What the catalogue covers\n",
        _NOTICE,
        "\n`python docs/generate.py` measures these figures on the CPU, and on [`sim`](sim.md) (simulated) for an op",
        f"that the CPU cannot run. They are for Paddle {census.paddle}.\n",
        *_table(["", "Number"], ([name, str(number)] for name, number in figures.items())),
        "\nThe public functions are those of `paddle` and `paddle.Tensor`, and of the modules `linalg`,",
        "`nn.functional`, `fft`, `signal`, `distribution`, `geometric`, `sparse`, `nn.quant`, `vision.ops` and",
        "`incubate.nn.functional`. From `fft` on, a class counts as one too. An alias or a method counts with the",
        "function that it stands for. `--parity-op` answers a name that is not checked with its reason.",
        "\nThe vendors' kernels are those that four plug-ins of",
        "[PaddleCustomDevice](https://github.com/PaddlePaddle/PaddleCustomDevice) register, and one counts",
        "as launched when Paddle's dispatcher is seen to choose it. [`parity coverage`](../vendor/coverage.md)",
        "measures the same for your device. The reasons are in `parity/cases/unchecked/`.",
        "\n## What is checked of each module\n",
        *_table(["Module", "Checked", "Limits"], _MODULES),
        "\n[Language-model kernels](../kernels/language-models.md) covers `nn.quant` and `incubate.nn.functional`.",
    ]
    for title, key in (("Functions that are not checked", "apis"), ("Kernels that are not launched", "kernels")):
        rows = ([_names(names), _text(entry.reason)] for entry in unchecked() if (names := getattr(entry, key)))
        lines += [f"\n## {title}\n", *_table(["Names", "Why"], rows)]
    lines += ["\n## Faults of sim\n", *_table(["Kind", "Options, with their defaults", "The kernel…"], _kinds())]
    lines += ["\nThese are for the entries of its runtime:\n", *_table(["Kind", "Options", "Entries"], _entry_kinds())]
    return "\n".join(lines) + "\n"


def _kinds() -> Iterator[list[str]]:
    source = "".join(file.read_text() for file in NATIVE.glob("kinds*"))
    options = dict(re.findall(r'{"(\w+)", "(.+?)?", Stage::', source))
    for name, kind in KINDS.items():
        yield [_names([name]), _names(filter(None, options[name].split(","))), kind.meaning + " (honest)" * kind.honest]


def _entry_kinds() -> Iterator[list[str]]:
    source = (NATIVE / "runtime/entry.cc").read_text().replace("\\\n", "")
    macros = dict(re.findall(r"#define (\w+) +(.*)", source))

    def entries(text: str) -> list[str]:
        words = re.findall(r"\w+", text)
        return [entry for word in words for entry in (entries(macros[word]) if word in macros else [word])]

    for name, where, options in re.findall(r'OfEntries\("(\w+)", (.*?)(?:, "(.*)")?\),\n', source):
        yield [_names([name]), options and _names([options]), "all" if where == "ENTRIES" else _names(entries(where))]


def _table(head: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    return (f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _text(text: str) -> str:
    """Reasons are plain text, full of characters that Markdown would take for its own."""
    return "".join("\\" * (character in "\\*_|<[~") + character for character in " ".join(text.split()))


if __name__ == "__main__":
    (REFERENCE / "paddle-bugs.md").write_text(bugs_page(), encoding="utf-8")
    with WorkerPool() as pool:
        (REFERENCE / "catalogue.md").write_text(catalogue_page(take_census(pool)), encoding="utf-8")
