"""What the config says of the layout, and whether a launcher agrees with it."""

from trainer_app.config.schema import TrainerConfig
from trainer_app.errors import Refused


def agree(key: str, configured: int | None, launched: int | None, source: str) -> int | None:
    """Returns the launcher's value or else the config's, and refuses two that differ."""
    if launched is None:
        return configured
    if configured is not None and configured != launched:
        raise Refused(
            f"{key}={configured}, but {source}.\n"
            f"Leave {key} out to take the launcher's {launched}, or make the two agree."
        )
    return launched


def configured_devices(trainer: TrainerConfig) -> int | None:
    """Returns the devices on each node where no launcher has a say. None stands for auto."""
    if trainer.devices == "auto":
        return None
    return trainer.device_count or 1


def takes_every_gpu(trainer: TrainerConfig) -> bool:
    """Returns whether the config leaves the number of ranks to the GPUs that a job is given."""
    return trainer.device_count is None and trainer.accelerator != "cpu"
