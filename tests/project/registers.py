"""Registers resolvers and sets variables when it is imported, as Hydra projects do."""

import fractions
import os
from pathlib import Path

from omegaconf import OmegaConf

print("registering")
os.environ["REGISTERS_RATE"] = "0.05"
os.environ["REGISTERS_TOKEN"] = "loaded-from-a-dotenv-file"
OmegaConf.register_new_resolver("eval", eval)
OmegaConf.register_new_resolver("last_name", lambda path: Path(path).name)
OmegaConf.register_new_resolver("fraction_class", lambda: fractions.Fraction)
