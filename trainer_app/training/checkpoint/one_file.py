"""Stores each checkpoint as one file, which rank 0 writes: a large one in the background."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from trainer_app.distributed.device import Device
from trainer_app.errors import Failed
from trainer_app.protocol.rank import Rank
from trainer_app.runs import checkpoints
from trainer_app.runs.files import display_path, sync
from trainer_app.runs.folder import RunFolder
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.hyperparameters import Simplifier
from trainer_app.training.checkpoint.state import KEY
from trainer_app.training.checkpoint.store import CheckpointStore, SaveRequest
from trainer_app.training.project import Project

_LARGE = 32 * 2**20  # bytes; below this, waiting costs less than a checkpoint lost to a kill


def _is_large(tensors: list[torch.Tensor]) -> bool:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) >= _LARGE


class OneFileStore(TorchCheckpointIO, CheckpointStore):
    """Writes ordinary Lightning checkpoints, never more than one at a time."""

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

    def reserve_memory(self, tensors: list[torch.Tensor]) -> None:
        if not self._has_saved and not self._in_background and _is_large(tensors):
            self._in_background = self._thread.submit(self._copier.reserve, tensors)

    def finish_writing(self, wait: bool = True) -> None:
        work = self._in_background
        if work and (wait or work.done()):
            self._in_background = None
            work.result()

    def what_is_kept(self) -> str:
        files = checkpoints.candidates(self._folder.checkpoints)
        if not files:
            return "No checkpoint has been saved yet."
        step = checkpoints.step_of(files[0])
        if step is None:
            return "The last checkpoint is untouched."
        return f"The last checkpoint, of step {step:,}, is untouched."

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Writes the checkpoint, or a copy of it while training goes on."""
        left_out = self._hyperparameters.simplify(checkpoint)
        if not isinstance(storage_options, SaveRequest):
            super().save_checkpoint(checkpoint, self._follow_folder(path), storage_options)
            return
        request = storage_options
        request.add_our_entry(checkpoint)
        if left_out and not self._has_saved:
            self._rank.warn(
                "checkpoints leave out the hyperparameters that are not plain data: "
                f"{', '.join(left_out)}.\n"
                "Resuming does not need them. For load_from_checkpoint, use command=export."
            )

        self.finish_writing()
        self._rank.heartbeat.writing = True
        if not request.wait and _is_large(snapshot.tensors(checkpoint)):
            copy = self._copier.copy(checkpoint)
            self._in_background = self._thread.submit(self._write, copy, request)
        elif self._device.is_accelerator:
            self._write(self._copier.copy(checkpoint), request)
        else:
            self._copier = snapshot.Copier(self._device)  # frees the reserve, which is not needed
            self._write(snapshot.map_tensors(checkpoint, lambda tensor: tensor), request)

    def remove_checkpoint(self, path: Any) -> None:
        """Removes a file for a user's ModelCheckpoint."""
        super().remove_checkpoint(self._follow_folder(path))

    def _follow_folder(self, path: Any) -> Any:
        """Returns where a path in the run folder is now, in case that has been renamed."""
        real_path = Path(os.path.realpath(path))
        real_folder = Path(os.path.realpath(self._folder.path))
        if self._folder.is_in_place() or not real_path.is_relative_to(real_folder):
            return path
        return self._folder.location() / real_path.relative_to(real_folder)

    def _write(self, checkpoint: dict[str, Any], request: SaveRequest) -> None:
        folder = self._folder
        try:
            self._refuse_nan(checkpoint, request)
            with suppress(OSError):  # no checkpoint reaches the disk before the rows ahead of it
                sync(folder.metrics)
            checkpoints.commit(
                folder.checkpoints,
                request.step,
                lambda file: torch.save(checkpoint, file),
                best=request.is_best,
                keep=self._rank.config.checkpoint.keep,
            )
            if not self._has_saved:
                folder.mark(saved=True)
        except (OSError, RuntimeError) as error:
            raise self._cannot_save(request.step, error) from None
        finally:
            self._rank.heartbeat.writing = False
        self._has_saved = True
        self._warn_of_objects()

    def _cannot_save(self, step: int, error: Exception) -> Failed:
        cause: BaseException = error
        if not isinstance(error, OSError) and error.__context__:  # torch.save has wrapped it
            cause = error.__context__
        fix = self._folder.displacement()
        if fix is None:
            fix = "Free some space or make the folder writable, and start again."
        folder = display_path(self._folder.checkpoints)
        return Failed(
            f"cannot save the checkpoint of step {step} in {folder}: "
            f"{getattr(cause, 'strerror', cause)}.\n{self.what_is_kept()} {fix}"
        )

    def _refuse_nan(self, checkpoint: dict[str, Any], request: SaveRequest) -> None:
        overwritten = checkpoint[KEY]["live"].get("overwritten", {})
        weights = checkpoint.get("state_dict", {}) | overwritten.get("weights", {})
        for name in request.parameter_names:
            # The sum is quick and needs no memory. It is NaN for +inf and -inf too.
            if name in weights and weights[name].sum().isnan() and weights[name].isnan().any():
                raise Failed(
                    f"the weights hold NaN after step {request.step} ({name}): "
                    "a gradient was not finite.\n"
                    f"{self.what_is_kept()} Find the operation with debug=anomaly."
                )

    def _warn_of_objects(self) -> None:
        """Warns at the first checkpoint that cannot be opened without unpickling Python objects."""
        if self._has_warned_of_objects or self._rank.config.trust_checkpoint:
            return
        path = self._folder.checkpoints / checkpoints.LAST
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if objects:
            self._has_warned_of_objects = True
            self._rank.warn(
                f"the checkpoint holds Python objects ({', '.join(objects)}).\n"
                "A restart or a requeue of this job will load them. "
                "Any later command needs trust_checkpoint=true."
            )
