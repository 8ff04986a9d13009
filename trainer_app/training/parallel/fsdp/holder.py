"""The two things that FSDP2 is given: a module to shard, and collectives to call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainer_app.compat.fsdp import own_parameters


class Holder(nn.Module):
    """Has a unit's parameters under the names "0", "1" and so on, and runs any function."""

    on_swap: Callable[[int, torch.Tensor], None] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 calls this to put a gathered parameter in the place of its shard, and back."""
        if not name.isdigit():
            super().__setattr__(name, value)
            return
        own_parameters(self)[name] = value
        if self.on_swap:
            self.on_swap(int(name), value)

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class Collective:
    """Takes the place of one of FSDP2's collectives, which it calls with these arguments."""

    def __init__(
        self, run: Callable[[torch.Tensor, torch.Tensor], None], empty: Callable[..., torch.Tensor]
    ) -> None:
        self._run = run
        self._empty = empty

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self._run(output_tensor, input_tensor)
