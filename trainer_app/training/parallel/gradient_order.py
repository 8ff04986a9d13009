"""Finds the order in which a backward pass finishes the gradients.

DDP all-reduces its first step in one piece. Then it groups the gradients into buckets, in the
order in which rank 0 finished them, so that one bucket travels while the next is computed. The
grouping decides in which order the ranks' numbers are added, and so how they round. A checkpoint
therefore holds the order, and a resume gives DDP the same buckets before its first step.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

GradientOrder = list[str] | None
"""The parameters' names. The list is empty while the order is not known.

None stands for a run that an earlier release began. Its buckets stay in the reverse order of
registration, and the first of them is as large as the others.
"""


class OrderRecorder:
    """Watches one backward pass, and calls `on_known` with the names once it has reached all.

    It hooks the nodes that DDP hooks, so both see the same order.
    """

    def __init__(
        self, parameters: Mapping[str, torch.Tensor], on_known: Callable[[list[str]], None]
    ) -> None:
        self._on_known = on_known
        self._count = len(parameters)
        self._names: list[str] = []
        self._is_recording = False
        self._hooks = [
            get_gradient_edge(parameter).node.register_hook(partial(self._note, name))
            for name, parameter in parameters.items()
        ]

    def before_forward(self, sync_gradients: bool) -> None:
        """Says whether the next backward pass is all-reduced. DDP looks at no other."""
        self._is_recording = sync_gradients
        if len(self._names) >= self._count:
            self.remove()

    def remove(self) -> None:
        """Takes the hooks off. It must not be called during a backward pass."""
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, name: str, *_gradients: Any) -> None:
        if self._is_recording:
            self._names.append(name)
            if len(self._names) == self._count:
                self._on_known(list(self._names))
