"""Notices a loss that is not finite, without making a GPU wait at every step."""

import math
from collections.abc import Sequence
from typing import Any

import torch

_MOST_HELD = 1000
_SHOWN = 32


class Losses:
    def __init__(self) -> None:
        self._held: list[tuple[int, Sequence[Any], torch.Tensor]] = []
        self.fault: tuple[int, float, list[Any]] | None = (
            None  # the first: its step, value and samples
        )

    def note(self, step: int, indices: Sequence[Any], loss: torch.Tensor) -> None:
        self._held.append((step, indices, loss.detach()))

    def check(self, wait: bool, scaler: Any) -> bool:
        """Whether there is a fault. A loss on a GPU is read only with `wait`."""
        if self._held and (wait or self._held[0][2].is_cpu or len(self._held) > _MOST_HELD):
            held, self._held = self._held, []
            values = (
                [held[0][2].item()]
                if len(held) == 1
                else torch.stack([h[2].reshape(()) for h in held]).tolist()
            )
            for (step, indices, _), value in zip(held, values, strict=True):
                # A scaler skips a step that overflows, and halves its scale. Below 1, overflow is not the cause.
                if not (math.isfinite(value) or self.fault or (scaler and scaler.get_scale() >= 1)):
                    self.fault = step, value, list(indices)
        return self.fault is not None


def describe(faults: list[tuple[int, float, list[Any]] | None], kept: str) -> str:
    """`faults` is by rank, and `kept` says what checkpoint there is."""
    found = {rank: fault for rank, fault in enumerate(faults) if fault}
    step = min(fault[0] for fault in found.values())
    rank, (_, value, _) = next((rank, fault) for rank, fault in found.items() if fault[0] == step)
    samples = [repr(index) for fault in found.values() if fault[0] == step for index in fault[2]]
    more = f" and {len(samples) - _SHOWN} more" if len(samples) > _SHOWN else ""
    return (
        f"the loss is not finite ({value}) in step {step}, on rank {rank}, "
        f"for samples {', '.join(samples[:_SHOWN])}{more}.\n"
        f"{kept} Check those samples, lower the learning rate, or find it with debug=anomaly."
    )
