"""Lets the user's code read from our loaders what it would read from its own."""

from typing import Any

from pytorch_lightning.utilities.combined_loader import CombinedLoader

# Lightning would save and load the user's loader through these, though a position does that here.
_NOT_PASSED_ON = ("state_dict", "load_state_dict")


class LoaderStandIn:
    """Takes the place of a user's loader, and has each of its attributes that it lacks itself.

    Attributes:
        users_loader: What `train_dataloader`, or its like, has returned.
    """

    users_loader: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in _NOT_PASSED_ON or self.users_loader is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.users_loader, name)

    def __getitem__(self, key: Any) -> Any:
        """Returns one of several loaders."""
        if isinstance(self.users_loader, CombinedLoader):
            return self.users_loader.iterables[key]
        return self.users_loader[key]


def users_own(loader: Any) -> Any:
    """Returns the user's loader, where one of their methods has called another and got ours."""
    if isinstance(loader, LoaderStandIn):
        return loader.users_loader
    return loader
