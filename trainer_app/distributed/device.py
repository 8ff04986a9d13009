"""A rank's device. All that differs between the CPU and an accelerator is asked of this class.

`Accelerator` does everything through the device's own module, such as `torch.cuda`, because the
`torch.accelerator` of torch 2.6 knows neither memory nor random numbers.
"""

import functools
import resource
import sys
from types import ModuleType

import torch

from trainer_app.protocol.rank import Place


class Device:
    """The CPU. `Accelerator` overrides what a GPU does differently."""

    type = "cpu"  # as in torch.device
    backend: str | None = "gloo"  # of torch.distributed, for the model's tensors, if it has one
    is_accelerator = False  # it has its own memory, and runs behind the host
    pins_memory = False  # copies to and from pinned memory do not make the host wait
    connects_eagerly = False  # the process group is bound to the device, and connects at once
    has_float64 = True

    def __init__(self) -> None:
        self.torch_device = torch.device(self.type)

    def make_current(self) -> None:
        """Makes this the device that the calling thread uses by default."""

    def allow_tf32(self) -> None:
        """Lets float32 matrix products use TF32, where the device has it."""

    def seed(self, number: int) -> None:
        """Seeds the device's own random generator. The host's are seeded by `data.seeds`."""

    def random_state(self) -> bytes:
        """Returns the state of that generator."""
        return b""

    def set_random_state(self, state: bytes) -> None:
        """Puts that generator back into a state that `random_state` has returned."""

    def synchronize(self) -> None:
        """Waits until the device has finished all work that was queued."""

    def host_bytes(self, size: int) -> torch.Tensor:
        """Returns so many uninitialized bytes on the host, pinned if the device `pins_memory`.

        Any thread may call it. Torch rounds pinned memory up to a power of two, and raises a
        RuntimeError if it cannot pin that much.
        """
        self.make_current()  # A new thread would start the first GPU, which may be another rank's.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.pins_memory)

    def release_cached_memory(self) -> None:
        """Hands back the memory that the allocator holds and no tensor uses."""

    def peak_memory(self) -> int:
        """Returns the most bytes that this process has had in use on the device."""
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Accelerator(Device):
    """One GPU, of a kind whose module in torch has the functions of `torch.cuda`."""

    is_accelerator = True
    pins_memory = True

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device(self.type, index)

    @property
    def _module(self) -> ModuleType:
        return torch.get_device_module(self.type)

    def make_current(self) -> None:
        self._module.set_device(self.torch_device)

    def allow_tf32(self) -> None:
        torch.set_float32_matmul_precision("high")

    def seed(self, number: int) -> None:
        self._module.manual_seed(number)

    def random_state(self) -> bytes:
        return self._module.get_rng_state(self.torch_device).numpy().tobytes()

    def set_random_state(self, state: bytes) -> None:
        as_tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        self._module.set_rng_state(as_tensor, self.torch_device)

    def synchronize(self) -> None:
        self._module.synchronize(self.torch_device)

    def release_cached_memory(self) -> None:
        self._module.empty_cache()

    def peak_memory(self) -> int:
        return self._module.max_memory_allocated(self.torch_device)


class CudaDevice(Accelerator):
    """One of NVIDIA's GPUs, or of AMD's under ROCm."""

    type = "cuda"
    backend = "nccl"
    connects_eagerly = True


class XpuDevice(Accelerator):
    """One of Intel's GPUs."""

    type = "xpu"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.has_float64 = self._module.get_device_properties(index).has_fp64
        self.backend = None
        if torch.distributed.is_backend_available("xccl"):
            self.backend = "xccl"


class MpsDevice(Accelerator):
    """Apple's GPU. A machine has one, and it shares the host's memory."""

    type = "mps"
    backend = None
    pins_memory = False
    has_float64 = False
    _most_memory_seen = 0

    def make_current(self) -> None:
        pass

    def allow_tf32(self) -> None:
        pass

    def synchronize(self) -> None:
        self._module.synchronize()

    def peak_memory(self) -> int:
        """Returns the most that any call has seen Metal hold, since torch keeps no peak here."""
        self._most_memory_seen = max(self._most_memory_seen, self._module.driver_allocated_memory())
        return self._most_memory_seen


ACCELERATORS: dict[str, type[Accelerator]] = {
    "cuda": CudaDevice,
    "xpu": XpuDevice,
    "mps": MpsDevice,
}


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Returns whether a tensor's device can compute in float64."""
    for kind in ACCELERATORS.values():
        if kind.type == device.type:
            return kind(device.index).has_float64
    return True


def device_for(place: Place) -> Device:
    """Returns the rank's GPU, or the CPU if it has none."""
    if place.gpu is None:
        return Device()
    return ACCELERATORS[place.gpu_kind](place.gpu)
