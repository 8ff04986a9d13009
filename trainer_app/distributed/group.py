"""The job's process group, and collectives for the small values that ranks agree on.

Those values travel over the CPU, so that no GPU has to wait for them. Every rank must call the
same collectives in the same order.
"""

import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from time import perf_counter
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from trainer_app.compat.process_group import collective_count
from trainer_app.compat.torch import make_gloo_threads_yield
from trainer_app.distributed.device import Device, device_for
from trainer_app.distributed.scalar_all_reduce import ScalarAllReduce
from trainer_app.errors import Refused
from trainer_app.protocol.heartbeat import Heartbeat
from trainer_app.protocol.rank import Place

T = TypeVar("T")

# The supervisor decides what is a hang, because it can name the rank that is stuck.
_NO_TIMEOUT = timedelta(days=20)


def _connect_to_store(place: Place) -> dist.Store:
    """Returns the key-value store through which the ranks find each other. Rank 0 serves it."""
    if place.world_size == 1:
        return dist.HashStore()
    return dist.TCPStore(
        place.address,
        place.port,
        is_master=place.rank == 0,
        timeout=_NO_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=place.listener,
        use_libuv=torch.__version__ >= "2.13",  # an older libuv server may refuse a descriptor
    )


def _join_default_group(place: Place, device: Device) -> None:
    """Joins torch's default process group, which takes tensors on the device and on the CPU."""
    backend = device.backend
    if device.is_accelerator:  # A torchmetric, for one, may keep its state on the CPU.
        backend = f"cpu:gloo,{device.type}:{device.backend}"
    device_id = None
    if device.connects_eagerly:
        device_id = device.torch_device
    dist.init_process_group(
        backend,
        store=_connect_to_store(place),
        rank=place.rank,
        world_size=place.world_size,
        timeout=_NO_TIMEOUT,
        device_id=device_id,
    )


class Group:
    """All ranks of the job. Creating it joins torch's default process group.

    A device without a backend has no such group, as in a script for one device. With one,
    torchmetrics and others would hand it tensors that it cannot take.
    """

    _serve: Callable[[], None] | None = None  # see `serving`
    seconds_waited = 0.0  # in `max_at_once`, since the process began

    def __init__(self, place: Place, heartbeat: Heartbeat | None = None) -> None:
        self._place = place
        self._heartbeat = heartbeat or Heartbeat()
        self.rank = place.rank
        self.world_size = place.world_size
        self.devices_per_node = place.devices
        self.device = device_for(place)

        self.device.make_current()
        if self.device.backend:
            _join_default_group(place, self.device)
        elif self.world_size > 1:
            raise Refused(
                f"the job has {self.world_size} ranks, but torch {torch.__version__} has no "
                f"backend that connects {self.device.type} devices.\n"
                "Train with trainer.devices=1 on one node, or with trainer.accelerator=cpu."
            )
        self._cpu_group = None
        if self.world_size > 1:
            self._cpu_group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        make_gloo_threads_yield()

    def new_host_group(self) -> dist.ProcessGroup | None:
        """Returns a new group of all ranks for a thread's own use, or None on a single rank."""
        if self.world_size == 1:
            return None
        self.barrier("a new process group")
        group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        make_gloo_threads_yield()
        return cast(dist.ProcessGroup, group)

    def split_for_sharding(self, within_node: bool) -> tuple[Any, Any]:
        """Returns new groups: the ranks that share a model, and those with this rank's shards.

        The second is None where the whole job shares one model.
        """
        self.barrier("the sharding")  # which connects the ranks while all are at one point
        size = self.devices_per_node if within_node else self.world_size
        ranks = range(self.world_size)
        sharing = [list(ranks[start : start + size]) for start in ranks[::size]]
        own_sharing, _ = dist.new_subgroups_by_enumeration(sharing, timeout=_NO_TIMEOUT)
        if size == self.world_size:
            return own_sharing, None
        alike = [list(ranks[start::size]) for start in range(size)]
        own_alike, _ = dist.new_subgroups_by_enumeration(alike, timeout=_NO_TIMEOUT)
        return own_sharing, own_alike

    @contextmanager
    def serving(self, serve: Callable[[], None]) -> Iterator[None]:
        """Has `settle` call that function, which returns once all ranks are in it."""
        self._serve = serve
        try:
            yield
        finally:
            self._serve = None

    def settle(self) -> None:
        """Lends this rank's shards of the model, if it has any, until all ranks have come here.

        Every collective here begins with it. A rank that went straight into one would wait for a
        rank that still runs the model, and that one would wait for its shards.
        """
        if self._serve:
            self._serve()

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value. It takes milliseconds, so keep it out of the step."""
        self.settle()
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        self.settle()
        values = []
        if self.rank == 0:
            values = [value] * self.world_size
        if self.world_size > 1:
            dist.gather_object(value, values or None, dst=0, group=self._cpu_group)
        return values

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value."""
        self.settle()
        box: list[Any] = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self._cpu_group)
        return cast(T, box[0])

    def broadcast_tensor(self, tensor: torch.Tensor) -> None:
        """Overwrites a tensor on the device with rank 0's values."""
        self.settle()
        contiguous = tensor.detach().contiguous()  # NCCL takes no other
        dist.broadcast(contiguous, 0)
        # An expanded constant cannot be written to, so write only where the values differ.
        if not tensor.is_contiguous() and not contiguous.equal(tensor):
            tensor.detach().copy_(contiguous)

    def broadcast_on_host(self, tensor: torch.Tensor) -> None:
        """Overwrites a contiguous tensor on the CPU with rank 0's values."""
        self.settle()
        if self.world_size > 1:
            dist.broadcast(tensor, 0, group=self._cpu_group)

    def collectives_so_far(self) -> int:
        """Returns a number that rises with each of torch's collectives among all ranks."""
        if self.world_size == 1:
            return 0
        return collective_count(dist.group.WORLD) + collective_count(self._cpu_group)

    def max(self, numbers: Sequence[float], tag: str) -> Sequence[float]:
        """Returns the maximum of each number over the ranks.

        `tag` names the purpose. Ranks that meet with different tags fail, and say so.
        """
        if self.world_size == 1:
            return numbers
        self.settle()
        return self._scalars.reduce(numbers, max, tag)

    def max_at_once(self, numbers: Sequence[float], tag: str) -> Sequence[float]:
        """Does the same without `settle`, whose own messages these are.

        The heartbeat shows the wait, so that a hang is blamed on a rank that has not come here.
        """
        self._heartbeat.waiting = True
        began = perf_counter()
        largest = self._scalars.reduce(numbers, max, tag)
        self.seconds_waited += perf_counter() - began
        self._heartbeat.waiting = False
        return largest

    def any_each(self, flags: list[bool]) -> list[bool]:
        """Returns for each of many flags whether it is true on any rank. Call `settle` first."""
        counts = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(counts, dist.ReduceOp.MAX, group=self._cpu_group)
        return [bool(number) for number in counts.tolist()]

    def sum(self, numbers: Sequence[float], tag: str) -> Sequence[float]:
        """Returns the sum of each number over the ranks. See `max` for `tag`."""
        if self.world_size == 1:
            return numbers
        self.settle()
        return self._scalars.reduce(numbers, operator.add, tag)

    def any(self, flag: bool, tag: str) -> bool:
        """Returns whether the flag is true on any rank. See `max` for `tag`."""
        return bool(self.max([flag], tag)[0])

    def all_equal(self, text: str, tag: str) -> bool:
        """Returns whether all ranks have the same text, by a checksum. See `max` for `tag`."""
        checksum = zlib.crc32(text.encode())
        largest, negated_smallest = self.max([checksum, -checksum], tag)
        return largest == -negated_smallest

    def barrier(self, tag: str) -> None:
        """Waits until every rank has come here. See `max` for `tag`."""
        self.max([], tag)

    @cached_property
    def _scalars(self) -> ScalarAllReduce:
        return ScalarAllReduce.connect(self._place, self.all_gather)
