"""Notices an `on_train_end` hook that puts other weights in place, such as an average."""

import torch

from trainer_app.distributed.group import Group
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.user_hooks import UserHooks


class TrainEndWatcher:
    """Compares the weights before and after `on_train_end`."""

    def __init__(self, module: torch.nn.Module, group: Group, user_hooks: UserHooks) -> None:
        self._module = module
        self._group = group
        self._user_hooks = user_hooks
        self._before: list[int] = []

    @property
    def may_change_weights(self) -> bool:
        """Whether the user has such a hook at all."""
        return self._user_hooks.may_change_weights_at_end

    def note_weights(self) -> None:
        """Call it before the hooks."""
        self._before = self._checksums()

    def weights_have_changed(self) -> bool:
        """Returns whether the hooks have changed the weights on any rank."""
        return self._group.any(self._checksums() != self._before, "the weights after the end")

    def _checksums(self) -> list[int]:
        if not self.may_change_weights:
            return []
        return [checksum(parameter) for parameter in self._module.parameters()]
