"""Continues from a checkpoint: one of ours, or one of stock Lightning."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.data.steps import Position
from trainer_app.errors import Refused
from trainer_app.runs import changes
from trainer_app.training import reading, states
from trainer_app.training.saving import Saving
from trainer_app.training.session import Session


class Resuming(pl.Callback):
    """With `same_run`, the checkpoint is the folder's own. Without, the run branches off and anything may change."""

    def __init__(self, session: Session, saving: Saving, path: str, same_run: bool) -> None:
        self.session, self.saving, self.same_run, self.path = session, saving, same_run, path
        checkpoint = reading.read_lightning(path, session.config.trust_checkpoint, session.group, training=True)
        loops = checkpoint.pop("loops", {}).get("fit_loop", {})  # the position sets every counter instead
        self.state: dict[str, Any] = checkpoint.get(reading.OURS, {})
        self.notes: list[str] = []
        if self.state:
            session.loaders.position = Position(**self.state["position"])
            session.loaders.saved_size = self.state["global_batch_size"]
            session.strategy.counted = self.state.get("counted", True)
        else:
            session.loaders.position = self._stock_position(checkpoint, loops)
        session.strategy.checkpoint = checkpoint
        large = ("state_dict", "optimizer_states", reading.OURS)  # the module may keep and alter the other entries
        self._again = {key: value if key in large else copy.deepcopy(value) for key, value in checkpoint.items()}
        self._fresh: tuple[list[Any], list[Any]] = [], []

    def _stock_position(self, checkpoint: dict[str, Any], loops: dict[str, Any]) -> Position:
        self.notes.append(
            "this is a stock Lightning checkpoint: weights, optimizer, schedulers and step continue.\n"
            "It holds no sample order, random state or global batch, so those cannot be exact, "
            "and an unfinished epoch starts again."
        )
        ended = loops.get("epoch_loop.batch_progress", {}).get("is_last_batch", False)
        begun = loops.get("epoch_progress", {}).get("current", {}).get("started", checkpoint.get("epoch", 0) + 1)
        return Position(step=checkpoint["global_step"], epoch=begun if ended else max(0, begun - 1))

    @property
    def had_ended(self) -> bool:
        """Whether the run had finished, though its result may not have been written."""
        return (
            self.same_run
            and self.state.get("ended", False)
            and self.state["length"] == list(self.session.config.length)
        )

    def result_at_end(self) -> dict[str, Any]:
        """For a checkpoint that leaves nothing to train."""
        at = self.session.loaders.position
        if not self.same_run:
            raise Refused(
                f"ckpt_path={self.path} is at step {at.step} in epoch {at.epoch}, which is this run's whole length.\n"
                "Raise trainer.max_steps or trainer.max_epochs, or start from its weights with init_from."
            )
        return {"step": at.step, "samples": at.samples, "metrics": self.state.get("logs", {}).get("latest", {})}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Optimizers and schedulers are as the config makes them, and not yet restored."""
        self._check_data()
        self._fresh = _settings(trainer)

    def _check_data(self) -> None:
        steps, at, state = self.session.loaders.steps(), self.session.loaders.position, self.state
        if not state:
            at.samples = at.step * steps.batch.size
            return
        pairs: dict[str, tuple[Any, Any]] = {"data.global_batch_size": (state["global_batch_size"], steps.batch.size)}
        varies = self.session.config.trainer.extra.get("reload_dataloaders_every_n_epochs") or steps.source.batched
        if not (varies and at.index == 0) and None not in (state["samples_per_epoch"], steps.length):
            pairs[f"the length of {steps.source.key}"] = state["samples_per_epoch"], steps.length
        if changed := {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}:
            if self.same_run:
                raise changes.refusal(changed, self.saving.writer.folder.parent)
            if at.index:
                self.notes.append(f"{' and '.join(changed)} changed, so the unfinished epoch starts again")
                at.index, at.taken = 0, []
        elif at.taken and len(at.taken) != self.session.group.world:
            self.notes.append(
                "the iterable shards itself and the ranks changed: samples of this epoch may repeat or be missed"
            )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.state:
            return
        session, config = self.session, self.session.config
        session.logs.load_state_dict(self.state["logs"])
        *watched, score = self.state["best"]
        if self.same_run and watched == [config.checkpoint.monitor, config.checkpoint.mode]:
            self.saving.best_model_score = score
        other_model = not self.same_run and self.state["model"] != config.model
        if other_model or self.state["length"] != list(config.length):
            self._reschedule(trainer, other_model)

    def catch_up(self, trainer: pl.Trainer) -> None:
        """Call it once, after the start hooks and before the first epoch.

        Inside an epoch, its start hooks run again, for the attributes that they set and no checkpoint holds. Then what
        the checkpoint does hold is put back, so that neither they nor `on_train_start` count twice or wipe it.
        """
        module, checkpoint, self._again = self.session.module, self._again, {}
        if not self.state:
            return
        hooks: list[Callable[[], None]] = []
        if self.session.loaders.position.index:
            stateless = [each for each in self.session.users_callbacks() if not each.state_dict()]
            hooks = [partial(each.on_train_epoch_start, trainer, module) for each in stateless]
            hooks += [module.on_train_epoch_start] * is_overridden("on_train_epoch_start", module)
        groups, schedules = _settings(trainer)
        for hook in hooks:
            hook()
        if hooks or is_overridden("on_train_start", module):
            module.on_load_checkpoint(checkpoint)
            module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
            for optimizer, saved in zip(trainer.optimizers, groups, strict=True):
                for group, settings in zip(optimizer.param_groups, saved, strict=False):
                    group.update(settings)
            for config, schedule in zip(trainer.lr_scheduler_configs, schedules, strict=True):
                config.scheduler.load_state_dict(schedule)
        place = self.session.rank.place
        states.load_metric_states(module, self.state["metric_states"], place.rank, place.world)
        if self.same_run:
            states.load_modes(module, self.state["modes"])

    def _reschedule(self, trainer: pl.Trainer, other_model: bool) -> None:
        """Restoring put the old learning rates and lengths back. Run the new schedule up to this step instead."""
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for optimizer, groups in zip(trainer.optimizers, self._fresh[0], strict=True):
            own = [(s, fresh) for s, fresh in zip(schedulers, self._fresh[1], strict=True) if s.optimizer is optimizer]
            replayable = [
                (s, fresh, s.last_epoch)
                for s, fresh in own
                if isinstance(s, torch.optim.lr_scheduler.LRScheduler)
                and not isinstance(s, torch.optim.lr_scheduler.ReduceLROnPlateau)
            ]
            if not other_model and (
                not own or len(replayable) < len(own) or all(_same_shape(s, f) for s, f, _ in replayable)
            ):
                continue
            if len(groups) != len(optimizer.param_groups):
                continue  # a callback has added some since
            for group, fresh_group in zip(optimizer.param_groups, groups, strict=True):
                group.update(fresh_group)
            for scheduler, fresh, _ in replayable:
                scheduler.load_state_dict(fresh)
            for step in range(max((done for _, _, done in replayable), default=0)):
                for scheduler, _, done in replayable:
                    if step < done:
                        scheduler.step()


def _settings(trainer: pl.Trainer) -> tuple[list[Any], list[Any]]:
    """Each optimizer's groups without their parameters, and each scheduler's state."""
    groups = [[{k: v for k, v in g.items() if k != "params"} for g in each.param_groups] for each in trainer.optimizers]
    return copy.deepcopy((groups, [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]))


def _same_shape(scheduler: Any, fresh: dict[str, Any]) -> bool:
    """Whether the length plays no part in it. A function's constants are not in its state, so it may."""
    moving = ("last_epoch", "_step_count", "_last_lr")
    saved = scheduler.state_dict()
    return "lr_lambdas" not in fresh and all(
        saved.get(key) == value for key, value in fresh.items() if key not in moving
    )
