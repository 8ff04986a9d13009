"""The process group, and the small agreements that ranks reach over the CPU so that no device waits for them."""

import operator
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from trainer_app.control.pulse import Phase
from trainer_app.control.rank import Rank
from trainer_app.control.star import Star

T = TypeVar("T")
_NEVER = timedelta(days=20)  # the supervisor decides what is a hang, and can name the rank


def _calm_gloo() -> None:
    """Gloo's socket thread spins on a lock that its workers hold while they send.

    Where the cores are all in use, it wakes up, displaces that very worker, and spins away a whole time slice. Under
    SCHED_BATCH it gets the same share of the processor, but displaces nothing when it wakes.
    """
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended, or a sandbox forbids this
            if (thread / "comm").read_bytes().strip() == b"gloo_tcp_loop":
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


class Group:
    def __init__(self, rank: Rank) -> None:
        """Joins the job's default process group."""
        place = self._place = rank.place
        self.rank, self.world = place.rank, place.world
        self.device = torch.device("cpu") if place.gpu is None else torch.device("cuda", place.gpu)
        self.backend = "gloo" if place.gpu is None else "nccl"
        store: dist.Store = dist.HashStore()
        if self.world > 1:
            store = dist.TCPStore(
                place.address,
                place.port,
                is_master=self.rank == 0,
                timeout=_NEVER,
                wait_for_workers=False,
                master_listen_fd=place.listener,
                use_libuv=torch.__version__ >= "2.13",  # in older releases, that server may refuse a descriptor
            )
        if place.gpu is not None:
            torch.cuda.set_device(self.device)
        device_id = None if place.gpu is None else self.device
        dist.init_process_group(
            self.backend, store=store, rank=self.rank, world_size=self.world, timeout=_NEVER, device_id=device_id
        )
        self._side = dist.new_group(backend="gloo", timeout=_NEVER) if self.world > 1 else None
        _calm_gloo()
        rank.mark(Phase.STARTING, slow=True)

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It takes milliseconds: keep it out of the step."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self._side)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.world if self.rank == 0 else []
        if self.world > 1:
            dist.gather_object(value, values or None, dst=0, group=self._side)
        return values

    def from_first(self, value: T) -> T:
        box: list[Any] = [value]
        if self.world > 1:
            dist.broadcast_object_list(box, src=0, group=self._side)
        return cast(T, box[0])

    def overwrite(self, tensor: torch.Tensor) -> None:
        """With rank 0's values."""
        dense = tensor.detach().contiguous()  # NCCL takes no other
        dist.broadcast(dense, 0)
        if not tensor.is_contiguous() and not dense.equal(tensor):  # an expanded constant cannot be written to
            tensor.detach().copy_(dense)

    def most(self, numbers: Sequence[float]) -> Sequence[float]:
        return self._star.reduce(numbers, max) if self.world > 1 else numbers

    def sum(self, numbers: Sequence[float]) -> Sequence[float]:
        return self._star.reduce(numbers, operator.add) if self.world > 1 else numbers

    @cached_property
    def _star(self) -> Star:
        return Star(self._place, self.gather)
