"""Times the collectives and the links of a process group.

It imports torch, so only ranks may import it. Every rank must call each measurement.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from trainer_app.distributed.group import Group
from trainer_app.doctor.progress import Bandwidth, LinkSpeed
from trainer_app.errors import Failed

_FLOAT_BYTES = 4
_MIN_BYTES = 2**18
_MAX_BYTES_ON_CPU = 2**24
_MAX_BYTES_ON_ACCELERATOR = 2**28
_LONG_ENOUGH_SECONDS = 0.15  # a transfer that takes this long is made no larger

# At one size there are up to _MAX_TRIALS trials, and fewer once they have taken _TRIALS_SECONDS.
_MIN_TRIALS = 2
_MAX_TRIALS = 5
_TRIALS_SECONDS = 2.0

_LATENCY_TRIALS = 30
_LATENCY_SECONDS = 1.0


def latency(group: Group) -> float:
    """Returns the median seconds for an all-reduce of one number, after checking a sum."""
    number = _integer_tensor(group, group.rank + 1)
    dist.all_reduce(number)
    total = int(number)
    expected = group.world_size * (group.world_size + 1) // 2
    if total != expected:
        raise Failed(f"the sum is {total}, not {expected}")

    zero = _zeros(group, _FLOAT_BYTES)
    times: list[float] = []
    while len(times) < _LATENCY_TRIALS and sum(times) < _LATENCY_SECONDS:
        times.append(_time_all_reduce(group, zero))
    return statistics.median(times)


def bus_bandwidth(group: Group) -> Bandwidth:
    """Returns the bus bandwidth of an all-reduce, as nccl-tests defines it.

    That figure compares with the speed of a link on any number of ranks.
    """

    def time_transfer(size: int) -> float:
        tensor = _zeros(group, size)
        group.barrier("doctor's start")
        return _time_all_reduce(group, tensor)

    best = _best_bandwidth(group, time_transfer)
    bus_speed = best.bytes_per_second * 2 * (group.world_size - 1) / group.world_size
    return Bandwidth(bus_speed, best.size)


def link_speeds(group: Group, nodes: int) -> list[LinkSpeed]:
    """Returns how fast this node sends to each neighbour, on its first rank.

    That rank measures for the node, so the other ranks return an empty list.
    """
    ranks_per_node = group.world_size // nodes
    speeds = []
    for pairs in ring_rounds(nodes):
        for left, right in pairs:
            for sender, receiver in (left, right), (right, left):
                sending_rank = sender * ranks_per_node
                receiving_rank = receiver * ranks_per_node
                if group.rank == sending_rank:
                    speeds.append(LinkSpeed(sender, receiver, _send_trials(group, receiving_rank)))
                elif group.rank == receiving_rank:
                    _receive_trials(group, sending_rank)
        group.barrier("doctor's start")
    return speeds


def ring_rounds(nodes: int) -> list[list[tuple[int, int]]]:
    """Returns the pairs of neighbours in a ring, in three rounds.

    No node has two partners in a round, and a round may be empty.
    """
    pairs = [(node, node + 1) for node in range(nodes - 1)]
    closing_pair = []
    if nodes > 2:
        closing_pair.append((nodes - 1, 0))
    return [pairs[::2], pairs[1::2], closing_pair]


def _send_trials(group: Group, peer: int) -> float:
    """Returns the bytes a second to a peer that runs `_receive_trials`.

    Each trial starts with the tensor's size. A size of 0 says that there are no more.
    """

    def time_transfer(size: int) -> float:
        tensor = _zeros(group, size)
        receipt = _zeros(group, _FLOAT_BYTES)

        def transfer() -> None:
            dist.send(tensor, peer)
            dist.recv(receipt, peer)

        dist.send(_integer_tensor(group, size), peer)
        dist.recv(receipt, peer)  # the peer is ready
        return _time(group, transfer)

    best = _best_bandwidth(group, time_transfer)
    dist.send(_integer_tensor(group, 0), peer)
    return best.bytes_per_second


def _receive_trials(group: Group, peer: int) -> None:
    size = _integer_tensor(group, 0)
    receipt = _zeros(group, _FLOAT_BYTES)
    while True:
        dist.recv(size, peer)
        if int(size) == 0:
            return
        tensor = _zeros(group, int(size))
        dist.send(receipt, peer)  # ready
        dist.recv(tensor, peer)
        dist.send(receipt, peer)  # received


def _best_bandwidth(group: Group, time_transfer: Callable[[int], float]) -> Bandwidth:
    """Enlarges a transfer until it is long enough to time, and returns its best trial.

    Other work can only slow a trial, so the best one is the network's.
    """
    max_size = _MAX_BYTES_ON_ACCELERATOR if group.device.is_accelerator else _MAX_BYTES_ON_CPU
    size = _MIN_BYTES
    times: list[float] = []
    while _needs_another_trial(times):
        times.append(time_transfer(size))
        if min(times) < _LONG_ENOUGH_SECONDS and size < max_size:
            size *= 4
            times = []
    return Bandwidth(size / min(times), size)


def _needs_another_trial(times: list[float]) -> bool:
    if len(times) < _MIN_TRIALS:
        return True
    return len(times) < _MAX_TRIALS and sum(times) < _TRIALS_SECONDS


def _time_all_reduce(group: Group, tensor: torch.Tensor) -> float:
    """Returns the slowest rank's seconds, so that all ranks decide alike when to stop."""
    seconds = _time(group, lambda: dist.all_reduce(tensor))
    return group.max([seconds], "doctor's timing")[0]


def _time(group: Group, action: Callable[[], object]) -> float:
    """Returns the seconds until the device has finished the action."""
    started = time.perf_counter()
    action()
    group.device.synchronize()
    return time.perf_counter() - started


def _zeros(group: Group, size: int) -> torch.Tensor:
    """Returns a tensor of `size` bytes on the rank's device."""
    return torch.zeros(size // _FLOAT_BYTES, dtype=torch.float32, device=group.device.torch_device)


def _integer_tensor(group: Group, value: int) -> torch.Tensor:
    return torch.tensor([value], device=group.device.torch_device)
