"""Keeps this released import path working. The code is in `recipes/common/`."""

from trainer_app.recipes.common.hub import from_pretrained

__all__ = ["from_pretrained"]
