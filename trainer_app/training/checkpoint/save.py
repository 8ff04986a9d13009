"""Puts a checkpoint together: Lightning's own entries, and ours beside them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint

from trainer_app.data.steps import Position
from trainer_app.distributed.group import Group
from trainer_app.plan.whole_batches import whole_batches_in
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.runs import checkpoints
from trainer_app.runs.folder import RunFolder
from trainer_app.training.checkpoint import recipe_state, snapshot, stream_places
from trainer_app.training.checkpoint.best import BestScore
from trainer_app.training.checkpoint.live.capture import Capture, Capturer
from trainer_app.training.checkpoint.state import KEY, RunState
from trainer_app.training.checkpoint.store import CheckpointStore, SaveRequest
from trainer_app.training.loaders.fit import FitLoaders
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.metrics.csv_logger import CsvLogger
from trainer_app.training.step.loss_scaling import LossScaler
from trainer_app.training.strategy import RankStrategy
from trainer_app.training.user_hooks import UserHooks


@dataclass(frozen=True)
class _HeldState:
    """The state of an earlier moment, which later saves store in place of the present one."""

    capture: Capture
    validated_step: int | None


@dataclass
class Checkpointer:
    """Saves the run when it is told to. Every rank calls its methods."""

    rank: Rank
    group: Group
    trainer: pl.Trainer
    folder: RunFolder
    store: CheckpointStore
    capturer: Capturer
    user_hooks: UserHooks
    is_enabled: bool
    # What our entry is made from:
    position: Position
    loaders: FitLoaders
    metrics: MetricCollector
    csv: CsvLogger
    loss_scaler: LossScaler
    best: BestScore

    _held: _HeldState | None = field(default=None, init=False)
    _entry_being_saved: dict[str, Any] | None = field(default=None, init=False)
    _has_reserved: bool = field(default=False, init=False)

    def save(self, is_best: bool, has_ended: bool, validated_step: int | None, wait: bool) -> None:
        """Saves a checkpoint. Whatever the save hooks do, the run goes on as if none had run."""
        if not self.is_enabled:
            return
        self.rank.mark(Phase.SAVING, slow=True)
        has_save_hooks = self.user_hooks.has("on_save_checkpoint")
        present = self.capturer.capture(as_copy=has_save_hooks)
        saved = self._held or _HeldState(present, validated_step)

        state = self._run_state(saved.capture, has_ended)
        if saved.validated_step is not None:
            state.validated = saved.validated_step
        entry = state.to_entry()

        def add_our_entry(checkpoint: dict[str, Any]) -> None:
            if saved.capture.is_copy:
                state.live["overwritten"] = self.capturer.overwritten(saved.capture, checkpoint)
            checkpoint[KEY] = entry

        names = [name for name, _ in self.trainer.lightning_module.named_parameters()]
        request = SaveRequest(self.position.step, is_best, wait, names, add_our_entry)
        path = self.folder.path / "checkpoints" / checkpoints.LAST
        self._entry_being_saved = entry
        self.trainer.save_checkpoint(path, weights_only=False, storage_options=request)
        self._entry_being_saved = None
        if has_save_hooks:
            self.capturer.undo(present)

    def hold_state(self, validated_step: int | None) -> None:
        """Makes later saves resume from the present state, whatever hooks do in between."""
        if self.is_enabled and self._held is None:
            self._held = _HeldState(self.capturer.capture(as_copy=True), validated_step)

    def entry(self) -> dict[str, Any]:
        """Returns our entry for the checkpoint that is being saved, by us or by the user's code."""
        if self._entry_being_saved:
            return self._entry_being_saved
        return self._run_state(self.capturer.capture(as_copy=False), has_ended=False).to_entry()

    def _run_state(self, capture: Capture, has_ended: bool) -> RunState:
        """Gathers the ranks' states. The result is whole on rank 0 only."""
        config = self.rank.config
        strategy = cast(RankStrategy, self.trainer.strategy)
        steps = self.loaders.steps()
        live = self.capturer.collect(capture)
        by_rank = live["by_rank"] or [capture.own.copy()]
        return RunState(
            position=self.position,
            ended=has_ended,
            length=list(config.length),
            model=config.raw["model"],
            global_batch_size=steps.batch.size,
            per_device_batch_size=steps.batch.micro,
            first_global_batch_size=self.loaders.batching.first_size,
            fixed_microbatches=steps.batch.fixed,
            whole_batches=whole_batches_in(steps.batch),
            legacy_loaders=self.loaders.is_legacy,
            samples_per_epoch=steps.length,
            dataset_length=steps.dataset_length,
            logs=self.metrics.merged_state([entry["logs"] for entry in by_rank]),
            unwritten=self.csv.unwritten,
            metric_states=[entry.pop("metric_states") for entry in by_rank],
            counted=self.loss_scaler.expects_counts,
            modes=capture.modes,
            best=self.best.state(),
            best_step=self.best.step,
            live=live,
            gradient_order=strategy.parallelism.gradient_order,
            stream_places=stream_places.save(steps, self.position),
            recipe_state=recipe_state.save(steps, self.position),
        )

    def reserve_memory(self) -> None:
        """Has the store get the memory for its copy of the state, the first time it is called."""
        if self._has_reserved or not self.is_enabled:
            return
        if self.group.rank > 0 and not self.store.needs_every_rank:
            return
        self._has_reserved = True
        state_dict = self.trainer.lightning_module.state_dict(keep_vars=True)
        # Tied weights are one tensor under several names.
        weights = {id(t): t for t in state_dict.values() if isinstance(t, torch.Tensor)}
        tensors = list(weights.values())
        if self.user_hooks.has("on_save_checkpoint"):  # such a hook often drops what is frozen
            tensors = [tensor for tensor in tensors if tensor.requires_grad]
        for optimizer in self.trainer.optimizers:
            tensors += snapshot.tensors(list(optimizer.state.values()))
        self.store.reserve_memory([tensor.detach() for tensor in tensors])

    def raise_background_error(self) -> None:
        """Raises the error of a save that has failed in the background, without waiting for one."""
        self.store.finish_writing(wait=False)

    def what_is_kept(self) -> str:
        """Returns a sentence on the checkpoint that a failure leaves."""
        self.store.finish_writing()
        return self.group.broadcast(self.store.what_is_kept())


class CheckpointCallback(Checkpoint):
    """What the user's code sees of our saving, as `trainer.checkpoint_callback`. It never saves."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self.dirpath = str(checkpointer.folder.path / "checkpoints")
        self.last_model_path = f"{self.dirpath}/{checkpoints.LAST}"
        self.best_model_path = f"{self.dirpath}/{checkpoints.BEST}"

    @property
    def best_model_score(self) -> float | None:
        """The best value of checkpoint.monitor so far."""
        return self._checkpointer.best.score

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Moves a user's ModelCheckpoint out of our folder, into one of its own.

        It saves before the schedulers have stepped, so its last.ckpt must not pass for ours.
        """
        our_folder = Path(self.dirpath).resolve()
        for callback in trainer.checkpoint_callbacks:
            if not isinstance(callback, ModelCheckpoint):
                continue
            if not callback.dirpath or Path(callback.dirpath).resolve() == our_folder:
                callback.dirpath = str(our_folder / "ModelCheckpoint")

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Adds our entry, so that a run can also branch off from a user's own checkpoint."""
        checkpoint[KEY] = self._checkpointer.entry()
