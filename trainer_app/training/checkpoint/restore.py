"""Puts a saved run's state back, so that it goes on as if it had never stopped.

There is one rule. The start runs first, with all of its hooks, since they may make things that no
checkpoint holds. Then the whole saved state is loaded over whatever they did, as the last thing
before the first step.
"""

from dataclasses import dataclass
from typing import Any, cast

import pytorch_lightning as pl

from trainer_app.compat.lightning_loop import FitHooks, counters_at
from trainer_app.compat.lightning_patches import load_checkpoint_again
from trainer_app.config.schema import Config
from trainer_app.distributed.group import Group
from trainer_app.plan.whole_batches import whole_batches_in
from trainer_app.runs import changes
from trainer_app.training.checkpoint import modes, recipe_state, stream_places
from trainer_app.training.checkpoint.live import optimizers, weights
from trainer_app.training.checkpoint.live.load import LiveLoader
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.checkpoint.saved_run import SavedRun
from trainer_app.training.checkpoint.state import RunState
from trainer_app.training.loaders.fit import FitLoaders
from trainer_app.training.seeding import Seeder
from trainer_app.training.strategy import RankStrategy

_MOST_NOTES = 8
_SPLITS = ("train", "val")
_STOCK_NOTE = (
    "this is a stock Lightning checkpoint: weights, optimizer, schedulers and step continue.\n"
    "It holds no sample order, random state or global batch, so those cannot be exact, "
    "and an unfinished epoch starts again."
)


@dataclass
class Restorer:
    """Call `prepare` before `trainer.fit`, and `restore` after `on_train_start`."""

    saved: SavedRun
    config: Config
    group: Group
    trainer: pl.Trainer
    module: pl.LightningModule
    hooks: FitHooks
    loaders: FitLoaders
    live_state: LiveState
    live_loader: LiveLoader
    seeder: Seeder

    def prepare(self) -> None:
        """Has the start build the loaders and DDP's buckets as the run's first start built them."""
        strategy = cast(RankStrategy, self.trainer.strategy)
        strategy.parallelism.gradient_order = self.saved.gradient_order
        moments = self._saved_moments()
        first = {
            split: moments[f"first {split}"] for split in _SPLITS if f"first {split}" in moments
        }
        self._replay(first)

    def restore(self) -> list[str]:
        """Loads the whole state. Returns notes for the plan, on what could not be exact."""
        saved = self.saved
        state = saved.state
        if state is None:  # Lightning has loaded all that there is
            saved.position.samples = self.loaders.steps().samples_in(saved.position.step)
            saved.release()
            return [_STOCK_NOTE]
        module = self.trainer.lightning_module
        moments = self._saved_moments()
        new_schedules = optimizers.Schedules(self.trainer)

        # First repeat what made the loaders and other objects. That code may read the attributes.
        self.live_loader.load_attributes_and_metrics(saved, state)
        self._rebuild_loaders(moments)
        stream_places.restore(saved, self.loaders.steps())
        self._repeat_epoch_start_hooks()

        # Then load everything, over what that code has done.
        not_restored = self.live_loader.load_optimizers(self._load_all_but_optimizers(), saved)
        not_restored += self.live_loader.load_attributes_and_metrics(saved, state)
        self.live_state.continue_from(saved.live)
        if saved.same_run:
            modes.load(module, state.modes)
        self._redraw_order(moments)

        if saved.is_other_model or not saved.has_same_length:
            new_schedules.replay(self.trainer, saved.is_other_model)
        elif saved.live:
            self.trainer.should_stop = saved.live["should_stop"]
        if saved.same_run:  # Only the open iterator tells the epoch's length.
            self._reopen_iterator(moments)
        not_restored = stream_places.without_reopened(not_restored, self.loaders.steps())
        notes = _describe(not_restored) + self._check_data(state)
        recipe_state.restore(state.recipe_state, self.loaders.steps(), saved.position)
        if not saved.same_run:  # The check may have moved the position.
            self._reopen_iterator(moments)
        notes += stream_places.notes(self.loaders.steps())
        saved.release()
        self._replay({})
        return notes

    def _load_all_but_optimizers(self) -> dict[str, Any]:
        """Runs the load hooks and loads the weights. Returns the entries that are left."""
        checkpoint = self.saved.for_second_load(self.module)

        def load_weights() -> None:
            self._load_weights(checkpoint)
            self.saved.for_hooks.spread_weights_for_callbacks(checkpoint, self.module)

        with self.saved.file.copying_in_pieces():
            load_checkpoint_again(self.trainer, checkpoint, load_weights)
            if self.saved.live.get("overwritten"):  # a callback's hook may have swapped the weights
                self._load_weights(checkpoint)
        return {key: checkpoint.get(key, []) for key in ("optimizer_states", "lr_schedulers")}

    def _load_weights(self, checkpoint: dict[str, Any]) -> None:
        module = self.trainer.lightning_module
        if not self.saved.live:
            self.trainer.strategy.load_model_state_dict(checkpoint, module.strict_loading)
            return
        may_lack = None
        if module.strict_loading:
            may_lack = set(self.saved.live.get("overwritten", {}).get("dropped", []))
        try:
            weights.load_all(module, self.saved.live_weights(checkpoint), may_lack)
        except RuntimeError as error:
            raise weights.of_another_model(error) from None

    def _replay(self, moments: dict[str, Any]) -> None:
        self.live_state.moments.replay(moments, self.saved.for_hooks.spreader(self.module))

    def _saved_moments(self) -> dict[str, Any]:
        """Returns when the loaders were built. Where that is not saved, it is worked out."""
        saved = self.saved
        if saved.state is None:
            return {}
        if saved.live and saved.has_same_data:
            return saved.live["moments"]
        reload_every = self.config.trainer.extra.get("reload_dataloaders_every_n_epochs")
        if not saved.same_run and not reload_every:
            return {}
        epoch = 0
        if reload_every:
            epoch = saved.last_epoch - saved.last_epoch % reload_every
        moment = {"epoch": epoch, "step": saved.position.step, "attributes": {}, "weights": None}
        return {"first train": moment, "train": moment}

    def _rebuild_loaders(self, moments: dict[str, Any]) -> None:
        """Builds the loaders that were in use, if the run had reloaded its first ones."""
        if "train" not in moments or moments["train"]["epoch"] == moments["first train"]["epoch"]:
            return
        in_use = {split: moments[split] for split in _SPLITS if split in moments}
        self._replay(in_use)
        self.loaders.reload(self.trainer)
        if "val" in moments and self.trainer.enable_validation:
            self.loaders.validation.passes()
        self._replay({})

    def _repeat_epoch_start_hooks(self) -> None:
        """Runs them for an unfinished epoch, and for each that made an object still in use."""
        position = self.saved.position
        epochs = set(self.saved.live.get("made_in", {}).values())
        if position.index > 0:
            epochs.add(position.epoch)
        this_epochs_start = {"step": position.step - position.index, "groups": []}

        for epoch in sorted(epochs):
            start = self.saved.live.get("epoch_starts", {}).get(epoch, this_epochs_start)
            for optimizer, names in zip(self.trainer.optimizers, start["groups"], strict=False):
                optimizers.regroup(optimizer, self.trainer.lightning_module, names)
            self.seeder.seed("epoch", epoch)
            with (
                counters_at(self.trainer, epoch, start["step"]),
                self.live_state.watching_epoch_start(),
            ):
                self.hooks.call("on_train_epoch_start")

    def _redraw_order(self, moments: dict[str, Any]) -> None:
        """Has the sampler draw the last epoch's order again, with the state that it had then."""
        if "train order" in moments:
            self._replay({"train order": moments["train order"]})
            self.loaders.steps().redraw(self.saved.last_epoch)

    def _reopen_iterator(self, moments: dict[str, Any]) -> None:
        """Runs the loader's own `__iter__` up to the position, from the state that it began in."""
        position = self.saved.position
        steps = self.loaders.steps()
        if "train iterator" in moments and position.index > 0:
            self._replay({"train iterator": moments["train iterator"]})
            steps.open(position)
        elif steps.reader and position.index > 0:
            steps.open(position)

    def _check_data(self, state: RunState) -> list[str]:
        """Refuses to continue a run on other data. A branch starts its unfinished epoch again."""
        position = self.saved.position
        changed = self._changes_in_data(state)
        if changed and self.saved.same_run:
            raise changes.refusal(changed, self.saved.path.rsplit("/checkpoints/", 1)[0])
        if changed and position.index > 0:
            position.index = 0
            position.taken = []
            return [f"{' and '.join(changed)} changed, so the unfinished epoch starts again"]
        if not changed and position.taken and len(position.taken) != self.group.world_size:
            return [
                "the iterable shards itself and the ranks changed: "
                "samples of this epoch may repeat or be missed"
            ]
        return []

    def _changes_in_data(self, state: RunState) -> dict[str, tuple[Any, Any]]:
        """Returns the saved and the present value of each thing that differs, by its name."""
        steps = self.loaders.steps()
        changed: dict[str, tuple[Any, Any]] = {}
        whole_batches = whole_batches_in(steps.batch)
        if (state.whole_batches is None) != (whole_batches is None):
            return {"data.rebatch": (state.whole_batches is None, whole_batches is None)}
        if state.global_batch_size != steps.batch.size:
            changed["data.global_batch_size"] = (state.global_batch_size, steps.batch.size)
        if state.whole_batches != whole_batches:
            changed["data.microbatches_per_step"] = (state.whole_batches, whole_batches)
        elif self.saved.same_run and state.fixed_microbatches not in (None, steps.batch.fixed):
            now = steps.batch.fixed or "auto"
            changed["data.microbatches_per_step"] = (state.fixed_microbatches, now)

        saved_length = state.samples_per_epoch
        length = steps.length
        if steps.dataset_length is not None:  # a hook may have resized it since the epoch began
            saved_length = state.dataset_length or saved_length
            length = steps.dataset_length
        reloads = self.config.trainer.extra.get("reload_dataloaders_every_n_epochs")
        may_differ = (reloads or steps.length_may_vary) and self.saved.position.index == 0
        is_known = saved_length is not None and length is not None
        if is_known and saved_length != length and not may_differ:
            changed[f"the length of {steps.key}"] = (saved_length, length)
        return changed | recipe_state.changes(state.recipe_state, steps, self.saved.position)


def _describe(not_restored: list[str]) -> list[str]:
    """Returns one note that lists what could not be put back, or none."""
    if not not_restored:
        return []
    lines = ["not restored:", *not_restored[:_MOST_NOTES]]
    if len(not_restored) > _MOST_NOTES:
        lines.append(f"and {len(not_restored) - _MOST_NOTES} more")
    advice = "If training depends on it, keep it with on_save_checkpoint and on_load_checkpoint."
    return ["\n  ".join(lines) + f"\n{advice}"]
