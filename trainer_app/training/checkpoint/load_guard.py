"""Keeps stock `load_from_checkpoint` from building another model than the one that was trained.

Lightning takes the hyperparameter `_instantiator` for the dotted path of a function. Where it is a
sentence instead, Lightning raises an error that quotes it, before it builds anything. The caller
gets past that with `_instantiator=None`.
"""

import enum
import inspect
from pathlib import PurePath
from typing import Any

import pytorch_lightning as pl
from torch import nn

Owner = pl.LightningModule | pl.LightningDataModule

_GUARD = "_instantiator"
_BEGINNING = "this checkpoint lacks the real value of"
_OWNER_CLASSES = (pl.LightningModule, pl.LightningDataModule)


def add(
    checkpoint: dict[str, Any], owner: Owner, left_out: dict[str, Any], masked: list[str], fix: str
) -> None:
    """Makes loading fail with advice, if it would otherwise take other arguments in silence.

    Args:
        checkpoint: Holds what is kept of the owner's hyperparameters.
        owner: The module or the data module.
        left_out: The hyperparameters that the checkpoint lacks, with their values.
        masked: The names of those in which a secret is masked.
        fix: What to do instead of passing the arguments, if there is another way. Lightning 2.6.0
            quotes the advice only up to its first dot.
    """
    if not left_out and not masked:
        return
    if whole := argument_for_all(checkpoint, owner):
        arguments = [whole]
        del checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME]  # or the guard would go into that too
    else:
        arguments = [name for name in masked if _is_argument(owner, name)]
        arguments += [name for name, value in left_out.items() if is_needed(owner, name, value)]
        # Python's own error names a required argument, and passing that one is enough.
        if all(name in left_out and _is_required(owner, name) for name in arguments):
            return

    names = [str(name).replace(".", "_") for name in arguments]
    call = ", ".join(f"{name}=VALUE" for name in names)
    advice = (
        f"{_BEGINNING} {', '.join(names)}, so it would load as another model: "
        f"call load_from_checkpoint(PATH, {call}, {_GUARD}=None)"
    )
    if fix:
        advice += f", or {fix}"
    checkpoint.setdefault(owner.CHECKPOINT_HYPER_PARAMS_KEY, {})[_GUARD] = advice + "."


def remove(checkpoint: dict[str, Any]) -> None:
    """Takes the guards out of a checkpoint that we load ourselves, so that no hook sees them."""
    for cls in _OWNER_CLASSES:
        values = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY)
        if isinstance(values, dict) and str(values.get(_GUARD)).startswith(_BEGINNING):
            del values[_GUARD]


def argument_for_all(checkpoint: dict[str, Any], owner: Owner) -> str | None:
    """Returns `cfg` for `save_hyperparameters(cfg)`: the one argument that holds them all."""
    name = checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_NAME)
    if name in _named_parameters(owner):
        return str(name)
    return None


def is_needed(owner: Owner, name: str, value: Any) -> bool:
    """Returns whether the constructor would build something else without this hyperparameter."""
    if not _is_argument(owner, name):
        return False
    parameter = _named_parameters(owner).get(name)
    return parameter is None or not _is_default(value, parameter.default)


def _is_default(value: Any, default: Any) -> bool:
    """Compares only what cannot have changed since, or has its state in the state dict."""
    if isinstance(value, tuple) and type(default) is type(value):
        return len(value) == len(default) and all(map(_is_default, value, default))
    if isinstance(value, PurePath | frozenset | str | int | float | None):
        return type(value) is type(default) and value == default
    is_stateless = isinstance(value, type | enum.Enum | nn.Module) or inspect.isroutine(value)
    return is_stateless and value is default


def _is_required(owner: Owner, name: str) -> bool:
    parameter = _named_parameters(owner).get(name)
    return parameter is not None and parameter.default is parameter.empty


def _is_argument(owner: Owner, name: str) -> bool:
    """Returns whether Lightning passes a hyperparameter to the constructor."""
    takes_any = inspect.getfullargspec(type(owner).__init__).varkw is not None
    return takes_any or name in _named_parameters(owner)


def _named_parameters(owner: Owner) -> dict[str, inspect.Parameter]:
    _, *parameters = inspect.signature(type(owner).__init__).parameters.values()
    return {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
