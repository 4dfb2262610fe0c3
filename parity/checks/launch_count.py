"""Counting what a model launched, apart from the judging, so that a launch which nothing judged cannot go unnoticed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from parity.protocol.devices import Launch
from parity.protocol.recording import DRAWS, Tally

OUT_OF_SIGHT = "it was launched outside any call that can be seen"


class LaunchCount:
    """Each launch is judged, or harmless as a random draw is, or else a gap with its reason.

    The sum is drawn for each step of each process, so that a surplus in one cannot hide a gap in another.
    """

    def __init__(self) -> None:
        self.launched, self.judged, self.gaps = Counter[Launch](), Counter[Launch](), Counter[Launch]()
        self.reasons: dict[Launch, str] = {}  # of the first gap
        self.harmless: dict[Launch, str] = {}  # why some of its launches cannot matter
        self.custom: set[str] = set()  # a user's own ops, of which some launch was not judged
        self._claimed: dict[object, Counter[Launch]] = defaultdict(Counter)  # in each process's open step

    def claim(self, launches: Sequence[Launch], process: object, was_judged: bool) -> None:
        """Enter the launches of a call that has a record."""
        self._claimed[process].update(launches)
        self.judged.update(launches if was_judged else ())

    def add_gap(self, launch: Launch, why: str, count: int = 1) -> None:
        self.gaps[launch] += count
        self.reasons.setdefault(launch, why)

    def close_step(self, tally: Tally, process: object) -> None:
        claimed = self._claimed.pop(process, Counter())
        self.custom.update(tally.custom)
        for launch, count, why in tally.harmless:
            claimed[launch] += count
            self.harmless.setdefault(launch, why)
        for launch, count in tally.launches:
            self.launched[launch] += count
            why = tally.skipped.get(launch.kernel, OUT_OF_SIGHT)
            if why == DRAWS or launch.kernel.startswith("empty"):  # a recording in format 1 says no more than this
                self.harmless.setdefault(launch, DRAWS if why == DRAWS else "it only allocates")
            elif count > claimed[launch]:
                self.add_gap(launch, why, count - claimed[launch])
