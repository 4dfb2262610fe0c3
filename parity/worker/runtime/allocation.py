"""Probes of the entries that allocate and free. They hold at most an eighth of the card's memory."""

from __future__ import annotations

import contextlib
import random
from typing import Any, Iterator

import paddle

from parity.errors import Unsupported
from parity.protocol.runtime import Probed
from parity.worker import memory
from parity.worker.runtime.probing import (
    HOST,
    allocate,
    calling,
    card_bytes,
    difference,
    pattern,
    poison,
    put,
)

_LARGEST_CARD = 256 << 30  # bytes
_MORE_THAN_ANY_CARD = 1 << 50
_LIVE_SIZES = (1, 255, 256, 257, 4096, 65537, 1 << 20, (1 << 20) + 4097, 3 << 20, (4 << 20) + 2049)
_CHURN, _MOST_LIVE = 240, 24  # blocks
_MARGIN = 16  # bytes that are left alone at a block's end, so that a copy which overruns spoils no neighbour


def live_blocks(entry: str) -> Iterator[Probed]:
    """Paddle's cache is emptied first, so that the plug-in is asked for the blocks."""
    yield Probed("churn", wrong=_clash_under_churn())
    memory.empty_cache()
    blocks = [allocate(size) for size in _LIVE_SIZES * 2]
    del blocks[::3]
    memory.empty_cache()
    blocks += [allocate(size) for size in _LIVE_SIZES]
    yield Probed("addresses", wrong=_clash(blocks))

    # Two addresses may still be one memory. Each block is compared with its own first reading, whatever the copies do.
    parts = [block._slice(0, block.shape[0] - _MARGIN) for block in blocks if block.shape[0] > _MARGIN]
    readings = []
    for part in parts:
        with calling("memory_copy_h2d"):
            part.copy_(paddle.to_tensor(values := pattern(part.shape[0]), place=HOST), True)
        readings.append((values, _read(part)))
    changes = (
        difference(_read(part), values) for part, (values, first) in zip(parts, readings) if (first == values).all()
    )
    change = next(filter(None, changes), "")
    yield Probed("contents", wrong=change and f"a block changed when others were written: {change}")


def _clash_under_churn() -> str:
    """Blocks of any size come and go, so that a plug-in's own pool has to split, join and reuse them."""
    chance, largest = random.Random(0), min(max(_LIVE_SIZES), card_bytes() // (8 * _MOST_LIVE))
    blocks: list = []
    for _ in range(_CHURN):
        if len(blocks) == _MOST_LIVE:
            blocks = chance.sample(blocks, _MOST_LIVE // 2)
        with calling("device_memory_deallocate"):
            memory.empty_cache()
        blocks.append(allocate(int(largest * 2 ** -chance.uniform(0, 12)) + 1))
        if clash := _clash(blocks):
            return clash
    return ""


def _clash(blocks: list) -> str:
    spans = sorted((block.data_ptr(), block.shape[0]) for block in blocks)
    clashes = (start for (start, size), (following, _) in zip(spans, spans[1:]) if start + size > following)
    return next((f"the block at {start:#x} reaches into the next" for start in clashes), "")


def when_full(entry: str) -> Iterator[Probed]:
    """The request is for more than there is, so that nothing is taken from the card's other users."""
    with contextlib.suppress(Exception):
        allocate(_MORE_THAN_ANY_CARD)
        yield Probed("raises", wrong="a request for 2**50 bytes succeeded")
        return
    yield Probed("raises")
    memory.empty_cache()
    allocate(max(_LIVE_SIZES))
    yield Probed("usable-afterwards")


def freed_blocks(entry: str) -> Iterator[Probed]:
    """A block is taken and freed until more has been taken than any card has."""
    size, addresses = card_bytes() // 16, []
    for taken in range(0, _LARGEST_CARD, size):
        memory.empty_cache()
        try:
            address = allocate(size).data_ptr()
        except Exception:
            if not taken:
                raise Unsupported("less than a sixteenth of the card's memory is free") from None
            yield Probed("comes-back", wrong=f"the card was full after {taken >> 20:,} MB had been taken and freed")
            return
        with calling(entry):
            memory.empty_cache()
        addresses.append(address)
    is_blind = len(set(addresses)) == len(addresses)
    yield Probed("comes-back", blind="no address was given twice, though the card never filled up" * is_blind)


def _read(part: Any) -> Any:
    """Fresh memory of the host's might hold the right bytes by chance."""
    target = put(poison(part.shape[0]), HOST)
    with calling("memory_copy_d2h"):
        target.copy_(part, True)
    return target.numpy()
