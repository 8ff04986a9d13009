"""`command=import`: writes an experiment file from a LightningCLI file or a Hydra project."""

from trainer_app.importing.arguments import for_hydra

__all__ = ["for_hydra"]
