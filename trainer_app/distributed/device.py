"""A rank's device. All that differs between the CPU and an accelerator is asked of this class."""

import resource
import sys

import torch


class Device:
    """The CPU. `CudaDevice` overrides what a GPU does differently."""

    backend = "gloo"  # of torch.distributed, for the model's tensors
    is_accelerator = False  # it has its own memory, and runs behind the host

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")

    def make_current(self) -> None:
        """Makes this the device that the process uses by default."""

    def allow_tf32(self) -> None:
        """Lets float32 matrix products use TF32, where the device has it."""

    def seed(self, number: int) -> None:
        """Seeds the device's own random generator. The host's are seeded by `data.seeds`."""

    def random_state(self) -> bytes:
        """Returns the state of that generator."""
        return b""

    def synchronize(self) -> None:
        """Waits until the device has finished all work that was queued."""

    def release_cached_memory(self) -> None:
        """Hands back the memory that the allocator holds and no tensor uses."""

    def peak_memory(self) -> int:
        """Returns the most bytes that this process has had in use on the device."""
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class CudaDevice(Device):
    """One CUDA GPU."""

    backend = "nccl"
    is_accelerator = True

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)

    def make_current(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def allow_tf32(self) -> None:
        torch.set_float32_matmul_precision("high")

    def seed(self, number: int) -> None:
        torch.cuda.manual_seed(number)

    def random_state(self) -> bytes:
        return torch.cuda.get_rng_state(self.torch_device).numpy().tobytes()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch_device)


def device_for(gpu: int | None) -> Device:
    """Returns the GPU with that index, or the CPU for None."""
    if gpu is None:
        return Device()
    return CudaDevice(gpu)
