"""Keeps this released import path working. The code is in `recipes/supervised/`."""

from trainer_app.recipes.supervised.scores import accuracy, loss_weight

__all__ = ["accuracy", "loss_weight"]
