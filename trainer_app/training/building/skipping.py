"""Builds a model whose weights will all be replaced, without computing the large ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainer_app.compat.patching import replaced
from trainer_app.training.building.origins import Origins, is_plain
from trainer_app.training.building.pager import Pager
from trainer_app.training.building.watcher import Watcher
from trainer_app.training.building.working_set import WorkingSet

# These compute in temporary tensors of the weight's size, and only then write to it.
_COSTLY_INITIALIZERS = ("trunc_normal_", "orthogonal_")


class SkippingWatcher(Watcher):
    """Leaves large parameters and their copies blank: all zeros, which take no memory.

    The random draws are then not those of a training run.
    """

    def __init__(self, pager: Pager, origins: Origins, working_set: WorkingSet) -> None:
        super().__init__(pager, origins, working_set)
        self._blank = WeakIdKeyDictionary()  # a set of storages

    def is_blank(self, value: Any) -> bool:
        return is_plain(value) and value.untyped_storage() in self._blank

    def on_parameter(self, parameter: torch.Tensor) -> None:
        """Makes a new parameter blank."""
        if parameter.is_floating_point() and self._working_set.can_move(parameter):
            storage = self._pager.allocate(parameter.untyped_storage().nbytes())
            self._blank[storage] = None
            self._working_set.move(parameter, storage)
        super().on_parameter(parameter)

    @contextmanager
    def initializers_skipped(self) -> Iterator[None]:
        """Has the costly functions of `nn.init` leave a blank tensor alone."""
        with ExitStack() as stack:
            for name in _COSTLY_INITIALIZERS:
                stack.enter_context(replaced(nn.init, name, self._skipping(getattr(nn.init, name))))
            yield

    def _skipping(self, initializer: Any) -> Any:
        def initialize(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if self.is_blank(tensor):
                return tensor
            return initializer(tensor, *args, **kwargs)

        return initialize

    def _fill(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self.is_blank(source):
            self._blank[target.untyped_storage()] = None
        else:
            super()._fill(target, source)
