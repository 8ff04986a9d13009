"""Writes predictions to shard files as they come, so that a stopped prediction can go on."""

import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.callbacks import BasePredictionWriter

from trainer_app.config import secrets
from trainer_app.data.passes import EvaluationPass
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed, Refused
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import PredictTask
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.runs import predictions
from trainer_app.runs.checkpoints import fingerprint
from trainer_app.runs.files import display_path
from trainer_app.runs.naming import digest
from trainer_app.training.evaluation_tracker import EvaluationTracker
from trainer_app.training.loaders.evaluation import EvaluationLoaders

# A shard is written when it reaches any of these.
_SHARD_BYTES = 64 * 2**20
_SHARD_SAMPLES = 100_000
_SHARD_SECONDS = 30.0


class _Shard:
    """The predictions that have not been written yet."""

    def __init__(self) -> None:
        self.batches: list[dict[str, Any]] = []
        self.indices: list[int] = []
        self._bytes = 0
        self._began = time.monotonic()

    def add(self, indices: list[int], output: Any) -> None:
        output = apply_to_collection(output, torch.Tensor, self._to_host, allow_frozen=True)
        self.batches.append({"indices": indices, "output": output})
        self.indices += indices

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        self._bytes += tensor.numel() * tensor.element_size()
        return tensor.detach().to("cpu", copy=True)

    def is_full(self) -> bool:
        is_old = time.monotonic() - self._began > _SHARD_SECONDS
        return is_old or self._bytes >= _SHARD_BYTES or len(self.indices) >= _SHARD_SAMPLES


class PredictionWriter(pl.Callback):
    """Writes this rank's shards. After its `setup`, a rank needs no other."""

    def __init__(
        self,
        rank: Rank,
        group: Group,
        task: PredictTask,
        loaders: EvaluationLoaders,
        tracker: EvaluationTracker,
    ) -> None:
        self._rank = rank
        self._group = group
        self._checkpoint = Path(task.checkpoint)
        self._folder = Path(task.shard_folder)
        self._loaders = loaders
        self._tracker = tracker
        self._shard = _Shard()
        self._origin: dict[str, Any] = {}
        self.already_done = 0  # samples, by earlier starts

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Has the loader leave out the samples that some node already has a prediction for."""
        passes = self._loaders.passes()
        if len(passes) != 1:
            raise Refused(f"predict_dataloader() returns {len(passes)} loaders.\nReturn one.")
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(callback, BasePredictionWriter) for callback in callbacks):
            passes[0].record_batch_indices()
        self._origin = self._group.broadcast(self._describe_origin(passes[0]))

        on_this_node = []
        if self._rank.place.local_rank == 0:
            on_this_node = predictions.done(self._folder, self._origin)
        by_rank = self._group.all_gather(on_this_node)
        spans = sorted({(start, stop) for done in by_rank for start, stop in done})
        passes[0].done = [list(span) for span in spans]
        self.already_done = sum(stop - start for start, stop in spans)

    def _describe_origin(self, data_pass: EvaluationPass) -> dict[str, Any]:
        """Returns what the predictions depend on. Shards of another origin are not continued."""
        data = self._rank.config.data
        origin: dict[str, Any] = {
            "checkpoint": fingerprint(self._checkpoint),
            "data": digest(repr(secrets.mask(data.predict_dataset or data.module))),
            "samples": data_pass.total,
            "ranks": None,
        }
        if data_pass.unit != "sample":
            origin["unit"] = data_pass.unit
        if data_pass.is_sharded:
            origin["ranks"] = self._group.world_size
        return origin

    def on_predict_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Keeps the batch's predictions, and stops here if a signal has come."""
        if self._tracker.positions:
            self._shard.add(list(self._tracker.positions), outputs)
        signal = self._rank.heartbeat.signal
        if signal or self._shard.is_full():
            self._write()
        if signal:
            raise Ended(Outcome("stopped", signal=signal))

    def on_predict_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Writes the last shard."""
        self._write()
        self._rank.mark(Phase.ENDING, slow=True)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        """Writes what has been predicted before the failure."""
        self._write()

    def _write(self) -> None:
        shard = self._shard
        self._shard = _Shard()
        if not shard.batches:
            return
        try:
            predictions.write(
                self._folder,
                shard.indices,
                self._origin,
                lambda file: torch.save(shard.batches, file),
            )
        except (OSError, RuntimeError) as error:
            raise Failed(
                f"cannot write to {display_path(self._folder)}: {error}.\n"
                "Free some space, and run the same command."
            ) from None
