"""What the plan says of trainer.strategy and its options, as far as the config decides it."""

from trainer_app.config.schema import TrainerConfig, declared_fields

_FOR_FSDP = ("shard_within", "shard_units")
_FOR_DDP = ("bucket_cap_mb", "compress_gradients")


def sharded_within(trainer: TrainerConfig) -> str | None:
    """Returns `job` or `node` if the config asks for sharding."""
    return trainer.shard_within if trainer.shards else None


def notes(trainer: TrainerConfig, nodes: int | None, devices: int | None) -> list[tuple[str, str]]:
    """Returns the plan's rows on options that do nothing in this job, each a label and a text.

    They are not refused, since a run may change its strategy or layout and keep its other keys.
    """
    if not trainer.shards:
        return _unused(trainer, _FOR_FSDP, "without trainer.strategy=fsdp")
    if devices == 1 and nodes == 1:
        return [("note", "fsdp on one device: nothing is sharded, so it holds the whole model")]
    if devices == 1 and trainer.shard_within == "node":
        text = (
            "trainer.shard_within=node with one device per node: nothing is sharded, "
            "so each holds the whole model"
        )
        return [("note", text)]
    return _unused(trainer, _FOR_DDP, "with trainer.strategy=fsdp")


def _unused(trainer: TrainerConfig, names: tuple[str, ...], reason: str) -> list[tuple[str, str]]:
    defaults = {field.name: field.metadata["default"] for field in declared_fields(TrainerConfig)}
    return [
        ("note", f"trainer.{name} has no effect {reason}")
        for name in names
        if getattr(trainer, name) != defaults[name]
    ]
