"""The recipe for any `nn.Module`: it trains on inputs and targets, with no Lightning code."""

from trainer_app.recipes.supervised.module import Supervised

__all__ = ["Supervised"]
