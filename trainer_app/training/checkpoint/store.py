"""What saving needs from a checkpoint store, and what `OneFileStore` and `ShardedStore` share."""

import os
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from trainer_app.distributed.device import Device
from trainer_app.errors import Failed
from trainer_app.protocol.rank import Rank
from trainer_app.runs import checkpoints
from trainer_app.runs.files import display_path
from trainer_app.runs.folder import RunFolder
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.hyperparameters import Simplifier
from trainer_app.training.checkpoint.state import KEY
from trainer_app.training.project import Project

_LARGE = 32 * 2**20  # bytes; below this, waiting costs less than a checkpoint lost to a kill


def is_large(tensors: list[torch.Tensor]) -> bool:
    """Returns whether a checkpoint with these tensors is worth writing in the background."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) >= _LARGE


def holds_nan(weight: torch.Tensor) -> bool:
    """Returns whether any element is NaN."""
    # The sum is quick and needs no memory. It is NaN for +inf and -inf too.
    return bool(weight.sum().isnan() and weight.isnan().any())


@dataclass(frozen=True)
class SaveRequest:
    """The `storage_options` that mark a save as ours, and not that of a user's ModelCheckpoint."""

    step: int
    is_best: bool
    wait: bool  # until it is on the disk
    parameter_names: list[str]  # the weights that must not hold NaN
    add_our_entry: Callable[[dict[str, Any]], None]  # call it once the hooks have had their turn

    def weights_to_check(self, checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Returns the parameters that a resume would load, by name."""
        overwritten = checkpoint[KEY]["live"].get("overwritten", {})
        weights = checkpoint.get("state_dict", {}) | overwritten.get("weights", {})
        return {name: weights[name] for name in self.parameter_names if name in weights}


class CheckpointStore(TorchCheckpointIO):
    """Writes a run's checkpoints, each whole or not at all, and never more than one at a time.

    Lightning calls `save_checkpoint`, with a `SaveRequest` as its `storage_options`. Reading is no
    method of a store, since it goes by a checkpoint's own format: see `read.py`.
    """

    needs_every_rank = False  # otherwise only rank 0 saves

    def __init__(self, rank: Rank, device: Device, folder: RunFolder, project: Project) -> None:
        super().__init__()
        self._hyperparameters = Simplifier(project)
        self._rank = rank
        self._device = device
        self._folder = folder
        self._copier = snapshot.Copier(device)
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._in_background: Future[None] | None = None
        self._has_saved = False
        self._has_warned_of_objects = False

    @abstractmethod
    def reserve_memory(self, tensors: list[torch.Tensor]) -> None:
        """Gets ready to save such tensors, so that the first save pauses training less."""

    def finish_writing(self, wait: bool = True) -> None:
        """Raises the error of a write in the background. Without `wait`, only if it has ended."""
        work = self._in_background
        if work and (wait or work.done()):
            self._in_background = None
            work.result()

    def what_is_kept(self) -> str:
        """Returns a sentence for a failure's message, on what the run can go on from."""
        files = checkpoints.candidates(self._folder.checkpoints)
        if not files:
            return "No checkpoint has been saved yet."
        step = checkpoints.step_of(files[0])
        if step is None:
            return "The last checkpoint is untouched."
        return f"The last checkpoint, of step {step:,}, is untouched."

    def remove_checkpoint(self, path: Any) -> None:
        """Removes a checkpoint for a user's ModelCheckpoint."""
        super().remove_checkpoint(self._follow_folder(path))

    def _follow_folder(self, path: Any) -> Any:
        """Returns where a path in the run folder is now, in case that has been renamed."""
        real_path = Path(os.path.realpath(path))
        real_folder = Path(os.path.realpath(self._folder.path))
        if self._folder.is_in_place() or not real_path.is_relative_to(real_folder):
            return path
        return self._folder.location() / real_path.relative_to(real_folder)

    # Messages

    def _cannot_save(self, step: int, reason: str) -> Failed:
        fix = self._folder.displacement()
        if fix is None:
            fix = "Free some space or make the folder writable, and start again."
        folder = display_path(self._folder.checkpoints)
        return Failed(
            f"cannot save the checkpoint of step {step} in {folder}: {reason}.\n"
            f"{self.what_is_kept()} {fix}"
        )

    def _nan_in_weights(self, step: int, name: str) -> Failed:
        return Failed(
            f"the weights hold NaN after step {step} ({name}): a gradient was not finite.\n"
            f"{self.what_is_kept()} Find the operation with debug=anomaly."
        )

    def _warn_of_left_out(self, hyperparameters: list[str]) -> None:
        if hyperparameters and not self._has_saved:
            self._rank.warn(
                "checkpoints leave out the hyperparameters that are not plain data: "
                f"{', '.join(hyperparameters)}.\n"
                "Resuming does not need them. For load_from_checkpoint, use command=export."
            )

    def _may_warn_of_objects(self) -> bool:
        return not self._has_warned_of_objects and not self._rank.config.trust_checkpoint

    def _warn_of_objects(self, objects: list[str]) -> None:
        """Warns at the first checkpoint that cannot be opened without unpickling Python objects."""
        if objects:
            self._has_warned_of_objects = True
            self._rank.warn(
                f"the checkpoint holds Python objects ({', '.join(objects)}).\n"
                "A restart or a requeue of this job will load them. "
                "Any later command needs trust_checkpoint=true."
            )
