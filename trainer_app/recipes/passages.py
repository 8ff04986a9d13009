"""Keeps this released import path working. The code is in `recipes/finetune/`."""

from trainer_app.recipes.finetune.json_lines import JSON_LINES
from trainer_app.recipes.finetune.passages import (
    BLOCK,
    Block,
    Passage,
    Passages,
    cut,
    read_passages,
)

__all__ = ["BLOCK", "Block", "JSON_LINES", "Passage", "Passages", "cut", "read_passages"]
