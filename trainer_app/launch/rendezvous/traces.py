"""What the ranks of a hanging job say about their collectives, and what follows from it.

A host only queues work for its GPU. When a GPU or a link hangs, each host runs on until it needs a
result, so the one that is furthest behind need not be at fault. The collectives tell the cases
apart: one that every rank has called, and that does not finish, waits for no host.
"""

from dataclasses import dataclass

from trainer_app.phrases import listed

_MOST_NAMED = 4


@dataclass(frozen=True)
class Collective:
    """A call such as an all-reduce, as the flight recorder has it."""

    group: str  # the backend and the name of its process group
    number: int  # counts the group's collectives, alike on all of its ranks
    operation: str  # such as "nccl:all_reduce"
    shapes: str  # of its tensors, where the ranks must agree on them
    members: list[int] | None  # the group's ranks, or None for all

    def __str__(self) -> str:
        return " of ".join(filter(None, [self.operation, self.shapes]))


@dataclass(frozen=True)
class RankTrace:
    """A rank's answer to an inspection."""

    rank: int
    name: str  # with its host
    called: dict[str, int]  # the number of the last collective of each group
    unfinished: list[Collective]  # the oldest of each group, oldest first
    gpu_is_busy: bool


@dataclass(frozen=True)
class Finding:
    """Why the rank that is furthest behind does not go on, in a sentence or two."""

    text: str = ""
    names_the_rank: bool = True  # false where it is no more at fault than any other


def explain(rank: int, traces: list[RankTrace], world_size: int) -> Finding:
    """Returns what the traces say about `rank`. Ranks that did not answer have no trace."""
    by_rank = {trace.rank: trace for trace in traces}
    own = by_rank.get(rank)
    if own is None:
        return Finding()
    if own.unfinished:
        return _explain_wait(own, by_rank, world_size)
    if own.gpu_is_busy:
        text = "Its GPU has not finished the work that it was given: check it with nvidia-smi."
        return Finding(text)
    return Finding()


def _explain_wait(own: RankTrace, by_rank: dict[int, RankTrace], world_size: int) -> Finding:
    awaited = own.unfinished[0]
    members = awaited.members or range(world_size)
    others = [by_rank[member] for member in members if member in by_rank]

    for other in others:
        for collective in other.unfinished:
            is_its_turn = (collective.group, collective.number) == (awaited.group, awaited.number)
            if is_its_turn and str(collective) != str(awaited):
                text = (
                    f"The ranks call different collectives: {own.name} calls {awaited}, "
                    f"but {other.name} calls {collective}. Make all call the same, in one order."
                )
                return Finding(text, names_the_rank=False)

    if silent := [f"rank {member}" for member in members if member not in by_rank]:
        ranks = listed(silent, _MOST_NAMED)
        text = f"It waits in {awaited}, and there is no answer from {ranks}."
        return Finding(text)
    absent = [other.name for other in others if other.called.get(awaited.group, 0) < awaited.number]
    if absent:
        ranks = listed(absent, _MOST_NAMED)
        text = f"It waits in {awaited}, which has not been called by {ranks}."
        return Finding(text)
    text = (
        f"All ranks have called {awaited}, and it does not finish. So a GPU or a link between "
        "the ranks hangs, and it may be any of them: command=doctor tests them."
    )
    return Finding(text, names_the_rank=False)
