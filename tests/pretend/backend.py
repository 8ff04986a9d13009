"""Registers the device with torch. This module is then `torch.pretend`, the counterpart of `torch.cuda`."""

import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.pretend import collectives, kernels, memory
from tests.pretend.settings import NAME, settings

_libraries = []


def install():
    """Call it before the process's first backward pass, when autograd counts the devices."""
    _setup_privateuseone_for_python_backend(NAME, sys.modules[__name__])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that some kernels replace torch's
        _libraries.extend([memory.install(), *kernels.install(), collectives.install()])
    torch.accelerator.current_stream = current_stream
    kernels.generator.seed()  # Whoever forgets to seed it gets other numbers each time.


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return settings.gpus


def get_device_properties(device):
    return SimpleNamespace(has_fp64=settings.float64)  # as torch.xpu has it


def current_device():
    return 0


def set_device(device):
    pass


def manual_seed(seed):
    kernels.generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return kernels.generator.get_state()


def set_rng_state(state, device=None):
    kernels.generator.set_state(state)


def synchronize(device=None):
    memory.wait("synchronize")


class Event:
    """All work is done as it is queued, so nothing has to wait for an event or a stream."""

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        memory.wait("an event")


class Stream:
    def __init__(self, device=None, priority=0):
        pass

    def record_event(self, event=None):
        return event or Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        memory.wait("a stream")


_default_stream = Stream()


def current_stream(device=None):
    return _default_stream


def stream(stream):
    return nullcontext()


def empty_cache():
    pass


def memory_allocated(device=None):
    return memory.on_device.used


def max_memory_allocated(device=None):
    return memory.on_device.peak


driver_allocated_memory = memory_allocated  # as torch.mps calls it


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]
