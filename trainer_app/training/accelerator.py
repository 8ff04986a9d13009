"""Tells Lightning which device a rank has, and how to compute on it in mixed precision."""

from typing import Any

import torch
from pytorch_lightning.accelerators import Accelerator
from pytorch_lightning.plugins import Precision

from trainer_app.distributed.device import Device
from trainer_app.errors import Refused
from trainer_app.training.step.precision import MixedPrecision

# Lightning has no class for xpu, and with its class for mps it refuses any kind of DDPStrategy.
_LEFT_TO_LIGHTNING = ("cpu", "cuda")


def accelerator_for(device: Device) -> str | Accelerator:
    """Returns the Trainer's `accelerator` argument."""
    if device.type in _LEFT_TO_LIGHTNING:
        return device.type
    return _OtherAccelerator(device)


def precision_arguments(precision: Any, plugins: list[Any], device: Device) -> dict[str, Any]:
    """Returns the Trainer's `plugins`, and its `precision` unless one of those decides it."""
    if any(isinstance(plugin, Precision) for plugin in plugins):
        return {"plugins": plugins}
    if precision == "64-true" and not device.has_float64:
        raise Refused(
            f"trainer.precision=64-true needs float64, which {device.type} does not have.\n"
            "Use trainer.precision=32-true, or trainer.accelerator=cpu."
        )
    # Lightning would turn 16-mixed into bf16 on the CPU, and autocast for CUDA on other devices.
    if precision in ("16-mixed", "bf16-mixed"):
        return {"plugins": [*plugins, MixedPrecision(precision, device.type)]}
    return {"plugins": plugins, "precision": precision}


class _OtherAccelerator(Accelerator):
    """Answers Lightning from the rank's `Device`, which the agent has found to be there."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def setup_device(self, device: torch.device) -> None:
        self._device.make_current()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return {"peak_memory": self._device.peak_memory()}

    def teardown(self) -> None:
        self._device.release_cached_memory()

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        return devices

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return []  # The strategy brings its own.

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "other"
