"""Measure a device's arithmetic, and print the line that declares it.

Nothing is allowed until that line is in your settings. A trait that one kernel alone shows is that kernel's fault.
Exits with 1, and prints no line, if the device cannot add or most kernels are wrong on ordinary values.
"""

from __future__ import annotations

import argparse
import textwrap

from parity.commands._options import add_settings, named_backends, settings_from
from parity.errors import Unavailable, UsageError
from parity.runner.pool import WorkerPool
from parity.traits.device import on_device
from parity.traits.measure import Measurement, line_to_paste, measure


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "devices", "simulate", "python", "timeout", "tf32")


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    if len(settings.devices) > 1:
        raise UsageError("name one device, since each has a line of its own")
    with WorkerPool(settings) as pool:
        (backend,) = named_backends(pool)
        measurement = measure(on_device(pool, backend), backend.precisions)
    if not (measurement.broken or measurement.sound):
        raise Unavailable(f"nothing ran on {backend.label}: it has none of the kernels that are probed")
    print(f"The arithmetic of {backend.label}{' (simulated)' * backend.simulated}\n")
    show(measurement)
    return int(measurement.cannot_compute)


def show(measurement: Measurement) -> None:
    if measurement.broken:
        print("wrong on ordinary values, and so left out:")
        print(*(f"  {name}: {fault}"[:118] for name, fault in measurement.broken.items()), sep="\n")
    if measurement.cannot_compute:
        print("\nNo declaration can explain this. Fix these kernels first; `parity run` says more about them.")
        return
    for trait in measurement.traits:
        print(f"{trait.name}: {'yes' if trait.declarations else 'no' if trait.evidence else 'not measured'}")
        for line in trait.evidence:
            print(textwrap.fill(line, 118, initial_indent="  ", subsequent_indent="    "))
    print(f"\n{line_to_paste(measurement.traits)}")
