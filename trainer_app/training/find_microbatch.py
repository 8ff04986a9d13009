"""Finds the largest microbatch that fits in memory, after a larger one did not.

It runs in ranks that are then thrown away, so it can take real optimizer steps and leave no trace.
"""

import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from trainer_app.compat.lightning_loop import batch_to_device
from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.plan.batch import Batch, ceil_div
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import FindMicrobatchTask, MicrobatchFound
from trainer_app.protocol.out_of_memory import is_out_of_memory
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.training import fit
from trainer_app.training.assembly import Training
from trainer_app.training.metrics.loggers import Loggers
from trainer_app.training.project import forward_method, has_global_loss
from trainer_app.training.session import open_session
from trainer_app.training.step.features import as_features


def main(rank: Rank, task: FindMicrobatchTask) -> Outcome:
    """Sets the run up as training does, without the user's callbacks, and searches."""
    with open_session(rank) as session:
        session = replace(session, project=replace(session.project, callbacks={}))
        saved = fit.check_and_read(session, task.train)
        folder = fit.run_folder(rank, task.train)
        loggers = Loggers(rank, folder, settings=None, sweep=None, step=0)  # they never write
        training = Training(session, task.train, folder, saved, loggers, may_save=False)

        def search_and_leave() -> None:
            size = _search(training, task.too_large)
            raise Ended(Outcome("finished", result=MicrobatchFound(size)))  # skips the end hooks

        try:
            training.fit(search_and_leave)
        except Ended as ended:
            return ended.outcome
    raise AssertionError("trainer.fit has not run the search")


def candidate_sizes(batch: Batch, too_large: int) -> list[int]:
    """Returns the sizes that some number of microbatches per rank would give, smallest first."""
    per_rank = ceil_div(batch.size, batch.world)
    sizes = {ceil_div(per_rank, accumulation) for accumulation in range(1, per_rank + 1)}
    return sorted(size for size in sizes if size < too_large)


def _search(training: Training, too_large: int) -> int:
    """Returns the largest size that fits on every rank, or 0. DDP's buckets are allocated."""
    if training.hooks.training_is_done():
        return too_large - 1  # no step is left, so it was the last validation that did not fit
    session = training.session
    steps = training.loaders.steps()
    assert isinstance(steps, SampleStepSource)
    sizes = candidate_sizes(steps.batch, too_large)
    training.hooks.prepare_training()
    session.metrics.mute()
    for layer in session.project.module.modules():
        if isinstance(layer, torch.nn.SyncBatchNorm):
            layer.eval()  # it would wait for a rank that has run out of memory

    # A binary search, over indices into `sizes`.
    largest_fitting = -1
    smallest_failing = len(sizes)
    while smallest_failing - largest_fitting > 1:
        middle = (largest_fitting + smallest_failing + 1) // 2
        session.rank.mark(Phase.STARTING, slow=True)
        fits = _fits(training, steps.trial_batch(training.position, sizes[middle]))
        if session.group.any(not fits, "the search for a microbatch"):
            smallest_failing = middle
        else:
            largest_fitting = middle
    if largest_fitting < 0:
        return 0
    return sizes[largest_fitting]


def _fits(training: Training, batch: Any) -> bool:
    """Returns whether this rank can train on the batch."""
    state = training.trainer.optimizers[0].state
    had_state = set(state)
    try:
        # The second pass meets the optimizer's state and earlier gradients, as accumulation does.
        for _ in range(2):
            _forward_and_backward(training, batch)
            training.trainer.optimizers[0].step(lambda: 0.0)
        return True
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        for parameter in state.keys() - had_state:  # The optimizer may have made only half of it.
            del state[parameter]
    finally:
        training.trainer.lightning_module.zero_grad()
        gc.collect()
        training.session.group.device.release_cached_memory()
    return False


def _forward_and_backward(training: Training, batch: Any) -> None:
    """Runs the module without the other ranks, of which one may have run out of memory."""
    trainer = training.trainer
    module = trainer.lightning_module

    def forward() -> torch.Tensor | None:
        arguments = training.executor.forward_pass.arguments(batch_to_device(trainer, batch), 0)
        loss: Any = getattr(module, forward_method(module))(*arguments)
        if has_global_loss(module):
            loss = sum(rows.sum() for rows in as_features(loss) if rows.requires_grad)
        if isinstance(loss, Mapping):
            loss = loss.get("loss")
        return loss if isinstance(loss, torch.Tensor) else None

    training.parallelism.try_alone(forward)
