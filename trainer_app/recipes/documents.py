"""Keeps this released import path working. The code is in `recipes/finetune/`."""

from trainer_app.recipes.finetune.dataset import IGNORED, TokenizedPassages, pad

__all__ = ["IGNORED", "TokenizedPassages", "pad"]
