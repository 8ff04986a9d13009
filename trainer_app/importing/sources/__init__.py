"""Reads a LightningCLI file or a Hydra project into a `Source`."""
