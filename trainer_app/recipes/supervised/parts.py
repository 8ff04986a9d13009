"""Checks the parts that the user gives to `Supervised`: net, loss, optimizer and scheduler.

The last two are factories: classes or partials, which are called once the parameters are known.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer_app.errors import Refused


def check_parts(net: object, loss: object, optimizer: object, scheduler: object) -> None:
    """Refuses a part of the wrong kind, and a loss that is not a mean."""
    if not isinstance(net, nn.Module):
        raise Refused(
            f"model.net is {describe(net)}.\nSet model.net._target_ to a torch.nn.Module."
        )
    _check_loss(loss)
    _check_factory("model.optimizer", optimizer, Optimizer)
    if scheduler is not None:
        _check_factory("model.scheduler", scheduler, LRScheduler)


def check_loss_value(value: object) -> None:
    """Refuses what the loss has returned, unless it is a tensor with one number."""
    if not isinstance(value, Tensor):
        returned = describe(value)
    elif value.numel() != 1:
        returned = f"a tensor of shape {tuple(value.shape)}"
    else:
        return
    raise Refused(
        f"model.loss returned {returned}.\nIt must return one number, the mean over the batch."
    )


def as_partial(factory: Callable[..., Any]) -> "functools.partial[Any]":
    """Returns the factory as a partial whose `func` is the class or the function itself.

    Hydra's `_partial_` makes a subclass of partial, which `functools.partial` would not unwrap.
    """
    if isinstance(factory, functools.partial):
        return factory
    return functools.partial(factory)


def check_call(
    key: str, factory: Callable[..., Any], first_argument: object, options: Mapping[str, Any]
) -> None:
    """Refuses a factory that cannot be called as `factory(first_argument, **options)`."""
    bound = as_partial(factory)
    try:
        inspect.signature(bound.func).bind(*bound.args, first_argument, **bound.keywords, **options)
    except TypeError as error:
        raise Refused(f"{key}: {error}.\nGive its arguments as +{key}.NAME=VALUE.") from error


def unset_arguments(factory: Callable[..., Any]) -> set[str]:
    """Returns the arguments that a factory's signature names, and that the user has not given."""
    bound = as_partial(factory)
    return set(inspect.signature(bound.func).parameters) - bound.keywords.keys()


def describe(value: object) -> str:
    """Returns how a message names a wrong value, such as "a list" or "the class Linear"."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return f"a {type(value).__name__}"


def _check_loss(loss: object) -> None:
    if not callable(loss) or isinstance(loss, type):
        raise Refused(
            f"model.loss is {describe(loss)}.\n"
            "Set its _target_ to a class such as torch.nn.MSELoss, "
            "or to a function with +model.loss._partial_=true."
        )
    # A loss module has its reduction as an attribute, and a partial has it among its keywords.
    keywords = getattr(loss, "keywords", {})
    reduction = keywords.get("reduction", getattr(loss, "reduction", None))
    if reduction in ("sum", "none"):
        raise Refused(
            f"model.loss has reduction={reduction}, but a step needs the mean over its batch.\n"
            "Use mean."
        )


def _check_factory(key: str, factory: object, base: type) -> None:
    """Refuses anything but a subclass of `base`, a function, or a partial of either."""
    target = factory
    if isinstance(factory, functools.partial):
        target = factory.func
    is_other_class = inspect.isclass(target) and not issubclass(target, base)
    if not callable(target) or isinstance(target, nn.Module) or is_other_class:
        raise Refused(
            f"{key} is {describe(target)}.\n"
            f"Set {key}._target_ to a subclass of torch's {base.__name__}, "
            "and keep _partial_: true."
        )
