"""The device's memory, the host's pinned memory, and the copies between them.

A device tensor's storage points into a CPU storage, which it keeps alive as its attribute `host`.
"""

import functools
import weakref

import torch

from tests.pretend import log
from tests.pretend.settings import CPU, NAME, settings

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_empty = torch.empty


class Pool:
    """Counts the bytes of living storages."""

    def __init__(self):
        self.used = self.peak = 0

    def has_room(self, size, limit):
        return limit is None or self.used + size <= limit

    def take(self, storage, size):
        self.used += size
        self.peak = max(self.peak, self.used)
        return weakref.finalize(storage, self._give_back, size)

    def _give_back(self, size):
        self.used -= size


on_device, pinned = Pool(), Pool()
_pinned_spans = {}  # the end of each pinned storage, by its address
_late_copies = []  # to the host: (target, values)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def host_view(tensor):
    """Returns a CPU tensor that shares the memory of a device tensor."""
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError("an illegal memory access: the tensor's storage has been freed")
    view = _empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def adopt(host_tensor):
    """Returns a device tensor that takes over the memory of a CPU tensor."""
    if host_tensor.dtype == torch.float64 and not settings.float64:
        raise TypeError("the pretend device has no float64")
    tensor = torch._C._acc.create_empty_tensor((0,), host_tensor.dtype)
    point_at(tensor, host_tensor)
    return tensor


def point_at(tensor, host_tensor):
    """Gives a device tensor the memory and the shape of a CPU tensor."""
    storage = tensor.untyped_storage()
    host = host_tensor.untyped_storage()
    if getattr(storage, "host", None) is not host or storage.nbytes() != host.nbytes():
        storage = adopt_storage(host)
    layout = host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)


def adopt_storage(host):
    size = host.nbytes()
    if not on_device.has_room(size, settings.memory):
        raise torch.OutOfMemoryError(f"pretend out of memory. Tried to allocate {size} bytes beside {on_device.used}.")
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), size)
    storage.host = host
    storage.give_back = on_device.take(storage, size)
    return storage


def resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    """Frees a storage, or gives a freed one new memory full of NaN, as FSDP does with a unit's weights."""
    if storage.device.type != NAME:
        return resize(storage, size)
    if size != storage.nbytes():
        other = adopt_storage(torch.UntypedStorage(size).fill_(255))
        storage._swap_data_ptr_(other)
        storage.host = other.host
        storage.give_back()
        other.give_back()
        storage.give_back = on_device.take(storage, size)
    return storage


def wait(cause):
    """The host waits for the device, so all copies have arrived."""
    log.write("sync", cause=cause)
    while _late_copies:
        target, values = _late_copies.pop(0)
        target.copy_(values)


def copy(target, source, non_blocking=False):
    """Copies to, from or on the device. Until the next sync, a non-blocking copy to pinned memory holds garbage."""
    if is_on_device(target) and is_on_device(source):
        host_view(target).copy_(host_view(source))
        return target
    if not target.numel():
        return target
    if is_on_device(target):
        log.write("copy", to="device", bytes=target.nbytes, pinned=is_pinned(source), non_blocking=non_blocking)
        host_view(target).copy_(source)
        if not non_blocking:
            wait("a blocking copy to the device")
        return target

    log.write("copy", to="host", bytes=target.nbytes, pinned=is_pinned(target), non_blocking=non_blocking)
    if non_blocking and is_pinned(target):
        _late_copies.append((target.data, host_view(source).clone()))
        target.data.fill_(torch.nan if target.is_floating_point() else 113)
    else:
        wait("a copy to the host")
        target.copy_(host_view(source))
    return target


def is_pinned(tensor, device=None):
    """As CUDA does, it goes by the address, so a part of a pinned storage is pinned too."""
    address = tensor.untyped_storage().data_ptr()
    return tensor.is_cpu and any(start <= address < end for start, end in list(_pinned_spans.items()))


def pin_in_place(tensor):
    """Counts a new CPU tensor as pinned. As torch's allocator does, it rounds up to a power of two."""
    storage = tensor.untyped_storage()
    size = 1 << max(0, storage.nbytes() - 1).bit_length()
    if not pinned.has_room(size, settings.pinnable):
        raise RuntimeError("CUDA error: out of memory")  # what a failure to pin says
    _pinned_spans[storage.data_ptr()] = storage.data_ptr() + storage.nbytes()
    weakref.finalize(storage, _pinned_spans.pop, storage.data_ptr(), None)
    pinned.take(storage, size)
    log.write("pin", bytes=size, held=pinned.used)
    return tensor


def install():
    """Replaces the functions that would ask for an allocator, which a device in Python cannot have.

    Returns the library, whose kernels last as long as it does.
    """

    def pinning(factory):
        @functools.wraps(factory)
        def make(*args, pin_memory=False, **kwargs):
            tensor = factory(*args, **kwargs)
            return pin_in_place(tensor) if pin_memory else tensor

        return make

    def pin_memory(tensor, device=None):
        if not tensor.is_cpu:
            raise RuntimeError("cannot pin this tensor: only dense CPU tensors can be pinned")
        if is_pinned(tensor):
            return tensor
        return pin_in_place(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)).copy_(tensor)

    def clone_storage(storage, clone=torch.UntypedStorage.clone):
        if storage.device.type == NAME:
            return adopt_storage(storage.host.clone())
        return clone(storage)

    def load_storage(storage, location):
        return adopt_storage(storage.clone()) if location.startswith(NAME) else None

    torch.serialization.register_package(0, lambda storage: None, load_storage)
    for name in "empty", "empty_like", "zeros":
        setattr(torch, name, pinning(getattr(torch, name)))
    torch.Tensor.pin_memory = pin_memory
    torch.UntypedStorage.clone = clone_storage
    torch.UntypedStorage.resize_ = resize_storage

    # DDP pins from C++ when it looks for unused parameters.
    empty_strided = functools.partial(torch.library.get_kernel("aten::empty_strided", "CPU").call_boxed, CPU_KERNEL)
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty_strided", pinning(empty_strided), "CPU")
    library.impl("is_pinned", is_pinned, "CPU")
    return library
