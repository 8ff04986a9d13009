"""The private parts of torch."""

import gc
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils.pin_memory import pin_memory as _pin_memory
from torch.utils.data.dataloader import DataLoader, _MultiProcessingDataLoaderIter

from trainer_app.compat.patching import replaced

# The attributes in which a recurrent layer keeps second references to its parameters.
RNN_WEIGHT_ATTRIBUTES = frozenset({"_flat_weights", "_flat_weight_refs"})
# The keys of a scheduler's state dict that say how far it has come, rather than what it does.
SCHEDULER_PROGRESS_KEYS = ("last_epoch", "_step_count", "_last_lr")
_BROADCAST_BYTES = 250 * 2**20


def pin_memory(batch: Any) -> Any:
    """Returns the batch in pinned memory, as a DataLoader with `pin_memory=True` would."""
    return _pin_memory(batch)


def show_dataset_to_worker(dataset: Any) -> None:
    """Makes `get_worker_info().dataset` give that data set, in a worker. The field is read-only."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def pretend_process_group(rank: int, world_size: int) -> None:
    """Makes `dist.get_rank()` and its like answer in a process that belongs to no group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def stop_workers(iterator: Any) -> None:
    """Ends the workers of a DataLoader's iterator, also those that would persist."""
    if isinstance(iterator, _MultiProcessingDataLoaderIter):
        iterator._shutdown_workers()


@contextmanager
def loaders_workers_set_aside() -> Iterator[None]:
    """Has every DataLoader with workers seem unused in the block, and later puts their setup back.

    Workers that persist can be neither seeded nor pickled. All of the process's loaders are
    covered, since a method may return any of them, such as a notebook's global variable.
    """
    names = ("_iterator", "persistent_workers", "_DataLoader__multiprocessing_context")
    loaders = [vars(each) for each in gc.get_objects() if issubclass(type(each), DataLoader)]
    with ExitStack() as stack:
        for state in loaders:
            if state.get("num_workers") and all(name in state for name in names):
                stack.callback(state.update, {name: state[name] for name in names})
                state["_iterator"] = None
        yield


@contextmanager
def worker_watch_undone() -> Iterator[None]:
    """Takes back the SIGCHLD handler that the first DataLoader with workers installs for good."""
    handler = signal.getsignal(signal.SIGCHLD)
    with replaced(signal_handling, "_SIGCHLD_handler_set", signal_handling._SIGCHLD_handler_set):
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGCHLD) is not handler:
                signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)


def edit_count(tensor: torch.Tensor) -> int:
    """Returns a number that rises each time the tensor is changed in place."""
    return tensor._version


def scale_all(tensors: list[torch.Tensor], factor: float) -> None:
    """Multiplies the tensors in place, with one kernel for all on a GPU."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source into its target, with one kernel for all on a GPU."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


def broadcast_all(tensors: list[torch.Tensor]) -> None:
    """Overwrites the tensors with rank 0's, in a few large messages, as DDP does with buffers."""
    world = dist.group.WORLD
    if tensors and world is not None:
        with torch.no_grad():
            dist._broadcast_coalesced(world, tensors, _BROADCAST_BYTES, 0)


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    """Returns the names of the parameters and buffers that DDP was told to leave alone."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def allow_compiling(ddp: DistributedDataParallel) -> None:
    """Lets `torch.compile` run under DDP whose buckets are smaller than 1 MB.

    The compiler cuts its graph by this attribute, and asserts that it is no smaller. DDP's reducer
    has a copy of its own, so the buckets keep their size.
    """
    ddp.bucket_bytes_cap = max(ddp.bucket_bytes_cap, dist._DEFAULT_FIRST_BUCKET_BYTES)


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Returns the buffers of the module itself, far faster than `named_buffers` does."""
    return module._buffers


def is_persistent(module: torch.nn.Module, buffer_name: str) -> bool:
    """Returns whether one of the module's own buffers goes into its state dict."""
    return buffer_name not in module._non_persistent_buffers_set


def has_non_persistent_buffers(module: torch.nn.Module) -> bool:
    """Returns whether any buffer in the module does not, though it may still be None."""
    return any(layer._non_persistent_buffers_set for layer in module.modules())


def hooks_of(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Returns the forward and backward hooks that are registered on the module itself."""
    hooks = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks]
    return [hook for of_one_kind in hooks for hook in of_one_kind.values()]


def import_compiler() -> None:
    """Imports Dynamo now. Optimizers import it on first use, which each rank would pay for."""
    import torch._dynamo  # noqa: F401


@contextmanager
def calling_on_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back whenever `torch.compile` starts to compile something, which may be at any step."""
    from torch._dynamo.callback import callback_handler

    def on_start(*_: Any) -> None:
        callback()

    callback_handler.register_start_callback(on_start)
    try:
        yield
    finally:
        with suppress(ValueError):  # torch.compiler.reset() has removed it
            callback_handler.remove_start_callback(on_start)


def make_gloo_threads_yield() -> None:
    """Runs Gloo's socket threads under SCHED_BATCH. They end with their process group.

    Such a thread spins on a lock that Gloo's workers hold while they send. Where all cores are
    in use, it wakes up, displaces that very worker, and spins away a whole time slice. Under
    SCHED_BATCH it gets the same share of the processor, but displaces nothing when it wakes.
    """
    if not hasattr(os, "sched_setscheduler") or not hasattr(os, "SCHED_BATCH"):
        return
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended, or a sandbox forbids this
            if (thread / "comm").read_bytes().strip() == b"gloo_tcp_loop":
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
