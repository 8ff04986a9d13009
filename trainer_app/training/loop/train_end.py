"""Notices a hook that puts other weights in place after the last save, such as an average."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_app.distributed.group import Group
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.user_hooks import UserHooks


class TrainEndWatcher:
    """Compares the weights before and after `on_train_end`, and a late `on_train_epoch_end`."""

    def __init__(self, module: torch.nn.Module, group: Group, user_hooks: UserHooks) -> None:
        self._module = module
        self._group = group
        self._user_hooks = user_hooks
        self.weights_have_changed = False  # on any rank, in a hook that was watched

    def may_change_weights(self, hook: str) -> bool:
        """Returns whether the user has that hook at all."""
        return self._user_hooks.may_change_weights_in(hook)

    @contextmanager
    def watching(self, hook: str) -> Iterator[None]:
        """Returns a context to call the hook in. Every rank must enter it."""
        before = self._checksums(hook)
        yield
        if self._group.any(self._checksums(hook) != before, f"the weights after {hook}"):
            self.weights_have_changed = True

    def _checksums(self, hook: str) -> list[int]:
        if not self.may_change_weights(hook):
            return []
        return [checksum(parameter) for parameter in self._module.parameters()]
