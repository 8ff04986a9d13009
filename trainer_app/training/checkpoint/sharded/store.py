"""Stores each checkpoint as a folder, to which every rank writes: a large one in the background."""

import glob
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fsspec.utils import get_protocol

from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.protocol.rank import Rank
from trainer_app.runs import checkpoints, links, manifest
from trainer_app.runs.files import holding, sync
from trainer_app.runs.folder import RunFolder
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.sharded import chunks, objects, parts, shared_folder
from trainer_app.training.checkpoint.sharded.attempt import (
    Attempt,
    CannotWrite,
    NanInWeights,
    WritingSignal,
    new_save_id,
)
from trainer_app.training.checkpoint.sharded.read import read_folder
from trainer_app.training.checkpoint.store import CheckpointStore, SaveRequest, is_large
from trainer_app.training.project import Project

_NICENESS = 10  # about a tenth of a busy core, and all of an idle one


class ShardedStore(CheckpointStore):
    """Writes checkpoints in format 2. Every rank makes one, and calls `save_checkpoint`.

    With `may_save`, making it refuses a run folder that the nodes do not share.
    """

    needs_every_rank = True

    def __init__(
        self, rank: Rank, group: Group, folder: RunFolder, project: Project, may_save: bool
    ) -> None:
        if may_save:
            shared_folder.check_is_shared(rank, group, folder)
            folder = self._held_open(folder)
        super().__init__(rank, group.device, folder, project)
        self._thread = ThreadPoolExecutor(max_workers=1, initializer=_give_way_to_training)
        self._group = group
        self._signal = WritingSignal(rank.heartbeat)
        self._writers: dist.ProcessGroup | None = group.new_host_group()

    def _held_open(self, folder: RunFolder) -> RunFolder:
        """Opens the folder, so that this rank's files follow a rename as those of rank 0 do."""
        if folder.descriptor is not None or not folder.path.is_dir():
            return folder
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        return RunFolder(folder.path, stack.enter_context(holding(folder.path)))

    def reserve_memory(self, tensors: list[torch.Tensor]) -> None:
        if self._has_saved or self._in_background or not is_large(tensors):
            return
        own = [chunks.own_chunk(tensor, self._group.rank) for tensor in tensors]
        values = [chunk.values for chunk in own if chunk]
        self._in_background = self._thread.submit(self._copier.reserve, values)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Writes this rank's part of the checkpoint, or a copy of it while training goes on."""
        # On every rank, or the DTensors inside objects would get other numbers than on rank 0.
        left_out = self._hyperparameters.simplify(checkpoint)
        self.finish_writing()
        if not isinstance(storage_options, SaveRequest):
            self._save_for_user(checkpoint, path, storage_options)
            return
        request = storage_options
        request.add_our_entry(checkpoint)
        if self._group.rank == 0:
            self._warn_of_left_out(left_out)

        part = parts.own_part(checkpoint, request.weights_to_check(checkpoint), self._group)
        is_in_background = part.is_large and not request.wait
        if is_in_background:
            part = part.copied(self._copier)
        elif not part.is_large:
            self._copier = snapshot.Copier(self._device)  # frees the reserve, which is not needed
        target = self._folder.checkpoints / checkpoints.numbered_name(request.step)
        publish = partial(self._publish, request)
        attempt = self._attempt(part, target, request.step, self._prepare, publish)
        if is_in_background:
            self._signal.wait_for_others()
            self._in_background = self._thread.submit(self._write, attempt, request.step)
        else:
            self._write(attempt, request.step)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Reads a checkpoint of either format for the user's code."""
        if not manifest.is_sharded(Path(str(path))):
            return super().load_checkpoint(path, *args, **kwargs)
        trust = self._rank.config.trust_checkpoint or kwargs.get("weights_only") is False
        return read_folder(Path(path), trust)

    def _attempt(
        self,
        part: parts.Part,
        target: Path,
        step: int | None,
        prepare: Callable[[], None],
        publish: Callable[[Path], None],
    ) -> Attempt:
        group = self._group
        # No rank begins unless all have their parts, so none waits for one that has failed.
        save_id = group.all_gather(new_save_id())[0]
        return Attempt(
            part, target, save_id, step, group.rank, self._writers, self._signal, prepare, publish
        )

    # The run's own checkpoints

    def _write(self, attempt: Attempt, step: int) -> None:
        error = attempt.run()
        if isinstance(error, NanInWeights):
            raise self._nan_in_weights(step, str(error))
        if isinstance(error, CannotWrite):
            raise self._cannot_save(step, str(error))
        if error:
            raise error
        self._has_saved = True
        if attempt.part.pickled and self._may_warn_of_objects():
            self._warn_of_objects(objects.needing_trust(attempt.part.pickled))

    def _prepare(self) -> None:
        with suppress(OSError):  # no checkpoint reaches the disk before the rows ahead of it
            sync(self._folder.metrics)
        self._folder.checkpoints.mkdir(exist_ok=True)
        checkpoints.remove_leftovers(self._folder.checkpoints)

    def _publish(self, request: SaveRequest, staged: Path) -> None:
        # A release that knows only format 1 refuses the folder from now on. Without the mark, it
        # would take these checkpoints for damaged ones.
        self._folder.mark(format_version=manifest.SHARDED_FORMAT)
        keep = self._rank.config.checkpoint.keep
        checkpoints.publish(staged, request.step, best=request.is_best, keep=keep)
        self._folder.mark(saved=True)

    # Those of `trainer.save_checkpoint`, and so of a user's ModelCheckpoint

    def _save_for_user(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        if storage_options is not None:
            raise TypeError("trainer.save_checkpoint takes no storage_options for a checkpoint")
        if get_protocol(str(path)) not in ("file", "local"):
            raise Failed(
                f"cannot save a sharded checkpoint to {path}, which is not a folder.\n"
                "Save it on a file system that all nodes share, and upload it from there."
            )
        path = os.path.expanduser(str(path).removeprefix("file://"))
        target = self._group.broadcast(Path(self._follow_folder(path)).absolute())
        part = parts.own_part(checkpoint, {}, self._group)
        step = checkpoint.get("global_step")
        if not isinstance(step, int):
            step = None
        prepare = partial(_prepare_for_user, target)
        publish = partial(_publish_for_user, target)
        error = self._attempt(part, target, step, prepare, publish).run()
        if isinstance(error, CannotWrite):
            raise Failed(
                f"cannot save the checkpoint {path}: {error}.\n"
                "Give a path that all nodes share and can write to, with enough space."
            )
        if error:
            raise error


def _give_way_to_training() -> None:
    """Lowers this thread's priority, since all ranks write at once and may use all cores."""
    if sys.platform == "linux":  # Elsewhere a priority is the whole process's.
        with suppress(OSError):
            thread = threading.get_native_id()
            niceness = os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS
            os.setpriority(os.PRIO_PROCESS, thread, niceness)


def _prepare_for_user(target: Path) -> None:
    if target.is_dir() and any(target.iterdir()) and not manifest.data_files(target):
        raise OSError("it is a folder with other files")
    target.parent.mkdir(parents=True, exist_ok=True)
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        links.discard(leftover)  # of a save that was cut short


def _publish_for_user(target: Path, staged: Path) -> None:
    links.move(staged, target)
    sync(target.parent)
