"""Keeps this released import path working. The code is in `recipes/supervised/`."""

from trainer_app.recipes.supervised.batches import Arguments, Unpacker

__all__ = ["Arguments", "Unpacker"]
