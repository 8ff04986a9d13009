"""What a checkpoint holds beyond Lightning's own, and which one is the best."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.control.pulse import Phase
from trainer_app.errors import Failed
from trainer_app.runs.folder import FORMAT_VERSION, RunFolder
from trainer_app.training import snapshot, states
from trainer_app.training.reading import OURS
from trainer_app.training.session import Session
from trainer_app.training.writing import Request, Writer


class Saving(pl.callbacks.Checkpoint):
    """Lightning runs a `Checkpoint` after the module's hooks, which is when an epoch's last logs are in."""

    def __init__(self, session: Session, folder: RunFolder) -> None:
        self.session, self.config, self.logs = session, session.config.checkpoint, session.logs
        self.enabled = session.config.trainer.extra.get("enable_checkpointing", True)
        self.writer = session.strategy.checkpoint_io = Writer(session.rank, folder.checkpoints)
        self.dirpath = str(folder.checkpoints)
        self.last_model_path, self.best_model_path = (f"{self.dirpath}/{name}.ckpt" for name in ("last", "best"))
        self.best_model_score: float | None = None
        self.saved_at = time.monotonic()
        self.ended = False
        self._prepared = not self.enabled or session.group.rank > 0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """A ModelCheckpoint saves before the schedulers have stepped. Its last.ckpt must not pass for ours."""
        for theirs in trainer.checkpoint_callbacks:
            ours = self.writer.folder.resolve()
            if isinstance(theirs, pl.callbacks.ModelCheckpoint) and Path(theirs.dirpath or ours).resolve() == ours:
                theirs.dirpath = str(ours / "ModelCheckpoint")

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.logs.settle(self.logs.loose)
        self.logs.epoch.reset_metrics()
        self.logs.loose.reset_metrics()

    def is_time(self, share: float = 1) -> bool:
        minutes = self.config.every_n_minutes
        return minutes is not None and time.monotonic() - self.saved_at >= minutes * 60 * share

    def prepare(self, trainer: pl.Trainer) -> None:
        """Only once a save is in sight: a run that saves at its end alone should not pay for the memory."""
        if not self._prepared and (self.config.every_n_steps or self.config.monitor or self.is_time(share=0.5)):
            self._prepared = True
            weights = self.session.module.state_dict(keep_vars=True).values()
            state = {id(each): each for each in weights if isinstance(each, torch.Tensor)}  # tied weights once
            trims = self.session.hooked("on_save_checkpoint")  # such a hook often drops what is frozen
            saved = [each for each in state.values() if each.requires_grad or not trims]
            saved += snapshot.tensors([list(optimizer.state.values()) for optimizer in trainer.optimizers])
            self.writer.reserve([each.detach() for each in saved])

    def check_monitor(self, trainer: pl.Trainer) -> None:
        """Call it once an epoch and a validation have run."""
        name = self.config.monitor
        if name and name not in trainer.callback_metrics:
            logged = ", ".join(trainer.callback_metrics) or "nothing"
            raise Failed(f"checkpoint.monitor={name} is not logged.\nThe model logs {logged}.")

    def improved(self, trainer: pl.Trainer) -> bool:
        """Whether the monitored metric is at its best."""
        name = self.config.monitor
        if name not in trainer.callback_metrics:
            return False
        value, best = float(trainer.callback_metrics[name]), self.best_model_score
        if math.isnan(value) or (best is not None and (value >= best if self.config.mode == "min" else value <= best)):
            return False
        self.best_model_score = value
        return True

    def save(self, trainer: pl.Trainer, best: bool, wait: bool) -> None:
        session, step = self.session, self.session.loaders.position.step
        if self.enabled:
            session.rank.mark(Phase.SAVING, slow=True)
            request = Request(step, best, wait, [name for name, _ in session.module.named_parameters()])
            trainer.save_checkpoint(self.last_model_path, weights_only=False, storage_options=request)
        self.saved_at = time.monotonic()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        session, steps = self.session, self.session.loaders.steps()
        checkpoint[OURS] = {
            "format_version": FORMAT_VERSION,
            "position": asdict(session.loaders.position),
            "ended": self.ended,
            "length": list(session.config.length),
            "model": session.config.model,
            "global_batch_size": steps.batch.size,
            "per_device_batch_size": steps.batch.micro,
            "samples_per_epoch": steps.length,
            "logs": self.logs.state_dict(),
            "metric_states": session.group.gather_on_first(states.metric_states(pl_module)),
            "counted": session.strategy.counted,
            "modes": states.modes(pl_module),
            "best": [self.config.monitor, self.config.mode, self.best_model_score],
        }
