"""What a checkpoint holds beyond Lightning's own, and which one is the best."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.data.steps import IndexedStepSource
from trainer_app.errors import Failed
from trainer_app.protocol.heartbeat import Phase
from trainer_app.runs import checkpoints
from trainer_app.runs.folder import FORMAT_VERSION, RunFolder
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.live.capture import Capture, Capturer
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.metrics.loggers import CsvLogger
from trainer_app.training.reading import OURS
from trainer_app.training.session import Session
from trainer_app.training.writing import Request, Writer

_LOOK_EVERY = 0.2  # seconds between looks at whether the folder is still in its place


class Saving(pl.callbacks.Checkpoint):
    """Lightning runs a `Checkpoint` after the module's hooks, which is when an epoch's last logs are in."""

    def __init__(self, session: Session, live: LiveState, folder: RunFolder) -> None:
        self.folder, self._capturer = folder, Capturer(live)
        self.session, self.config, self.logs = session, session.config.checkpoint, session.logs
        self.enabled = session.config.trainer.extra.get("enable_checkpointing", True)
        self.writer = session.strategy.checkpoint_io = Writer(session.rank, folder)
        self.dirpath = str(folder.path / "checkpoints")
        self.last_model_path, self.best_model_path = (
            f"{self.dirpath}/{name}.ckpt" for name in ("last", "best")
        )
        self.best_model_score: float | None = None
        self.best_step: int | None = None
        self.saved_at = self._looked_at = time.monotonic()
        self.ended = False
        self.validated = -1  # the step whose weights were last validated
        self.csv: CsvLogger | None = None
        self._displacement: str | None = None
        self._before_the_end: tuple[Capture, int] | None = None  # with `validated` as it was then
        self._entry: dict[str, Any] | None = None  # ours, for the save that is under way
        self._prepared = not self.enabled or session.group.rank > 0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """A ModelCheckpoint saves before the schedulers have stepped. Its last.ckpt must not pass for ours."""
        for theirs in trainer.checkpoint_callbacks:
            ours = Path(self.dirpath).resolve()
            if (
                isinstance(theirs, pl.callbacks.ModelCheckpoint)
                and Path(theirs.dirpath or ours).resolve() == ours
            ):
                theirs.dirpath = str(ours / "ModelCheckpoint")

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.logs.settle(self.logs.loose)
        self.logs.epoch.reset_metrics()
        self.logs.loose.reset_metrics()

    def log_trouble(self) -> str | None:
        """Why a log cannot be written. Only rank 0 knows."""
        return (self.csv and self.csv.trouble) or self.logs.trouble

    def trouble(self) -> str | None:
        """Why the run must be saved and end: its folder has moved, or a log cannot be written. Only rank 0 knows."""
        if time.monotonic() - self._looked_at > _LOOK_EVERY:
            self._looked_at, self._displacement = time.monotonic(), self.folder.displacement()
        return self._displacement or self.log_trouble()

    def what_is_kept(self) -> str:
        """A sentence on the checkpoint that a failure leaves. Every rank calls it."""
        self.writer.finish()
        return self.session.group.broadcast(self.writer.what_is_kept())

    def take_over_best(self, state: dict[str, Any], step: int) -> int | None:
        """Goes on with the best score of the run's own checkpoint. Returns the step that best.ckpt may be of."""
        *watched, score = state["best"]
        same_metric = watched == [
            self.session.config.raw["checkpoint"].get("monitor"),
            self.config.mode,
        ]
        if same_metric:
            self.best_model_score, self.best_step = score, state.get("best_step")
        # Without a monitor nothing overwrites it. Checkpoints of the first release do not hold its step.
        if not self.config.monitor or (same_metric and "best_step" not in state):
            on_disk = checkpoints.step_of(self.folder.checkpoints / checkpoints.BEST)
            self.best_step = on_disk if on_disk is not None and on_disk <= step else None
        return self.best_step

    def is_time(self, share: float = 1) -> bool:
        minutes = self.config.every_n_minutes
        return minutes is not None and time.monotonic() - self.saved_at >= minutes * 60 * share

    def prepare(self, trainer: pl.Trainer) -> None:
        """Only once a save is in sight: a run that saves at its end alone should not pay for the memory."""
        if not self._prepared and (
            self.config.every_n_steps or self.config.monitor or self.is_time(share=0.5)
        ):
            self._prepared = True
            weights = self.session.module.state_dict(keep_vars=True).values()
            state = {
                id(each): each for each in weights if isinstance(each, torch.Tensor)
            }  # tied weights once
            trims = self.session.hooked(
                "on_save_checkpoint"
            )  # such a hook often drops what is frozen
            saved = [each for each in state.values() if each.requires_grad or not trims]
            saved += snapshot.tensors(
                [list(optimizer.state.values()) for optimizer in trainer.optimizers]
            )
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
        if math.isnan(value) or (
            best is not None and (value >= best if self.config.mode == "min" else value <= best)
        ):
            return False
        self.best_model_score, self.best_step = value, self.session.loaders.position.step
        return True

    def hold_state_before_the_end(self) -> None:
        """Keeps the state for a run that is lengthened, in which the closing validation and end hooks have not run."""
        if self.enabled and not self._before_the_end:
            self._before_the_end = self._capturer.capture(as_copy=True), self.validated

    def save(self, trainer: pl.Trainer, best: bool, wait: bool) -> None:
        """Every rank calls it. Whatever the user's save hooks do, the run goes on as if they had not run."""
        if self.enabled:
            session, step = self.session, self.session.loaders.position.step
            session.rank.mark(Phase.SAVING, slow=True)
            has_hooks = session.hooked("on_save_checkpoint")
            now = self._capturer.capture(as_copy=has_hooks)
            capture, validated = self._before_the_end or (now, self.validated)
            self._entry = entry = self._our_entry(capture)
            entry["validated"] = validated

            def complete(checkpoint: dict[str, Any]) -> None:
                if capture.lightning:
                    entry["live"]["overwritten"] = self._capturer.overwritten(capture, checkpoint)
                checkpoint[OURS] = entry

            parameters = [name for name, _ in session.module.named_parameters()]
            request = Request(step, best, wait, parameters, complete)
            trainer.save_checkpoint(
                self.last_model_path, weights_only=False, storage_options=request
            )
            self._entry = None
            if has_hooks:
                self._capturer.undo(now)
        self.saved_at = time.monotonic()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Also runs for a ModelCheckpoint of the user's."""
        checkpoint[OURS] = self._entry or self._our_entry(self._capturer.capture(as_copy=False))

    def _our_entry(self, capture: Capture) -> dict[str, Any]:
        """What a checkpoint holds beyond Lightning's own. Every rank calls it, and it is whole on rank 0."""
        session, steps, raw = self.session, self.session.loaders.steps(), self.session.config.raw
        live = self._capturer.collect(capture)
        by_rank = live["by_rank"] or [dict(capture.own)]
        return {
            "format_version": FORMAT_VERSION,
            "position": asdict(session.loaders.position),
            "ended": self.ended,
            "length": list(session.config.length),
            "model": raw["model"],
            "global_batch_size": steps.batch.size,
            "per_device_batch_size": steps.batch.micro,
            "samples_per_epoch": steps.length,
            "dataset_length": len(steps.dataset)
            if isinstance(steps, IndexedStepSource) and steps.source.sampler is None
            else None,
            "logs": self.logs.merged([own["logs"] for own in by_rank]),
            "unwritten": self.csv.unwritten if self.csv else {},
            "metric_states": [own.pop("metric_states") for own in by_rank],
            "counted": session.strategy.counted,
            "modes": live.pop("modes"),
            "best": [raw["checkpoint"].get("monitor"), self.config.mode, self.best_model_score],
            "best_step": self.best_step,
            "live": live,
        }
