"""Lets the user's code treat our loaders as it would treat its own."""

from collections.abc import Iterator
from typing import Any

from pytorch_lightning.utilities.combined_loader import CombinedLoader

# Lightning would save and load the user's loader through these, though a position does that here.
_NOT_PASSED_ON = ("state_dict", "load_state_dict")


class LoaderStandIn:
    """What Lightning and the user's code get in place of the user's loader.

    Its length and its batches are those of `ours`. Its attributes are read from and written to
    `ours.users_loader`, but for those that `ours.shown_attributes` has.
    """

    __slots__ = ("_ours",)
    _ours: Any

    def __init__(self, ours: Any) -> None:
        object.__setattr__(self, "_ours", ours)

    def __len__(self) -> int:
        return len(self._ours)

    def __bool__(self) -> bool:
        """Returns True, where Python would otherwise ask for a length that there may not be."""
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ours)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_ours", *_NOT_PASSED_ON):
            raise AttributeError(f"the stand-in for a loader has no attribute {name!r}")
        if name in self._ours.shown_attributes:
            return self._ours.shown_attributes[name]
        return getattr(self._ours.users_loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ours.users_loader, name, value)

    def __getitem__(self, key: Any) -> Any:
        """Returns one of several loaders."""
        loaders = self._ours.users_loader
        if isinstance(loaders, CombinedLoader):
            loaders = loaders.iterables
        return loaders[key]

    @staticmethod
    def unwrap(loader: Any) -> Any:
        """Returns the user's loader, where one of their methods has called another and got ours."""
        if isinstance(loader, LoaderStandIn):
            return loader._ours.users_loader  # noqa: SLF001 (it is of this class)
        return loader
