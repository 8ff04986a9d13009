"""Keeps this released import path working. The code is in `recipes/common/`."""

from trainer_app.recipes.common.files import locate, visible_entries, walk

__all__ = ["locate", "visible_entries", "walk"]
