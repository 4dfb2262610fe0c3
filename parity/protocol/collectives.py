"""One rank's part in a collective."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from parity.protocol.recording import Site
from parity.wire import message

POINT_TO_POINT = ("send", "batch_isend_irecv")


def entry_of_call(name: str, is_sender: bool) -> str:
    """The plug-in's entry behind a call of `paddle.distributed`. Paddle makes some calls of sends and receives."""
    if name in (*POINT_TO_POINT, "gather", "scatter"):
        return "xccl_send" if is_sender else "xccl_recv"
    return "xccl_" + {"barrier": "all_reduce", "alltoall": "all_to_all", "alltoall_single": "all_to_all"}.get(
        name, name
    )


@message
@dataclass(frozen=True)
class CollectiveCall:
    """One rank's part in a sample. `parity.cases.collectives.Sample` explains the last fields."""

    name: str
    group: list[int]
    in_subgroup: bool
    inputs: list[np.ndarray]  # one, or one for each peer
    output_shapes: list[tuple[int, ...]]
    peers: list[int]  # of a point-to-point call's inputs, and then of its outputs
    sized: bool  # whether the call is told the sizes of the parts
    dtype: str
    op: str
    root: int
    form: str
    layout: str
    manner: str

    @property
    def is_in_place(self) -> bool:
        return self.name in ("all_reduce", "reduce", "broadcast")


@message
@dataclass(frozen=True)
class Exchange:
    """What one rank put into a call, and got out of it. All ranks are given by their numbers in the whole job."""

    name: str
    rank: int
    group: list[int]
    op: str
    root: int
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    peers: Sequence[int] = ()
    damage: str = ""  # how it wrote where it should not have
    key: str = ""  # in a recording, the same for all the ranks' parts in one call
    site: Site | None = None
    unjudged: str = ""  # why its outputs could not be read
