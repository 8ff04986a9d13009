"""Keeps this released import path working. The code is in `recipes/gpt/`."""

from trainer_app.recipes.gpt.transformer import VOCABULARY, Block, Cache, Transformer

__all__ = ["Block", "Cache", "Transformer", "VOCABULARY"]
