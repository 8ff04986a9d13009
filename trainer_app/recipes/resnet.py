"""Keeps this released import path working. The code is in `recipes/images/`."""

from trainer_app.recipes.images.resnet import Residual, ResNet

__all__ = ["ResNet", "Residual"]
