"""The backend that stands for NCCL. It takes only device tensors, and sends them over a Gloo of its own."""

import functools

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.pretend import log
from tests.pretend.kernels import map_tensors
from tests.pretend.memory import host_view, is_on_device
from tests.pretend.settings import CPU, NAME, settings

BACKEND = "pretendccl"
_COLLECTIVES = (
    "allreduce_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "reduce_",
    "gather_",
    "scatter_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "alltoall_",
    "alltoall_base_",
    "barrier",
)


def _create_backend(store, rank, world_size, timeout):
    return dist.ProcessGroupGloo(store, rank, world_size, timeout)


@functools.cache
def _on_host(group):
    """Returns a process group that hands CPU tensors to the backend that `group` has for the device."""
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    twin._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, group._get_backend(torch.device(NAME)))
    return twin


def _run(operation, *args, **kwargs):
    def checked_view(tensor):
        if not is_on_device(tensor):
            raise RuntimeError(f"{operation} got a CPU tensor in a device collective")
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        return host_view(tensor)

    host_args = list(map_tensors(checked_view, args))
    position = [argument.name for argument in operation._schema.arguments].index("process_group")
    host_args[position] = _on_host(dist.ProcessGroup.unbox(args[position])).boxed()
    result = operation(*host_args, **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()

    done = torch.futures.Future()
    done.set_result(args[0])
    work = _create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _refusing_cpu_tensors(collective):
    """The default group would send them over Gloo, and wait for ever if another rank's are on its device."""

    @functools.wraps(collective)
    def guarded(group, *args, **kwargs):
        tensors = []
        map_tensors(tensors.append, args)
        is_for_gpus = group is dist.group.WORLD and BACKEND in dist.get_backend()
        is_suspect = is_for_gpus and any(tensor.is_cpu for tensor in tensors)
        if is_suspect and not settings.host_collectives and not _is_sending_objects():
            raise RuntimeError("a CPU tensor in a device collective")
        return collective(group, *args, **kwargs)

    return guarded


def _is_sending_objects():
    return any(frame.f_code.co_name.endswith(("_object", "_object_list")) for frame in log.frames())


def install():
    """Returns the library, whose kernels last as long as it does."""
    dist.Backend.register_backend(BACKEND, _create_backend, devices=[NAME])
    dist.Backend.backend_capability["gloo"].append(NAME)  # as it has CUDA
    dist.ProcessGroupGloo.perform_nocolor_split = lambda backend, device: None  # by a rank outside a new group
    for name in "allreduce", "broadcast", "allgather", "reduce", "gather", "scatter":
        setattr(dist.ProcessGroup, name, _refusing_cpu_tensors(getattr(dist.ProcessGroup, name)))
    library = torch.library.Library("c10d", "IMPL")
    for name in _COLLECTIVES:
        library.impl(name, functools.partial(_run, getattr(torch.ops.c10d, name).default), "PrivateUse1")
    return library
