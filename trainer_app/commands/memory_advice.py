"""Says what makes a model fit in memory, for the strategy and the layout that a job has."""

from dataclasses import replace

from trainer_app.config.schema import TrainerConfig
from trainer_app.launch.ranks.layout import Layout
from trainer_app.protocol.messages import OutOfMemory
from trainer_app.protocol.outcome import Outcome

_HALF_PRECISIONS = ("bf16-mixed", "16-mixed", "bf16-true", "16-true")


def to_fit_the_model(trainer: TrainerConfig, layout: Layout) -> str:
    """Returns how each device can hold less of the weights and of the optimizer's state."""
    is_alone = layout.nodes * layout.devices == 1
    if not trainer.shards:
        where = "several devices" if is_alone else "the devices"
        return (
            f"trainer.strategy=fsdp shards the model and its optimizer state over {where}; "
            "the run stays the same."
        )
    if is_alone:
        return "One device holds the whole model even with fsdp, so add devices."
    first_way = "Add devices"
    if trainer.shard_within == "node":
        first_way = "Set trainer.shard_within=job"
        if layout.nodes == 1:
            first_way = "Add devices to the node, or add nodes with trainer.shard_within=job"
    return (
        f"{first_way}, which makes each shard smaller. A device also holds whole the units that "
        "it is computing, so name smaller ones in trainer.shard_units."
    )


def for_inference(outcome: Outcome, trainer: TrainerConfig, layout: Layout) -> Outcome:
    """Returns the outcome of an evaluation or a prediction, with advice if memory has run out."""
    if not isinstance(outcome.result, OutOfMemory):
        return outcome
    advice = f"The model itself does not fit. {to_fit_the_model(trainer, layout)}"
    if outcome.result.evaluating:
        advice = f"Lower data.eval_batch_size. Or: {to_fit_the_model(trainer, layout)}"
    return replace(outcome, error=f"out of memory: {outcome.error}\n{advice}", trace=None)


def to_fit_a_sample(trainer: TrainerConfig, layout: Layout) -> str:
    """Returns how to make room for a step, whose activations come on top of the model."""
    ways = "activation checkpointing, a smaller input or a smaller model"
    if trainer.precision not in _HALF_PRECISIONS:
        ways = f"trainer.precision=bf16-mixed, {ways}"
    return f"Use {ways}.\n{to_fit_the_model(trainer, layout)}"
