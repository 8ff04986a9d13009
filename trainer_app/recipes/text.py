"""Keeps this released import path working. The code is in `recipes/gpt/`."""

from trainer_app.recipes.common.builtin_text import python_manual
from trainer_app.recipes.gpt.dataset import ByteWindows, FileBytes

__all__ = ["ByteWindows", "FileBytes", "python_manual"]
