"""The plan that a run prints before its first step, when its data and its model are known."""

import pytorch_lightning as pl

from trainer_app.data.steps import StepSource
from trainer_app.data.stream_steps import StreamStepSource
from trainer_app.distributed.device import Device
from trainer_app.plan.batch import count
from trainer_app.plan.plan import Plan, describe_length, stated_workers
from trainer_app.protocol.rank import Rank
from trainer_app.training import layers, stock_differences
from trainer_app.training.assembly import Training
from trainer_app.training.loaders.factory import WorkerCount

Row = tuple[str, str]  # a label and its text


def layout(rank: Rank, device: Device) -> str:
    """Returns the plan's line on nodes, devices and the launcher."""
    place = rank.place
    plan = Plan(place.launcher, place.nodes, place.devices, None, {}, backend=device.backend)
    return plan.layout()


def plan(training: Training, notes: list[Row]) -> Plan:
    """Returns the run's plan. `notes` tell of its initial weights, or of how it was resumed."""
    rank = training.session.rank
    device = training.session.group.device
    steps = training.loaders.steps()
    worker_counts = training.loader_factory.worker_counts

    rows = [
        ("data", _describe_data(steps, worker_counts["train"])),
        ("model", _describe_model(training.trainer, device)),
        ("run", f"{training.folder.path} · {_describe_length(training)}"),
        *notes,
    ]
    if training.loaders.note:
        rows.append(("loader", training.loaders.note))
    module = training.session.project.module
    limits = _limits(module, steps)
    limits += stock_differences.describe(rank.config, module, training.user_hooks, steps)
    rows += [("limit", limit) for limit in limits]

    workers = stated_workers(rank.config)
    workers |= {split: chosen.number for split, chosen in worker_counts.items()}
    place = rank.place
    return Plan(
        place.launcher,
        place.nodes,
        place.devices,
        steps.batch,
        workers,
        backend=device.backend,
        rows=rows,
    )


def _describe_data(steps: StepSource, workers: WorkerCount) -> str:
    size = "an iterable"
    if steps.length:
        size = f"{count(steps.length, 'sample')} · {count(len(steps), 'step')} per epoch"
    text = f"{size} · {count(workers.number, 'worker')} per rank"
    if workers.reason:
        text += f" ({workers.reason})"
    return text


def _describe_model(trainer: pl.Trainer, device: Device) -> str:
    module = trainer.lightning_module
    total = sum(parameter.numel() for parameter in module.parameters())
    frozen = sum(p.numel() for p in module.parameters() if not p.requires_grad)
    parts = [type(module).__name__, count(total, "parameter")]
    if frozen:
        parts.append(f"{frozen:,} frozen")
    parts.append(f"{trainer.precision} on {device.torch_device.type}")
    return " · ".join(parts)


def _describe_length(training: Training) -> str:
    total = training.total_steps()
    step = training.position.step
    if step and total:
        return f"continuing from step {step:,} of {total:,}"
    if step:
        return f"continuing from step {step:,}"
    if total:
        return count(total, "step")
    return describe_length(training.session.rank.config)


def _limits(module: pl.LightningModule, steps: StepSource) -> list[str]:
    """Returns the ways in which this model and data are not the same run on another layout."""
    limits = []
    batch_norms = layers.batch_norms(module)
    if batch_norms:
        limits.append(
            f"BatchNorm ({batch_norms[0]}) sees a microbatch, so the weights depend on the layout"
        )
        if steps.length and steps.length % steps.batch.size == 1 and not steps.source.drop_last:
            limits.append(
                "an epoch's last step has one sample, which BatchNorm may refuse: "
                "see data.drop_last"
            )
    dropouts = layers.dropouts(module)
    if dropouts:
        limits.append(f"dropout ({dropouts[0]}) draws other masks on another layout")
    if not module.automatic_optimization:
        limits.append(
            "manual optimization gets the same samples, "
            "but no accumulation and no weighting by tokens"
        )
    if steps.order_depends_on_layout:
        limits.append("the iterable shards itself, so its order depends on the layout")
    elif isinstance(steps, StreamStepSource):
        limits.append("an iterable is not shuffled")
    return limits
