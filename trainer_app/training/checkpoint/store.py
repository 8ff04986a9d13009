"""What saving needs from a checkpoint store. `one_file.py` has the only one so far."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning.plugins import CheckpointIO


@dataclass(frozen=True)
class SaveRequest:
    """The `storage_options` that mark a save as ours, and not that of a user's ModelCheckpoint."""

    step: int
    is_best: bool
    wait: bool  # until it is on the disk
    parameter_names: list[str]  # the weights that must not hold NaN
    add_our_entry: Callable[[dict[str, Any]], None]  # call it once the hooks have had their turn


class CheckpointStore(CheckpointIO):
    """Writes a run's checkpoints, each whole or not at all.

    Lightning calls `save_checkpoint`, with a `SaveRequest` as its `storage_options`. Reading is no
    method of a store, since it goes by a checkpoint's own format: see `read.py`.
    """

    @abstractmethod
    def reserve_memory(self, tensors: list[torch.Tensor]) -> None:
        """Gets ready to save such tensors, so that the first save pauses training less."""

    @abstractmethod
    def finish_writing(self, wait: bool = True) -> None:
        """Raises the error of a write in the background. Without `wait`, only if it has ended."""

    @abstractmethod
    def what_is_kept(self) -> str:
        """Returns a sentence for a failure's message, on what the run can go on from."""
