"""The plan of a run whose data and model are known."""

from typing import Any

import pytorch_lightning as pl
from torch import nn

from trainer_app.data.stream_steps import StreamStepSource
from trainer_app.plan.batch import count
from trainer_app.plan.plan import Plan, describe_length, stated_workers
from trainer_app.training.session import Session

# Lightning's callbacks that read neither a step's batch nor its values.
BLIND = (
    pl.callbacks.ProgressBar,
    pl.callbacks.WeightAveraging,
    pl.callbacks.DeviceStatsMonitor,
    pl.callbacks.Timer,
    pl.callbacks.ModelCheckpoint,
)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


def batch_norms(module: nn.Module) -> list[str]:
    return [
        name
        for name, each in module.named_modules()
        if isinstance(each, _BATCH_NORMS) and each.training
    ]


def dropouts(module: nn.Module) -> list[str]:
    def rate(each: Any) -> float:
        return float(
            each.p
            if isinstance(each, _DROPOUTS)
            else each.dropout
            if isinstance(each, nn.MultiheadAttention | nn.RNNBase)
            else 0
        )

    return [name for name, each in module.named_modules() if each.training and rate(each)]


def total_steps(session: Session) -> int | None:
    (steps, epochs), per_epoch, at = (
        session.config.length,
        session.loaders.steps().per_epoch,
        session.loaders.position,
    )
    by_epochs = (
        at.step + (epochs - at.epoch) * per_epoch - at.index if epochs and per_epoch else None
    )
    return min(filter(None, (steps, by_epochs)), default=None)


def _limits(session: Session) -> list[str]:
    """Where guarantee 1 or 2 cannot hold for this model and data."""
    module, steps, found = session.module, session.loaders.steps(), []
    if names := batch_norms(module):
        found.append(
            f"BatchNorm ({names[0]}) sees a microbatch, so the weights depend on the layout"
        )
        if steps.length and steps.length % steps.batch.size == 1 and not steps.source.drop_last:
            found.append(
                "an epoch's last step has one sample, which BatchNorm may refuse: see data.drop_last"
            )
    if steps.batch.accumulation > 1 and session.hooked("on_train_batch_end", but=BLIND):
        found.append("on_train_batch_end runs once per step, and gets only the first microbatch")
    if names := dropouts(module):
        found.append(f"dropout ({names[0]}) draws other masks on another layout")
    if not module.automatic_optimization:
        found.append(
            "manual optimization gets the same samples, but no accumulation and no weighting by tokens"
        )
    if isinstance(steps, StreamStepSource):
        own = steps.stream.sharded or steps.settings.workers > 1
        found.append(
            "the iterable shards itself, so its order depends on the layout"
            if own
            else "an iterable is not shuffled"
        )
    return found


def plan(
    session: Session, trainer: pl.Trainer, folder: object, notes: list[tuple[str, str]]
) -> Plan:
    loaders, place = session.loaders, session.rank.place
    steps, at = loaders.steps(), loaders.position
    number, why = loaders.workers["train"]
    data = (
        [count(steps.length, "sample"), f"{count(len(steps), 'step')} per epoch"]
        if steps.length
        else ["an iterable"]
    )
    data.append(f"{count(number, 'worker')} per rank" + (why and f" ({why})"))
    sizes = [(p.numel(), p.requires_grad) for p in session.module.parameters()]
    frozen = sum(size for size, trained in sizes if not trained)
    model = [type(session.module).__name__, count(sum(size for size, _ in sizes), "parameter")]
    model += [f"{frozen:,} frozen"] * bool(frozen) + [
        f"{trainer.precision} on {session.group.device.torch_device.type}"
    ]
    total = total_steps(session)
    length = count(total, "step") if total else describe_length(session.config)
    if at.step:
        length = f"continuing from step {at.step:,}" + (f" of {total:,}" if total else "")
    rows = [
        ("data", " · ".join(data)),
        ("model", " · ".join(model)),
        ("run", f"{folder} · {length}"),
        *notes,
    ]
    rows += [("loader", note) for note in loaders.notes] + [
        ("limit", limit) for limit in _limits(session)
    ]
    workers = stated_workers(session.config) | {
        split: number for split, (number, _) in loaders.workers.items()
    }
    return Plan(
        place.launcher,
        place.nodes,
        place.devices,
        steps.batch,
        workers,
        backend=session.group.device.backend,
        rows=rows,
    )
