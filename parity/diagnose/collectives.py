"""Finding what to blame when a collective goes wrong, or a run that rests on collectives."""

from __future__ import annotations

from parity.backends.base import Backend, Target
from parity.cases.collectives import OF_MESSAGES, ROOTED
from parity.cases.runtime import OTHER_STREAMS
from parity.checks.base import execute
from parity.checks.collectives.check import CollectiveCheck
from parity.checks.runtime.plan import check_of
from parity.diagnose.runtime import own_blames
from parity.result import Action, Blame, Result
from parity.runner.pool import WorkerPool

_IN_TRAINING = ("all_reduce", "broadcast", "all_gather", "reduce", "send")
_IN_SUBGROUPS = "It goes wrong only in groups where a rank's place is not its number."


class CollectiveFaults:
    """The calls are checked in an order in which each comes after those that Paddle may make it of."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._of_messages: dict[Backend, list[Blame]] = {}
        self._of_subgroups: dict[Backend, list[Blame]] = {}
        self._of_splitting: dict[Backend, list[Blame]] = {}
        self._under_training: dict[Backend, list[Blame]] = {}

    def blames(self, backend: Backend, result: Result) -> list[Blame]:
        own = own_blames(result)
        if result.trial and all(sample.subgroup for sample in result.trial):
            if result.name not in (*ROOTED, *OF_MESSAGES, "send"):  # It takes no rank, so it cannot mistake one.
                blame = Blame(Action.FIX, "xccl_comm_init_rank", None, _IN_SUBGROUPS).showing(result.faults[0])
                self._of_subgroups.setdefault(backend, [blame])
            return self._of_subgroups.get(backend, own)
        if result.trial and all(sample.is_split for sample in result.trial):
            if result.name == "all_gather":  # It is right into one tensor, so the fault lies in taking that apart.
                self._pool.turn_to(backend, keeps_ranks=False)
                self._of_splitting[backend] = own_blames(execute(check_of(OTHER_STREAMS, backend), self._pool))
            own = self._of_splitting.get(backend) or own
        if result.name == "send":
            self._of_messages.setdefault(backend, own)
        return self._of_messages.get(backend, own) if result.name in OF_MESSAGES else own

    def under_training(self, backend: Backend) -> list[Blame]:
        """Those of the first collective that is wrong alone. A garbled message can make any kernel raise."""
        if backend not in self._under_training:
            checks = (CollectiveCheck(name=name, target=Target(backend, "eager", "float32")) for name in _IN_TRAINING)
            results = (execute(check, self._pool, self._pool.known) for check in checks)
            wrong = (result for result in results if any(not sample.around for sample in result.trial or ()))
            first = next((result for result in wrong if result.faults), None)
            self._under_training[backend] = self.blames(backend, first) if first else []
            self._pool.turn_to(backend, keeps_ranks=False)
        return self._under_training[backend]
