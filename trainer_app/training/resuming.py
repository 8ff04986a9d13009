"""Continues from a checkpoint: one of ours, or one of stock Lightning.

There is one rule. The start runs first, with all of its hooks, since they may make things that no checkpoint holds.
Then the whole saved state is loaded over whatever they did, as the last thing before the first step.
"""

import copy
from typing import Any

import pytorch_lightning as pl

from trainer_app.data.steps import IndexedStepSource, Position
from trainer_app.errors import Refused
from trainer_app.runs import changes
from trainer_app.training import private, reading, states
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.live import optimizers, weights
from trainer_app.training.checkpoint.live.attributes import Entries
from trainer_app.training.checkpoint.live.owners import DATA_ROOTS
from trainer_app.training.checkpoint.live.restore import Restorer
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.session import Session

_LARGE = ("state_dict", "optimizer_states", reading.OURS)
_MOST_NOTES = 8


class Resuming:
    """With `same_run`, the checkpoint is the folder's own. Without, the run branches off and anything may change."""

    def __init__(
        self, session: Session, live: LiveState, path: str, same_run: bool, trusted: bool
    ) -> None:
        self.session, self.live, self.same_run, self.path = session, live, same_run, path
        self._restorer = Restorer(live)
        trust = trusted or session.config.trust_checkpoint
        checkpoint = reading.read_lightning(path, trust, session.group, training=True)
        loops = checkpoint.pop("loops", {}).get(
            "fit_loop", {}
        )  # the position sets every counter instead
        self.state: dict[str, Any] = checkpoint.get(reading.OURS, {})
        self.notes: list[str] = []
        self.other_model = not same_run and self.state.get("model") != session.config.raw["model"]
        # Checkpoints of the first release have no live state, and that of another model is of no use.
        self._saved: dict[str, Any] = {} if self.other_model else self.state.get("live", {})
        self._overwritten: dict[str, Any] = self._saved.get("overwritten", {})
        checkpoint |= self.state.get("live", {}).get("overwritten", {}).get("entries", {})
        session.strategy.checkpoint = checkpoint
        # Such a checkpoint holds the state from before the run's closing validation and end hooks.
        self.can_end_again = self.had_ended and bool(self._saved)
        if not self.state:
            session.loaders.position = self._stock_position(checkpoint, loops)
            return
        session.loaders.position = Position(**self.state["position"])
        session.loaders.saved_size = self.state["global_batch_size"]
        session.strategy.counted = self.state.get("counted", True)
        session.strategy.defers_optimizers = True
        if self._saved:
            session.strategy.load_weights = self._load_what_fits
        # Hooks may keep and alter what they are given, so the second load gets its own copy.
        self._again = {
            key: snapshot.rebuilt(value, lambda tensor: tensor)
            if key in _LARGE
            else copy.deepcopy(value)
            for key, value in checkpoint.items()
        }
        self._moments = self._saved_moments()
        live.moments.to_replay = {
            split: self._moments[f"first {split}"] for split in self._splits("first ")
        }

    def _stock_position(self, checkpoint: dict[str, Any], loops: dict[str, Any]) -> Position:
        self.notes.append(
            "this is a stock Lightning checkpoint: weights, optimizer, schedulers and step continue.\n"
            "It holds no sample order, random state or global batch, so those cannot be exact, "
            "and an unfinished epoch starts again."
        )
        ended = loops.get("epoch_loop.batch_progress", {}).get("is_last_batch", False)
        begun = (
            loops.get("epoch_progress", {})
            .get("current", {})
            .get("started", checkpoint.get("epoch", 0) + 1)
        )
        return Position(step=checkpoint["global_step"], epoch=begun if ended else max(0, begun - 1))

    @property
    def last_epoch(self) -> int:
        """The epoch of the last step that was taken."""
        at = self.session.loaders.position
        return at.epoch if at.index else max(0, at.epoch - 1)

    @property
    def _same_data(self) -> bool:
        return (
            self.same_run
            or self._saved.get("config", {}).get("data") == self.session.config.raw["data"]
        )

    def _saved_moments(self) -> dict[str, Any]:
        """When the loaders were built. Where the checkpoint does not say, the epoch follows from the reloading."""
        if self._saved and self._same_data:
            return dict(self._saved["moments"])
        every = self.session.config.trainer.extra.get("reload_dataloaders_every_n_epochs")
        epoch = self.last_epoch - self.last_epoch % every if every else 0
        moment: dict[str, Any] = {
            "epoch": epoch,
            "step": self.session.loaders.position.step,
            "attributes": {},
            "weights": None,
        }
        return {"first train": moment, "train": moment} if self.same_run or every else {}

    def _splits(self, prefix: str = "") -> list[str]:
        return [split for split in ("train", "val") if prefix + split in self._moments]

    @property
    def had_ended(self) -> bool:
        """Whether the run had taken its last step, though its end hooks may not have run."""
        same_length = self.state.get("length") == list(self.session.config.length)
        return self.same_run and self.state.get("ended", False) and same_length

    def result_at_end(self) -> dict[str, Any]:
        """For a checkpoint that leaves nothing to train."""
        at = self.session.loaders.position
        if not self.same_run:
            raise Refused(
                f"ckpt_path={self.path} is at step {at.step} in epoch {at.epoch}, which is this run's whole length.\n"
                "Raise trainer.max_steps or trainer.max_epochs, or start from its weights with init_from."
            )
        return {
            "step": at.step,
            "samples": at.samples,
            "metrics": self.state.get("logs", {}).get("latest", {}),
        }

    def restore(self, trainer: pl.Trainer) -> None:
        """Call it once, after `on_train_start`."""
        session, at = self.session, self.session.loaders.position
        if not self.state:
            at.samples = at.step * session.loaders.steps().batch.size
            return
        schedules = optimizers.Schedules(trainer)
        self._load_attributes_and_logs()  # the loaders and the hooks below may read them
        self._rebuild_loaders(trainer)
        self._run_epoch_starts(trainer)

        checkpoint, self._again = self._again, {}
        if self._saved:
            session.strategy.load_weights = self._load_all
        private.load_again(trainer, checkpoint)
        session.strategy.load_weights = None
        if self._overwritten:  # a callback's load hook may have put other weights in place since
            self._load_all(checkpoint)
        notes = self._restorer.load_optimizers(checkpoint, self._saved)
        self._explain(notes + self._load_attributes_and_logs())
        self.live.trained.update(self._saved.get("trained", []))
        if self.same_run:
            states.load_modes(session.module, self.state["modes"])
        self._redraw_order()

        if self.other_model or self.state["length"] != list(session.config.length):
            schedules.run_up(trainer, self.other_model)
        elif self._saved:
            trainer.should_stop = self._saved["should_stop"]
        self._check_data()
        self._saved, self._overwritten, self._moments = (
            {},
            {},
            {},
        )  # they may hold copies of the weights
        self.state.pop("live", None)
        self.live.moments.to_replay = {}

    def _live_weights(self, checkpoint: dict[str, Any]) -> weights.Weights:
        """The checkpoint's state dict, with the live weights wherever a hook had put something else."""
        state: weights.Weights = copy.copy(checkpoint.get("state_dict", {}))
        for name in self._overwritten.get("foreign", []):
            state.pop(name, None)
        state.update(self._overwritten.get("weights", {}))
        return state

    def _load_what_fits(self, checkpoint: Any) -> None:
        weights.load_what_fits(self.session.module, self._live_weights(checkpoint))

    def _load_all(self, checkpoint: Any) -> None:
        module = self.session.module
        may_lack = set(self._overwritten.get("dropped", [])) if module.strict_loading else None
        weights.load_all(module, self._live_weights(checkpoint), may_lack)

    def _load_attributes_and_logs(self) -> list[str]:
        """Returns a note on each thing that could not be put back."""
        unmerged = self._restorer.load_metrics_and_logs(
            self.state
        )  # first, since it resets the metrics' attributes
        notes = []
        if self._saved:
            by_rank = self._saved["by_rank"]
            same_ranks = len(by_rank) == self.session.group.world_size
            same_length = self.state["length"] == list(self.session.config.length)
            entries: Entries = self._restorer.own_attributes(self._saved)
            if not self._same_data:
                entries = {
                    name: entry
                    for name, entry in entries.items()
                    if not name.startswith(DATA_ROOTS)
                }
            notes = self.live.attributes.restore(entries, same_setting=same_ranks and same_length)
            if not same_ranks:
                names = dict.fromkeys(name for own in by_rank for name in own["attributes"])
                notes += [
                    f"{name} differed between the ranks, whose number has changed" for name in names
                ]
        return notes + [f"the metric {name} cannot be merged onto fewer ranks" for name in unmerged]

    def _explain(self, notes: list[str]) -> None:
        if notes:
            more = [f"and {len(notes) - _MOST_NOTES} more"] if len(notes) > _MOST_NOTES else []
            advice = (
                "If training depends on it, keep it with on_save_checkpoint and on_load_checkpoint."
            )
            self.notes.append(
                "\n  ".join(["not restored:", *notes[:_MOST_NOTES], *more]) + f"\n{advice}"
            )

    def _rebuild_loaders(self, trainer: pl.Trainer) -> None:
        """The start had the run's first loaders. If they were reloaded since, this builds those that were in use."""
        moments, loaders = self._moments, self.session.loaders
        if "train" not in moments or moments["train"]["epoch"] == moments["first train"]["epoch"]:
            return
        loaders.forget()
        self.live.moments.to_replay = {split: moments[split] for split in self._splits()}
        private.use_new_loaders(trainer)
        if "val" in moments and trainer.enable_validation:
            loaders.passes("val")
        self.live.moments.to_replay = {}

    def _run_epoch_starts(self, trainer: pl.Trainer) -> None:
        """Runs `on_train_epoch_start` again for an unfinished epoch, and for each that made an object still in use."""
        at, starts = self.session.loaders.position, self._saved.get("epoch_starts", {})
        epochs = set(self._saved.get("made_in", {}).values())
        if at.index:
            epochs.add(at.epoch)
        for epoch in sorted(epochs):
            before = starts.get(epoch, {"step": at.step - at.index, "groups": []})
            for optimizer, names in zip(trainer.optimizers, before["groups"], strict=False):
                optimizers.regroup(optimizer, self.session.module, names)
            self.session.strategy.seed("epoch", epoch)
            with (
                private.counters_at(trainer, epoch, before["step"]),
                self.live.watching_epoch_start(),
            ):
                private.run_epoch_start_hooks(trainer)
        self.live.made_in |= self._saved.get("made_in", {})
        self.live.epoch_starts |= starts

    def _redraw_order(self) -> None:
        """A sampler has drawn once for the start. What counts is its draw for the last epoch, with its state then."""
        steps = self.session.loaders.steps()
        if "train order" in self._moments and isinstance(steps, IndexedStepSource):
            self.live.moments.to_replay = {"train order": self._moments["train order"]}
            steps.redraw(self.last_epoch)

    def _check_data(self) -> None:
        steps, at, state = self.session.loaders.steps(), self.session.loaders.position, self.state
        pairs: dict[str, tuple[Any, Any]] = {
            "data.global_batch_size": (state["global_batch_size"], steps.batch.size)
        }
        varies = (
            self.session.config.trainer.extra.get("reload_dataloaders_every_n_epochs")
            or steps.source.batched
        )
        lengths = state["samples_per_epoch"], steps.length
        if (
            isinstance(steps, IndexedStepSource) and steps.source.sampler is None
        ):  # a hook may have resized it
            lengths = state.get("dataset_length") or lengths[0], len(steps.dataset)
        if not (varies and at.index == 0) and None not in lengths:
            pairs[f"the length of {steps.source.key}"] = lengths
        if changed := {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}:
            if self.same_run:
                raise changes.refusal(changed, self.path.rsplit("/checkpoints/", 1)[0])
            if at.index:
                self.notes.append(
                    f"{' and '.join(changed)} changed, so the unfinished epoch starts again"
                )
                at.index, at.taken = 0, []
        elif at.taken and len(at.taken) != self.session.group.world_size:
            self.notes.append(
                "the iterable shards itself and the ranks changed: samples of this epoch may repeat or be missed"
            )
