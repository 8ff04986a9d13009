"""Tells the logs whose batch is being scored, and gathers the scores before anything else reads them."""

from collections.abc import Callable, Sequence
from typing import Any

import pytorch_lightning as pl

from trainer_app.protocol.heartbeat import Phase
from trainer_app.training import states
from trainer_app.training.loaders import Loaders
from trainer_app.training.strategy import StepStrategy


class Scoring(pl.Callback):
    """Must come before every other callback."""

    def __init__(self, strategy: StepStrategy, loaders: Loaders, split: str) -> None:
        self.strategy, self.logs, self.loaders, self.split = strategy, strategy.logs, loaders, split
        self.positions: Sequence[int] = ()  # of the batch at hand
        self.samples = 0  # over all ranks, once the pass has ended
        self._own = self._loader = 0
        self._undo_filler: Callable[[], None] | None = None

    def _start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.strategy.rank.mark(Phase.EVALUATING, slow=True)
        self.logs.stage, self._own, self._loader = None, 0, 0

    def _batch(
        self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._end_batch()
        if dataloader_idx != self._loader:
            self._loader = dataloader_idx
            self.logs.scores.compute(only=lambda shown: "of_one_loader" in shown)
        passes = self.loaders.passes(self.split)
        self.positions = passes[dataloader_idx].pending.popleft()
        self._own += len(self.positions)
        self._undo_filler = None if self.positions else states.remember(module)
        self.logs.stage, self.logs.size = "eval", len(self.positions)
        self.logs.loader = (
            (passes[dataloader_idx].name, f"dataloader_idx_{dataloader_idx}")
            if passes[1:]
            else None
        )
        self.strategy.rank.mark(Phase.EVALUATING, slow=True)
        self.strategy.seed(self.split, dataloader_idx, *self.positions[:1])

    def _end_batch(self) -> None:
        if self._undo_filler:
            self._undo_filler()
        self._undo_filler = self.logs.stage = self.logs.loader = None

    def _gather(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._end_batch()
        self.strategy.rank.mark(Phase.GATHERING, slow=True)
        self.samples = sum(self.logs.settle(self.logs.scores, along=self._own))
        self.strategy.seed(self.split, "end", trainer.global_step)

    def _end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        """The module's `on_*_epoch_end` has run, and may have logged or read its metrics."""
        self.logs.settle(self.logs.loose)
        self.logs.scores.reset_metrics()
        self.logs.loose.reset_metrics()

    on_validation_start = on_test_start = on_predict_start = _start  # type: ignore[assignment]
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _batch  # type: ignore[assignment]
    on_validation_epoch_end = on_test_epoch_end = _gather  # type: ignore[assignment]
    on_validation_end = on_test_end = _end  # type: ignore[assignment]
