"""Keeps this released import path working. The code is in `recipes/finetune/`."""

from trainer_app.recipes.common.reading.formats import JSON_LINES
from trainer_app.recipes.finetune.corpus import read_passages
from trainer_app.recipes.finetune.passages import BLOCK, Block, Passage, Passages, cut

__all__ = ["BLOCK", "Block", "JSON_LINES", "Passage", "Passages", "cut", "read_passages"]
