"""Runs a function on several ranks that are threads, for state machines that need a group and no process."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from trainer_app.distributed.device import Device
from trainer_app.distributed.group import Group
from trainer_app.distributed.scalar_all_reduce import ScalarAllReduce

LIMIT = 20  # seconds


class ThreadGroup(Group):
    """The real all-reduce of numbers, over socket pairs. `tags` lists the ones that this rank has taken part in."""

    def __init__(self, rank, slots, barrier, all_reduce):
        self.rank, self.world_size, self.device = rank, len(slots), Device()
        self._slots, self._barrier, self._scalars = slots, barrier, all_reduce
        self.tags = []

    def all_gather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait(LIMIT)
        values = list(self._slots)
        self._barrier.wait(LIMIT)
        return values

    def max(self, numbers, tag):
        self.tags.append(tag)
        return super().max(numbers, tag)

    def sum(self, numbers, tag):
        self.tags.append(tag)
        return super().sum(numbers, tag)


def on_ranks(world_size, function):
    """Returns `function(group)` of each rank, or raises the error of the first rank that has one."""
    pairs = [socket.socketpair() for _ in range(world_size - 1)]
    ends = [[first for first, _ in pairs], *([other] for _, other in pairs)]
    slots, barrier = [None] * world_size, threading.Barrier(world_size)

    def run(rank):
        for end in ends[rank]:
            end.settimeout(LIMIT)
        all_reduce = ScalarAllReduce(ends[rank][0], []) if rank else ScalarAllReduce(None, ends[0])
        try:
            return function(ThreadGroup(rank, slots, barrier, all_reduce))
        finally:
            for end in ends[rank]:
                end.close()

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run, range(world_size)))
