"""An op check's call, compiled as a program of its own."""

from __future__ import annotations

from parity.errors import Unsupported
from parity.worker.ipu.program import run_forward
from parity.worker.ops.calls import Call


class IpuCall(Call):
    is_graph = True

    def forward(self) -> None:
        if not self.arrays:
            raise Unsupported("an IPU program needs an input")
        self.values = run_forward(self.apply, self.arrays)
