"""Notices a loss that is NaN or infinite, without making the host wait for a GPU at every step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainer_app.data.steps import Position
from trainer_app.phrases import listed

_MOST_UNREAD = 1000  # losses on a GPU, before they are read anyway
_MOST_SAMPLES_SHOWN = 32


@dataclass(frozen=True)
class BadLoss:
    """A loss that is not finite, and the microbatch that gave it."""

    step: int
    value: float
    indices: list[Any]


@dataclass(frozen=True)
class _UnreadLoss:
    step: int
    loss: torch.Tensor
    indices: Sequence[Any]


class NonFiniteLosses:
    """Holds this rank's losses until it is cheap to look at them."""

    def __init__(self, position: Position) -> None:
        self._position = position
        self._unread: list[_UnreadLoss] = []
        self.first: BadLoss | None = None

    def watch(self, loss: torch.Tensor, indices: Sequence[Any]) -> None:
        """Keeps a loss of the current step, for `check`."""
        self._unread.append(_UnreadLoss(self._position.step + 1, loss.detach(), indices))

    def check(self, wait_for_device: bool, grad_scaler: Any) -> bool:
        """Returns whether a loss was bad. Those on a GPU are read only with `wait_for_device`."""
        if self._unread:
            is_cheap = self._unread[0].loss.is_cpu
            if is_cheap or wait_for_device or len(self._unread) > _MOST_UNREAD:
                self._read(grad_scaler)
        return self.first is not None

    def _read(self, grad_scaler: Any) -> None:
        unread = self._unread
        self._unread = []
        if len(unread) == 1:
            values = [unread[0].loss.item()]
        else:
            values = torch.stack([item.loss.reshape(()) for item in unread]).tolist()

        for item, value in zip(unread, values, strict=True):
            if math.isfinite(value) or self.first:
                continue
            # A gradient scaler skips a step that overflows, and halves its scale. Once that is
            # below 1, overflow is not the cause.
            if not (grad_scaler and grad_scaler.get_scale() >= 1):
                self.first = BadLoss(item.step, value, list(item.indices))


def describe(by_rank: list[BadLoss | None], what_is_kept: str) -> str:
    """Returns the message on the earliest bad loss. `what_is_kept` tells of the checkpoint."""
    step = min(bad.step for bad in by_rank if bad)
    earliest = {rank: bad for rank, bad in enumerate(by_rank) if bad and bad.step == step}
    rank = min(earliest)
    indices = [repr(index) for bad in earliest.values() for index in bad.indices]
    samples = listed(indices, _MOST_SAMPLES_SHOWN)
    return (
        f"the loss is not finite ({earliest[rank].value}) in step {step}, on rank {rank}, "
        f"for samples {samples}.\n"
        f"{what_is_kept} Check those samples, lower the learning rate, "
        "or find it with debug=anomaly."
    )
