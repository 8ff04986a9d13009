"""One save: each rank writes its shard to a temporary folder, which rank 0 then publishes."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from trainer_app.protocol.heartbeat import Heartbeat
from trainer_app.runs import links, manifest
from trainer_app.runs.files import staging_path
from trainer_app.runs.manifest import FileRecord, Manifest
from trainer_app.training.checkpoint.sharded import shared_folder, writer
from trainer_app.training.checkpoint.sharded.parts import Part
from trainer_app.training.checkpoint.sharded.shard_file import Chunk, shard_content, write_file
from trainer_app.training.checkpoint.store import holds_nan

_WAIT_FOR_OTHERS = 10.0  # seconds


class NanInWeights(Exception):
    """The text is the parameter's name."""


class CannotWrite(Exception):
    """The text is the reason, with the rank that it happened on."""


class WritingSignal:
    """Tells the agent that a checkpoint is on its way, so that it does not kill the rank yet.

    A rank that waits for the others says so for a short time only: one of them may be lost.
    """

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._timer: threading.Timer | None = None

    def set(self, is_writing: bool) -> None:
        """Sets the flag until the next call."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
            self._timer = None
        self._heartbeat.writing = is_writing

    def wait_for_others(self) -> None:
        """Sets the flag for a short time."""
        self.set(True)
        self._timer = threading.Timer(
            _WAIT_FOR_OTHERS, setattr, [self._heartbeat, "writing", False]
        )
        self._timer.daemon = True
        self._timer.start()

    @contextmanager
    def on_disk(self) -> Iterator[None]:
        """Sets the flag during the block, and for a short time after it."""
        self.set(True)
        try:
            yield
        finally:
            self.wait_for_others()


@dataclass
class Attempt:
    """Writes a checkpoint, whole or not at all. It may run in a thread, and never uses `Group`."""

    part: Part
    target: Path
    save_id: str
    step: int | None
    rank: int
    group: dist.ProcessGroup | None  # which nothing else uses meanwhile
    signal: WritingSignal
    prepare: Callable[[], None]  # on rank 0, before any rank writes
    publish: Callable[[Path], None]  # on rank 0, with the temporary folder once it is whole

    @property
    def _staged(self) -> Path:
        return staging_path(self.target.with_name(f"{self.target.name}.{self.save_id}"))

    def run(self) -> BaseException | None:
        """Returns the first rank's error, or None. Every rank calls it, and gets the same."""
        self.signal.wait_for_others()
        try:
            errors = writer.write(
                self.part.chunks, self._prepare, self._write_shard, self._finish, self.group
            )
            if not errors:
                return None
            with suppress(OSError):
                links.discard(self._staged)
            return errors[min(errors)]
        finally:
            self.signal.set(False)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            with self.signal.on_disk():
                yield
        except OSError as error:
            reason = error.strerror or str(error)
            if self.rank > 0:
                reason += f" (rank {self.rank} on {socket.gethostname()})"
            raise CannotWrite(reason) from None

    def _prepare(self) -> None:
        """Runs on every rank, before any rank writes."""
        with self._on_disk():
            for name, parameter in self.part.parameters.items():
                if name in self.part.chunks and holds_nan(self.part.chunks[name].values):
                    raise NanInWeights(parameter)
            if self.rank == 0:
                self.prepare()
                self._staged.mkdir()

    def _write_shard(self, chunks: dict[str, Chunk]) -> FileRecord:
        with self._on_disk():
            self._wait_for(self._staged)
            return write_file(self._path(manifest.shard_role(self.rank)), shard_content(chunks))

    def _finish(self, shards: dict[int, FileRecord]) -> None:
        with self._on_disk():
            files = {manifest.shard_role(rank): record for rank, record in shards.items()}
            for role in files:
                self._wait_for(self._path(role))
            files[manifest.TREE] = write_file(self._path(manifest.TREE), [self.part.tree_as_json()])
            if pickled := self.part.pickled:
                files[manifest.OBJECTS] = write_file(self._path(manifest.OBJECTS), [pickled])
            Manifest(self.step, files).write(self._staged)
            self.publish(self._staged)

    def _path(self, role: str) -> Path:
        return self._staged / manifest.file_name(role, self.save_id)

    def _wait_for(self, path: Path) -> None:
        """Waits for what another rank has written to show on this node."""
        if not shared_folder.appears(path, shared_folder.PATIENCE):
            raise OSError("the folder is gone, or the nodes do not share it")


def new_save_id() -> str:
    """Returns an id that no other save has, not even one of a lost node that is still running."""
    return os.urandom(4).hex()
