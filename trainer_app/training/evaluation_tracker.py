"""Follows Lightning's loops for validation, test and prediction, batch by batch."""

from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl

from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training.loaders.evaluation import EvaluationLoaders
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.seeding import Seeder
from trainer_app.training.step.padding import PaddingGuard


class EvaluationTracker(pl.Callback):
    """Seeds each batch, tells the collector of it, and has the scores reduced at the end.

    It must be the first callback, so that all others find the scores complete.
    """

    def __init__(
        self,
        rank: Rank,
        module: pl.LightningModule,
        loaders: EvaluationLoaders,
        metrics: MetricCollector,
        seeder: Seeder,
    ) -> None:
        self._rank = rank
        self._loaders = loaders
        self._metrics = metrics
        self._seeder = seeder
        self._group = loaders.group
        self._collectives_before_batch = 0
        self._padding = PaddingGuard(module)
        self._own_samples = 0
        self._dataloader_idx = 0
        self.positions: Sequence[int] = ()  # in the data set, of the running batch's samples
        self.samples = 0  # that all ranks have scored, once the evaluation has ended

    def _on_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._rank.mark(Phase.EVALUATING, slow=True)
        self._metrics.end_batch()
        self._own_samples = 0
        self._dataloader_idx = 0

    def _on_batch_start(
        self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._end_batch()
        if dataloader_idx != self._dataloader_idx:
            self._dataloader_idx = dataloader_idx
            self._metrics.end_loader()

        passes = self._loaders.passes()
        microbatch = passes[dataloader_idx].pending.popleft()
        self.positions = microbatch.indices
        self._own_samples += microbatch.samples
        if not self.positions:
            self._padding.save_state()

        loader_names: tuple[str, ...] = ()
        if len(passes) > 1:  # the loader's own name, and Lightning's where that is another
            names = [passes[dataloader_idx].name, f"dataloader_idx_{dataloader_idx}"]
            loader_names = tuple(dict.fromkeys(names))
        self._metrics.begin_evaluation_batch(microbatch.samples, loader_names)
        self._rank.mark(Phase.EVALUATING, slow=True)
        self._seeder.seed(self._loaders.split, dataloader_idx, *self.positions[:1])
        self._collectives_before_batch = self._group.collectives_so_far()

    def _on_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._group.collectives_so_far() != self._collectives_before_batch:
            self._loaders.passes()[self._dataloader_idx].step_uses_collectives = True

    def _end_batch(self) -> None:
        """Runs late, at the next batch, so that the other callbacks' end hooks belong to this."""
        self._padding.restore_state()
        self._metrics.end_batch()

    def _on_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._end_batch()
        self._rank.mark(Phase.GATHERING, slow=True)
        self._group.settle()
        self.samples = self._metrics.reduce_evaluation(self._own_samples)
        self._seeder.seed(self._loaders.split, "end", trainer.global_step)

    def on_predict_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Stays for the ranks that have more batches, before any hook can wait for them."""
        self._group.settle()

    def _on_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """Runs after the module's own epoch end hook, which may have logged or read its metrics."""
        self._metrics.finish_evaluation()

    on_validation_start = on_test_start = on_predict_start = _on_start  # type: ignore[assignment]
    on_validation_batch_start = _on_batch_start  # type: ignore[assignment]
    on_test_batch_start = on_predict_batch_start = _on_batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_batch_end
    on_validation_epoch_end = on_test_epoch_end = _on_epoch_end  # type: ignore[assignment]
    on_validation_end = on_test_end = _on_end  # type: ignore[assignment]
