"""Finds the largest microbatch that fits, after a larger one did not.

It runs in ranks that are then thrown away, so it can take real optimizer steps and leave no trace in the run.
"""

import gc
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.plan.batch import ceil_div
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import FindMicrobatchTask, MicrobatchFound
from trainer_app.protocol.outcome import Ended, Outcome, is_out_of_memory
from trainer_app.protocol.rank import Rank
from trainer_app.training import private
from trainer_app.training.fit import Training
from trainer_app.training.session import Session


class _Search(pl.Callback):
    def __init__(self, session: Session, too_large: int) -> None:
        self.session, self.too_large = session, too_large

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The optimizer's state is restored, and DDP's buckets are allocated."""
        session = self.session
        steps = session.loaders.steps()
        share = ceil_div(steps.batch.size, steps.batch.world)
        sizes = sorted(
            {
                size
                for times in range(1, share + 1)
                if (size := ceil_div(share, times)) < self.too_large
            }
        )
        samples = list(
            itertools.islice(itertools.cycle(steps.upcoming(session.loaders.position)), sizes[-1])
        )
        session.logs.stage, session.logs.size = "train", 0
        for each in pl_module.modules():
            if isinstance(
                each, torch.nn.SyncBatchNorm
            ):  # it would wait for a rank that has run out of memory
                each.eval()
        fits, fails = -1, len(sizes)
        while fails - fits > 1:
            middle = (fits + fails + 1) // 2
            session.rank.mark(Phase.STARTING, slow=True)
            failed = not self._fits(trainer, steps.source.collate(samples[: sizes[middle]]))
            fits, fails = (
                (fits, middle) if session.group.max([failed], "tag")[0] else (middle, fails)
            )
        raise Ended(Outcome("finished", result=MicrobatchFound(sizes[fits] if fits >= 0 else 0)))

    def _fits(self, trainer: pl.Trainer, batch: Any) -> bool:
        module = trainer.lightning_module
        try:
            # The second pass meets the optimizer's state and the first one's gradients, as accumulation does.
            for _ in range(2):
                _forward_and_backward(trainer, batch)
                trainer.optimizers[0].step(lambda: 0.0)
            return True
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        finally:
            module.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
        return False


def _forward_and_backward(trainer: pl.Trainer, batch: Any) -> None:
    step = trainer.lightning_module.training_step
    index = [0][: len(inspect.signature(step).parameters) - 1]
    with trainer.precision_plugin.train_step_context():
        output: Any = step(private.to_device(trainer, batch), *index)
    if (loss := output.get("loss") if isinstance(output, Mapping) else output) is not None:
        loss.backward()


def main(rank: Rank, task: FindMicrobatchTask) -> Outcome:
    training = Training(rank, task.train)
    training.session.callbacks = []
    try:
        training.fit(_Search(training.session, task.too_large))
    except Ended as ended:
        return ended.outcome
    return Outcome("finished", result=MicrobatchFound(task.too_large - 1))  # no step is left
