"""A checkpoint that a run is about to go on from: one of ours, or one of stock Lightning."""

import copy
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer

from trainer_app.config.added_keys import is_same_model
from trainer_app.config.schema import Config
from trainer_app.data.steps import Position
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.protocol.messages import TrainResult, TrainTask
from trainer_app.training.checkpoint.for_hooks import CheckpointForHooks
from trainer_app.training.checkpoint.live import optimizers, weights
from trainer_app.training.checkpoint.mapped import MappedFile
from trainer_app.training.checkpoint.read import read_checkpoint
from trainer_app.training.checkpoint.state import KEY, LiveEntry, RunState
from trainer_app.training.loaders.batching import SavedBatching
from trainer_app.training.parallel.gradient_order import GradientOrder
from trainer_app.training.strategy import PreloadedCheckpoint

# The parts of the live state that may be as large as the model.
_MAY_BE_SPREAD = ("attributes", "moments", "inner_optimizers", "gradients")


class SavedRun:
    """Reads the task's checkpoint, and says where the run stands. `restore.py` loads it."""

    def __init__(self, task: TrainTask, config: Config, group: Group) -> None:
        assert task.checkpoint is not None
        self.path = task.checkpoint
        self.same_run = task.same_run  # without, the run branches off and anything may change
        self._config = config

        trust = task.trusted or config.trust_checkpoint
        self.is_trusted = trust
        self.file = MappedFile()
        checkpoint = read_checkpoint(self.path, trust, group, for_training=True, mapped=self.file)
        self.for_hooks = CheckpointForHooks(checkpoint, self.file, config.trainer.shards)
        self._copy_our_entry_out(checkpoint)
        # Lightning would restore its counters from this. The position sets them instead.
        fit_loop = checkpoint.pop("loops", {}).get("fit_loop", {})
        self.state = RunState.of(checkpoint)  # None for a checkpoint of stock Lightning
        self.live = LiveEntry()  # empty too in the first release's, and for another model
        self.is_other_model = False
        if self.state is None:
            self.position = _position_in_stock_checkpoint(checkpoint, fit_loop)
        else:
            self.position = self.state.position
            has_same_model = is_same_model(self.state.model, config.raw["model"])
            self.is_other_model = not self.same_run and not has_same_model
            checkpoint |= self.state.live.get("overwritten", {}).get("entries", {})
            if not self.is_other_model:
                self.live = self.state.live
        # Such a checkpoint holds the state from before the last validation and the end hooks.
        self.must_repeat_end = self._had_ended() and bool(self.live)

    def _copy_our_entry_out(self, checkpoint: dict[str, Any]) -> None:
        """Leaves in the file only that part of our entry which stands in for Lightning's.

        A sharded run also leaves there all of which a rank may need only its own rows.
        """
        if KEY not in checkpoint:
            return
        live = checkpoint[KEY].get("live", {})
        left = [live.get("overwritten")]
        if self._config.trainer.shards:
            for entry in live, *live.get("by_rank", []):
                left += [entry.get(key) for key in _MAY_BE_SPREAD]
        checkpoint[KEY] = self.file.deepcopy(checkpoint[KEY], but=left)

    @property
    def last_epoch(self) -> int:
        """The epoch of the last step that was taken."""
        if self.position.index > 0:
            return self.position.epoch
        return max(0, self.position.epoch - 1)

    @property
    def validated_step(self) -> int | None:
        """The step that was last validated. It matters only where the run's end is repeated."""
        if self.state and self.must_repeat_end:
            return self.state.validated
        return None

    @property
    def batching(self) -> SavedBatching:
        """How the run made its steps."""
        state = self.state
        if state is None:
            return SavedBatching()
        rebatch = None
        if self.same_run:
            rebatch = state.whole_batches is None
        size = state.first_global_batch_size or state.global_batch_size
        return SavedBatching(size, state.whole_batches, rebatch)

    @property
    def has_legacy_loaders(self) -> bool:
        """Whether the run goes on with the loaders of the release that began it."""
        return self.state is not None and self.same_run and self.state.legacy_loaders

    @property
    def gradient_order(self) -> GradientOrder:
        """The order that DDP's buckets had. A branch finds its own where none was saved."""
        if self.state is None or self.is_other_model:
            return []
        if self.same_run:
            return self.state.gradient_order
        return self.state.gradient_order or []

    @property
    def has_same_length(self) -> bool:
        """Whether the limits on steps and epochs are those that the checkpoint was saved under."""
        return self.state is not None and self.state.length == list(self._config.length)

    @property
    def has_same_data(self) -> bool:
        """Whether the config's `data` is that of the saved run."""
        return self.same_run or self.live.get("config", {}).get("data") == self._config.raw["data"]

    def _had_ended(self) -> bool:
        return (
            self.state is not None and self.same_run and self.state.ended and self.has_same_length
        )

    def has_nothing_left(self, is_at_limit: bool) -> bool:
        """Returns whether neither a step nor an end hook is left to run."""
        return not self.must_repeat_end and (is_at_limit or self._had_ended())

    def result(self) -> TrainResult:
        """Returns the result of a run that has nothing left. Refuses to branch off from one."""
        position = self.position
        if not self.same_run:
            raise Refused(
                f"ckpt_path={self.path} is at step {position.step} in epoch {position.epoch}, "
                "which is this run's whole length.\n"
                "Raise trainer.max_steps or trainer.max_epochs, "
                "or start from its weights with init_from."
            )
        metrics = {}
        if self.state:
            metrics = self.state.logs.get("latest", {})
        return TrainResult(position.step, position.samples, metrics)

    def for_first_load(self, module: pl.LightningModule) -> PreloadedCheckpoint:
        """Returns what Lightning loads before the start hooks.

        Of our own checkpoints that is only what those hooks may need to see. They may yet add
        weights and parameter groups, so all of it is loaded after them, from `for_second_load`.
        """
        checkpoint = self.for_hooks.copy()
        is_only_load = self.state is None

        def load_weights(loaded: dict[str, Any]) -> None:
            if is_only_load:
                self.for_hooks.load_again_if_spread(loaded, module)
                self.for_hooks.release()
            self.for_hooks.spread(loaded, module)
            with self.file.copying_in_pieces():
                if self.live:
                    weights.load_what_fits(module, self.live_weights(loaded))
                else:
                    module.load_state_dict(loaded["state_dict"], strict=module.strict_loading)
            self.for_hooks.spread_weights_for_callbacks(loaded, module)

        def take_states_out(loaded: dict[str, Any]) -> None:
            pairs = zip(module.trainer.optimizers, loaded["optimizer_states"], strict=False)
            loaded["optimizer_states"] = [self.state_for(*pair, module) for pair in pairs]

        if is_only_load:
            return PreloadedCheckpoint(checkpoint, load_weights, prepare_optimizers=take_states_out)
        return PreloadedCheckpoint(checkpoint, load_weights, skips_optimizers=True)

    def for_second_load(self, module: pl.LightningModule) -> dict[str, Any]:
        """Hands over the checkpoint, as no hook has seen it."""
        checkpoint = self.for_hooks.copy()
        self.for_hooks.release()
        self.for_hooks.spread(checkpoint, module)
        return checkpoint

    def state_for(
        self, optimizer: Optimizer, state: dict[str, Any], module: pl.LightningModule
    ) -> dict[str, Any]:
        """Takes an optimizer's state dict out of the file."""
        spreader = self.for_hooks.spreader(module)
        if spreader and spreader.is_sharded:
            return spreader.optimizer_state(state, optimizer)
        copied: dict[str, Any] = self.file.copy_out(state, optimizers.device_of_state(optimizer))
        return copied

    def live_weights(self, checkpoint: Mapping[str, Any]) -> weights.Weights:
        """Returns the state dict, with the live weights wherever a save hook had put others."""
        overwritten = self.live.get("overwritten", {})
        state_dict: weights.Weights = copy.copy(checkpoint.get("state_dict", {}))
        for name in overwritten.get("foreign", []):
            state_dict.pop(name, None)
        state_dict.update(overwritten.get("weights", {}))
        return state_dict

    def release(self) -> None:
        """Lets go of the live state and of the file once they are restored."""
        self.live = LiveEntry()
        if self.state:
            self.state.live = LiveEntry()
            self.state.stream_places = None
        self.file.close()


def _position_in_stock_checkpoint(checkpoint: dict[str, Any], fit_loop: dict[str, Any]) -> Position:
    """Returns the checkpoint's step, at the start of the next epoch or of an unfinished one."""
    epoch_progress = fit_loop.get("epoch_progress", {}).get("current", {})
    epochs_begun = epoch_progress.get("started", checkpoint.get("epoch", 0) + 1)
    batch_progress = fit_loop.get("epoch_loop.batch_progress", {})
    if batch_progress.get("is_last_batch", False):
        return Position(step=checkpoint["global_step"], epoch=epochs_begun)
    return Position(step=checkpoint["global_step"], epoch=max(0, epochs_begun - 1))
