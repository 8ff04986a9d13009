"""Times the collectives and the links of a process group. Ranks import it."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from trainer_app.distributed.group import Group
from trainer_app.errors import Failed

_SMALLEST = 2**18  # bytes
_LARGEST = {"cpu": 2**24, "cuda": 2**28}
_LONG_ENOUGH = 0.15  # seconds, from which on a transfer is made no larger
_TRIALS, _PATIENCE = 5, 2.0  # the best of so many at one size, or of two or more in so many seconds


def _timed(group: Group, action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    if group.device.torch_device.type == "cuda":
        torch.cuda.synchronize(group.device.torch_device)
    return time.perf_counter() - started


def _best_rate(group: Group, transfer: Callable[[int], float]) -> tuple[float, int]:
    """Bytes a second, and at which size. Other work can only slow a trial, so the best one is the network's."""
    size, times = _SMALLEST, list[float]()
    while len(times) < _TRIALS and (len(times) < 2 or sum(times) < _PATIENCE):
        times.append(transfer(size))
        if min(times) < _LONG_ENOUGH and size < _LARGEST[group.device.torch_device.type]:
            size, times = size * 4, []
    return size / min(times), size


def _floats(group: Group, size: int) -> torch.Tensor:
    return torch.zeros(size // 4, dtype=torch.float32, device=group.device.torch_device)


def latency(group: Group) -> float:
    """Seconds for an all-reduce of one number, whose sum is checked."""
    number = torch.tensor([group.rank + 1], device=group.device.torch_device)
    dist.all_reduce(number)
    if (total := int(number)) != (expected := group.world_size * (group.world_size + 1) // 2):
        raise Failed(f"the sum is {total}, not {expected}")
    zero, times = _floats(group, 4), list[float]()
    while len(times) < 30 and sum(times) < 1:
        times.append(
            group.max([_timed(group, lambda: dist.all_reduce(zero))], "doctor's timing")[0]
        )
    return statistics.median(times)


def bus_bandwidth(group: Group) -> tuple[float, int]:
    """As nccl-tests defines it, so that it compares with a link's speed on any number of ranks. And at which size."""

    def transfer(size: int) -> float:
        tensor = _floats(group, size)
        group.barrier("doctor's start")
        return group.max([_timed(group, lambda: dist.all_reduce(tensor))], "doctor's timing")[0]

    rate, size = _best_rate(group, transfer)
    return rate * 2 * (group.world_size - 1) / group.world_size, size


def _send(group: Group, peer: int) -> float:
    def transfer(size: int) -> float:
        tensor, receipt = _floats(group, size), _floats(group, 4)
        dist.send(torch.tensor([size], device=group.device.torch_device), peer)
        dist.recv(receipt, peer)  # the peer is ready
        return _timed(group, lambda: (dist.send(tensor, peer), dist.recv(receipt, peer)))

    rate, _ = _best_rate(group, transfer)
    dist.send(torch.tensor([0], device=group.device.torch_device), peer)
    return rate


def _receive(group: Group, peer: int) -> None:
    size, receipt = torch.tensor([0], device=group.device.torch_device), _floats(group, 4)
    while True:
        dist.recv(size, peer)
        if not int(size):
            return
        tensor = _floats(group, int(size))
        dist.send(receipt, peer)
        dist.recv(tensor, peer)
        dist.send(receipt, peer)


def ring(nodes: int) -> list[list[tuple[int, int]]]:
    """The pairs of neighbours, in at most three rounds in which no node has two partners."""
    pairs = [(node, node + 1) for node in range(nodes - 1)]
    return [pairs[::2], pairs[1::2], [(nodes - 1, 0)] * (nodes > 2)]


def links(group: Group, nodes: int) -> list[tuple[int, int, float]]:
    """From this node to each neighbour, the bytes a second. A node's first rank measures for it."""
    devices, rates = group.world_size // nodes, []
    for pairs in ring(nodes):
        for sender, receiver in (way for a, b in pairs for way in ((a, b), (b, a))):
            if group.rank == sender * devices:
                rates.append((sender, receiver, _send(group, receiver * devices)))
            elif group.rank == receiver * devices:
                _receive(group, sender * devices)
        group.barrier("doctor's start")
    return rates
