"""Makes a tensor fail by name if it is used after its DTensor has taken its place."""

from typing import Any

import torch

from trainer_app.errors import Failed


class _Stale(torch.Tensor):
    stands_for: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _first_name([*args, *(kwargs or {}).values()])
        raise Failed(
            f"your code uses {name} as it was before it was sharded, through a reference that "
            "could not be updated, such as a global variable.\n"
            "Keep it in an attribute of the module or the callback, or look it up where it is used."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.stands_for}, before it was sharded>"


def mark_stale(tensor: torch.Tensor, name: str) -> None:
    """Has every use of the tensor fail. Whatever still refers to it would train a dead copy."""
    vars(tensor)["stands_for"] = name
    tensor.__class__ = _Stale


def _first_name(values: Any) -> str:
    for value in values:
        if isinstance(value, _Stale):
            return value.stands_for
        if isinstance(value, list | tuple) and (name := _first_name(value)):
            return name
    return ""
