"""Checks a recipe's arguments, with messages that name the config key."""

import importlib
import math
from types import ModuleType

from trainer_app.errors import Refused


def check_count(key: str, value: object, least: int = 1) -> None:
    """Refuses a value that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise Refused(f"{key}={value!r} must be a whole number, at least {least}.")


def check_number(key: str, value: object, below: float = math.inf) -> None:
    """Refuses a value that is not a number from 0 up to, and not including, `below`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < below:
        upper_limit = ""
        if below < math.inf:
            upper_limit = f" and below {below:g}"
        raise Refused(f"{key}={value!r} must be a number, at least 0{upper_limit}.")


def check_flag(key: str, value: object) -> None:
    """Refuses a value that is not a bool."""
    if not isinstance(value, bool):
        raise Refused(f"{key}={value!r} must be true or false.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports a module that one of the package's extras installs, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Refused(
            f"This recipe needs {module}, which does not import ({error}).\n"
            f'Install it from the checkout with: pip install ".[{extra}]"'
        ) from error
