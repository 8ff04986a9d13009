"""Keeps this released import path working. The code is in `recipes/finetune/`."""

from trainer_app.recipes.finetune.hub import from_pretrained

__all__ = ["from_pretrained"]
