"""Measure a device's arithmetic, and print the line that declares it.

Nothing is allowed until that line is in your settings. A trait that one kernel alone shows is that kernel's fault.
"""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Sequence

from parity.commands._options import add_settings, named_backends, settings_from
from parity.errors import Unavailable, UsageError
from parity.runner.lab import Lab
from parity.traits.device import on_device
from parity.traits.measure import Trait, line_to_paste, measure


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "devices", "simulate", "python", "timeout", "tf32")


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    if len(settings.devices) > 1:
        raise UsageError("name one device, since each has a line of its own")
    with Lab(settings) as lab:
        (backend,) = named_backends(lab)
        traits = measure(on_device(lab, backend), backend.precisions)
    if not any(each.evidence for each in traits):
        raise Unavailable(f"nothing ran on {backend.label}: it has none of the kernels that are probed")
    print(f"The arithmetic of {backend.label}{' (simulated)' * backend.simulated}\n")
    show(traits)
    return 0


def show(traits: Sequence[Trait]) -> None:
    for trait in traits:
        print(f"{trait.name}: {'yes' if trait.declarations else 'no' if trait.evidence else 'not measured'}")
        for line in trait.evidence:
            print(textwrap.fill(line, 118, initial_indent="  ", subsequent_indent="    "))
    print(f"\n{line_to_paste(traits)}")
