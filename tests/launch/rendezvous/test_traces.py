"""What follows from the ranks' collectives, in the cases that take a GPU to bring about."""

import pytest

from trainer_app.launch.ranks.inspector import read_collectives
from trainer_app.launch.rendezvous.traces import RankTrace, explain


def trace(rank, *states, busy=False, size=8, members="[]"):
    """A rank whose all-reduces are in these states, as NCCL's watchdog has not retired them yet."""
    usual = {"process_group": ("0", ""), "profiling_name": "nccl:all_reduce", "is_p2p": False, "retired": False}
    entries = [
        usual | {"collective_seq_id": number, "time_created_ns": number, "state": state, "input_sizes": [[size]]}
        for number, state in enumerate(states, start=1)
    ]
    record = {"entries": entries, "pg_config": {"0": {"ranks": members}}}
    return RankTrace(rank, f"rank {rank} on host{rank}", *read_collectives({"nccl": record}), busy)


WAITING = trace(0, "completed", "scheduled", busy=True)


@pytest.mark.parametrize(
    ("traces", "names_the_rank", "words"),
    [
        ([WAITING, trace(1, "completed", "scheduled", "scheduled")], False, "a GPU or a link"),
        ([WAITING, trace(1, "completed", "completed")], False, "a GPU or a link"),
        ([trace(0, "scheduled", members="[0]"), trace(1)], False, "a GPU or a link"),
        ([WAITING, trace(1, "completed", "started", size=9)], False, "host1 calls nccl:all_reduce of [9]"),
        ([WAITING, trace(1, "completed")], True, "not been called by rank 1 on host1"),
        ([WAITING], True, "no answer from rank 1"),
        ([trace(0, "completed", busy=True), trace(1, "completed", "scheduled")], True, "Its GPU has not finished"),
        ([trace(0, "completed"), trace(1, "completed", "scheduled")], True, ""),
        ([trace(1, "scheduled")], True, ""),
    ],
)
def test_what_is_said_of_the_rank_that_is_furthest_behind(traces, names_the_rank, words):
    finding = explain(0, traces, world_size=2)
    assert finding.names_the_rank == names_the_rank
    assert words in finding.text if words else not finding.text
