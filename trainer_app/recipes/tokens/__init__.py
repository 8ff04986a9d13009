"""The data of `data=tokens`: windows of token shards, from one source or a weighted mixture."""

from trainer_app.recipes.tokens.dataset import TokenWindows, by_source

__all__ = ["TokenWindows", "by_source"]
