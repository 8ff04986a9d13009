"""Writes checkpoints on rank 0: a large one in the background, and never more than one at a time."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from trainer_app.control.rank import Rank
from trainer_app.errors import Failed
from trainer_app.runs import checkpoints
from trainer_app.training import snapshot

_LARGE = 32 * 2**20  # below this, waiting costs less than a checkpoint lost to a kill


def _is_large(state: list[torch.Tensor]) -> bool:
    return sum(tensor.numel() * tensor.element_size() for tensor in state) >= _LARGE


@dataclass(frozen=True)
class Request:
    """The `storage_options` of our own saves."""

    step: int
    best: bool
    wait: bool
    parameters: list[str]


class Writer(TorchCheckpointIO):
    def __init__(self, rank: Rank, folder: Path) -> None:
        super().__init__()
        self.rank, self.folder = rank, folder
        self._copier = snapshot.Copier()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._first = True

    def reserve(self, state: list[torch.Tensor]) -> None:
        """Gets the memory for the first copy in the background."""
        if self._first and not self._writing and _is_large(state):
            self._writing = self._thread.submit(self._copier.reserve, state)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        left_out = snapshot.simplify(checkpoint)
        if not isinstance(request := storage_options, Request):  # the user's own ModelCheckpoint
            return super().save_checkpoint(checkpoint, path, storage_options)
        if left_out and self._first:
            self.rank.warn(
                f"checkpoints leave out the hyperparameters that are not plain data: {', '.join(left_out)}.\n"
                "Resuming does not need them. Pass them to load_from_checkpoint."
            )
        self.finish()
        self.rank.pulse.writing = True
        if request.wait or not _is_large(snapshot.tensors(checkpoint)):
            if self.rank.place.gpu is not None:
                return self._write(self._copier.copy(checkpoint), request)
            self._copier = snapshot.Copier()  # what it has reserved is not needed
            return self._write(snapshot.rebuilt(checkpoint, lambda tensor: tensor), request)
        self._writing = self._thread.submit(self._write, self._copier.copy(checkpoint), request)
        return None

    def _write(self, checkpoint: dict[str, Any], request: Request) -> None:
        try:
            weights = checkpoint["state_dict"]
            for name in request.parameters:
                if (
                    name in weights
                    and weights[name].numel()
                    and weights[name].sum().isnan()
                    and weights[name].isnan().any()
                ):
                    raise Failed(
                        f"the weights hold NaN after step {request.step} ({name}): a gradient was not finite.\n"
                        "The last checkpoint is untouched. Find the operation with debug=anomaly."
                    )
            keep = self.rank.config.checkpoint.keep
            checkpoints.commit(
                self.folder, request.step, lambda f: torch.save(checkpoint, f), best=request.best, keep=keep
            )
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__ or error  # torch.save wraps it
            raise Failed(
                f"cannot save the checkpoint of step {request.step} in {self.folder}: "
                f"{getattr(cause, 'strerror', cause)}.\n"
                "Any earlier checkpoint is whole. Free some space or make the folder writable, and start again."
            ) from None
        finally:
            self.rank.pulse.writing = False
        if self._first:
            self._first = False
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(self.folder / "last.ckpt"):
                self.rank.warn(
                    f"the checkpoint holds Python objects ({', '.join(unsafe)}).\nResuming needs trust_checkpoint=true."
                )

    def finish(self, wait: bool = True) -> None:
        """Raises what the write in the background raised."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()
