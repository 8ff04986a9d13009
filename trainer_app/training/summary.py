"""The plan that a run prints before its first step, when its data and its model are known."""

import pytorch_lightning as pl
from torch.nn.parameter import is_lazy

from trainer_app.data.steps import StepSource
from trainer_app.distributed.device import Device
from trainer_app.phrases import count
from trainer_app.plan import strategy
from trainer_app.plan.plan import Plan, describe_length, stated_workers
from trainer_app.protocol.rank import Rank
from trainer_app.training import node_notes, stock_differences
from trainer_app.training.assembly import Training
from trainer_app.training.loaders import notes as loader_notes
from trainer_app.training.loaders.factory import WorkerCount

Row = tuple[str, str]  # a label and its text


def layout(rank: Rank, device: Device) -> str:
    """Returns the plan's line on nodes, devices and the launcher."""
    place = rank.place
    plan = Plan(place.launcher, place.nodes, place.devices, None, {}, backend=device.backend)
    plan.sharded_within = strategy.sharded_within(rank.config.trainer)
    return plan.layout()


def plan(training: Training, notes: list[Row]) -> Plan:
    """Returns the run's plan. `notes` tell of its initial weights, its resume and its recipe."""
    rank = training.session.rank
    device = training.session.group.device
    steps = training.loaders.steps()
    worker_counts = training.loader_factory.worker_counts

    rows = [
        ("data", _describe_data(steps, worker_counts["train"])),
        ("model", _describe_model(training.trainer, device)),
        *training.parallelism.describe(),
        ("run", f"{training.folder.path} · {_describe_length(training)}"),
        *notes,
    ]
    if training.session.project.has_own_loaders:
        rows.append(("loader", loader_notes.describe(steps)))
    module = training.session.project.module
    limits = training.layout_limits.before_first_step()
    limits += loader_notes.limits(steps)
    if training.trainer.enable_validation:
        limits += loader_notes.evaluation_limits(training.loaders.validation.passes())
    limits += stock_differences.describe(rank.config, module, training.user_hooks, steps)
    rows += [("limit", limit) for limit in limits]
    place = rank.place
    task = training.task
    rows += strategy.notes(rank.config.trainer, place.nodes, place.devices)
    rows += node_notes.rows(rank.config, place, steps.batch, task.lost_nodes)
    lost_nodes = []
    if place.rank == 0:
        lost_nodes = node_notes.all_lost(training.folder, task.lost_nodes)

    workers = stated_workers(rank.config)
    workers |= {split: chosen.number for split, chosen in worker_counts.items()}
    return Plan(
        place.launcher,
        place.nodes,
        place.devices,
        steps.batch,
        workers,
        backend=device.backend,
        rows=rows,
        planned_ranks=task.planned_ranks,
        lost_nodes=lost_nodes,
        sharded_within=strategy.sharded_within(rank.config.trainer),
    )


def _describe_data(steps: StepSource, workers: WorkerCount) -> str:
    size = "an iterable"
    if steps.length:
        size = f"{count(steps.length, steps.unit)} · {count(len(steps), 'step')} per epoch"
    text = f"{size} · {count(workers.number, 'worker')} per rank"
    if workers.reason:
        text += f" ({workers.reason})"
    return text


def _describe_model(trainer: pl.Trainer, device: Device) -> str:
    module = trainer.lightning_module
    parameters = [parameter for parameter in module.parameters() if not is_lazy(parameter)]
    total = sum(parameter.numel() for parameter in parameters)
    frozen = sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
    parts = [type(module).__name__, count(total, "parameter")]
    if any(map(is_lazy, module.parameters())):
        parts[-1] += ", and those of lazy layers"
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
