"""Keeps this released import path working. The code is in `recipes/common/`."""

from trainer_app.recipes.common.split import Split

__all__ = ["Split"]
