"""A rank's part in `command=evaluate` and `command=predict`, on Lightning's own loops."""

import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping

from trainer_app.data.passes import SamplePass
from trainer_app.data.samplers import known_length
from trainer_app.errors import Refused
from trainer_app.phrases import count
from trainer_app.plan.plan import table
from trainer_app.protocol.messages import EvaluateResult, EvaluateTask, PredictResult, PredictTask
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.runs.folder import RunFolder
from trainer_app.training import summary
from trainer_app.training.checkpoint.choose import store_for
from trainer_app.training.checkpoint.for_hooks import CheckpointForHooks
from trainer_app.training.checkpoint.mapped import MappedFile
from trainer_app.training.checkpoint.read import read_checkpoint
from trainer_app.training.checkpoint.state import RunState
from trainer_app.training.evaluation_tracker import EvaluationTracker
from trainer_app.training.loaders import notes as loader_notes
from trainer_app.training.loaders.evaluation import EvaluationLoaders, SavedBatch
from trainer_app.training.loaders.factory import LoaderFactory
from trainer_app.training.loaders.observer import BuildObserver
from trainer_app.training.parallel.choose import parallelism_for
from trainer_app.training.prediction_writer import PredictionWriter
from trainer_app.training.session import Session, open_session
from trainer_app.training.strategy import PreloadedCheckpoint, RankStrategy
from trainer_app.training.trainer import add_callbacks, build_trainer

_PROGRESS_EVERY = 0.2  # seconds
_METHODS = {
    "val": ["validation_step"],
    "test": ["test_step"],
    "predict": ["predict_step", "forward"],
}


def evaluate(rank: Rank, task: EvaluateTask) -> Outcome:
    """Scores the checkpoint on the config's split."""
    split = rank.config.split
    with open_session(rank) as session:
        inference = _Inference(session, split, task.folder, task.checkpoint, task.trusted)
        trainer = inference.trainer
        add_callbacks(trainer, inference.callbacks)
        run = trainer.validate if split == "val" else trainer.test
        project = session.project
        run(project.module, datamodule=project.datamodule, ckpt_path=task.checkpoint, verbose=False)
    if not rank.begun:
        raise Refused(
            f"data.module's {split}_dataloader() returns no loader.\n"
            "Return one, or choose another split."
        )
    scores = session.metrics.published.latest
    result = EvaluateResult(scores, inference.tracker.samples, inference.step)
    return Outcome("finished", result=result)


def predict(rank: Rank, task: PredictTask) -> Outcome:
    """Writes the checkpoint's predictions for the samples that have none yet."""
    with open_session(rank) as session:
        inference = _Inference(session, "predict", task.folder, task.checkpoint)
        writer = PredictionWriter(rank, session.group, task, inference.loaders, inference.tracker)
        add_callbacks(inference.trainer, [*inference.callbacks, writer])
        try:
            inference.trainer.predict(
                session.project.module,
                datamodule=session.project.datamodule,
                ckpt_path=task.checkpoint,
                return_predictions=False,
            )
        except Ended as interruption:
            return interruption.outcome
    return Outcome("finished", result=PredictResult(writer.already_done))


class _Inference:
    """The parts that evaluation and prediction have in common."""

    def __init__(
        self, session: Session, split: str, folder: str, path: str, trusted: bool = False
    ) -> None:
        rank = session.rank
        group = session.group
        project = session.project
        project.require_method(rank.config, *_METHODS[split])
        project.require_data(rank.config, split)

        trust = trusted or rank.config.trust_checkpoint
        file = MappedFile()
        checkpoint = read_checkpoint(path, trust, group, for_training=False, mapped=file)
        checkpoint.pop("loops", None)
        checkpoint.pop("optimizer_states", None)
        self.step: int = checkpoint.get("global_step", 0)
        saved_batch = SavedBatch()
        if state := RunState.of(checkpoint):
            saved_batch = SavedBatch(state.global_batch_size, state.per_device_batch_size)

        factory = LoaderFactory(rank, group, project, workers_may_persist=lambda: False)
        self.loaders = EvaluationLoaders(factory, BuildObserver(), split, lambda: None, saved_batch)
        session.replace_loader_method(split, self.loaders.for_lightning)
        self.tracker = EvaluationTracker(
            rank, project.module, self.loaders, session.metrics, session.seeder
        )
        layout = summary.layout(rank, group.device)
        self.progress = _Progress(rank, self.loaders, layout, f"{path} · step {self.step:,}")

        parallelism = parallelism_for(
            project.module, rank.config.trainer, group, lambda: None, session.builder
        )
        session.patches.enter_context(parallelism.running())
        loading = _Loading(checkpoint, file, project.module, rank.config.trainer.shards)
        store = None
        if rank.config.trainer.shards:  # for a hook that calls trainer.save_checkpoint
            store = store_for(session, RunFolder(Path(folder)), may_save=False)
        preloaded = loading.preloaded()
        strategy = RankStrategy(rank, group, parallelism, session.metrics, preloaded, store)
        callbacks = [
            callback
            for callback in project.callbacks.values()
            if not isinstance(callback, EarlyStopping | Checkpoint)
        ]
        self.trainer = build_trainer(session, strategy, Path(folder), callbacks)
        self.callbacks = [loading, self.tracker, self.progress]


class _Loading(pl.Callback):
    """Has Lightning load a checkpoint whose tensors are still in its file, and then closes that."""

    def __init__(
        self, checkpoint: dict[str, Any], file: MappedFile, module: pl.LightningModule, shards: bool
    ) -> None:
        self._file = file
        self._module = module
        self._for_hooks = CheckpointForHooks(checkpoint, file, shards)

    def preloaded(self) -> PreloadedCheckpoint:
        """Returns the checkpoint for the strategy."""
        return PreloadedCheckpoint(self._for_hooks.copy(), self._load_weights)

    def _load_weights(self, loaded: dict[str, Any]) -> None:
        module = self._module
        self._for_hooks.load_again_if_spread(loaded, module)
        self._for_hooks.release()
        self._for_hooks.spread(loaded, module)
        with self._file.copying_in_pieces():
            module.load_state_dict(loaded["state_dict"], strict=module.strict_loading)
        self._for_hooks.spread_weights_for_callbacks(loaded, module)

    def _on_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._file.close()

    on_validation_start = on_test_start = on_predict_start = _on_start


class _Progress(pl.Callback):
    """Shows the plan of an evaluation or a prediction, and then its progress."""

    def __init__(self, rank: Rank, loaders: EvaluationLoaders, layout: str, weights: str) -> None:
        self._rank = rank
        self._loaders = loaders
        self._layout = layout
        self._weights = weights
        self._batches = 0
        self._total_batches: int | None = None
        self._last_shown = 0.0

    def _on_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        passes = self._loaders.passes()
        sizes = []
        for each in passes:
            if each.total is None:
                sizes.append("an iterable")
            else:
                sizes.append(count(each.total, each.unit))
        at_once = "in the loader's own batches"
        if isinstance(passes[0], SamplePass):
            at_once = f"{passes[0].batch_size} per device at once"
        data = f"{self._loaders.split}: {' + '.join(sizes)} · {at_once}"
        rows = [("layout", self._layout), ("data", data), ("weights", self._weights)]
        rows += [("limit", limit) for limit in loader_notes.evaluation_limits(passes)]
        self._rank.show(table(rows))

        if all(each.total is not None for each in passes):
            self._total_batches = sum(known_length(each) or 0 for each in passes)
        self._rank.begin()

    def _on_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._batches += 1
        is_due = time.monotonic() - self._last_shown > _PROGRESS_EVERY
        if is_due and self._rank.config.trainer.enable_progress_bar:
            self._last_shown = time.monotonic()
            self._rank.show_progress(self._batches, self._total_batches, "")

    on_validation_start = on_test_start = on_predict_start = _on_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_batch_end
