"""Keeps this released import path working. The code is in `recipes/images/`."""

from trainer_app.recipes.images.module import ImageClassifier

__all__ = ["ImageClassifier"]
