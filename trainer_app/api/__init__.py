"""`trainer_app.run`: the command line's twin for scripts and notebooks."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

from trainer_app.api.result import Result, RunError
from trainer_app.errors import NOT_ON_WINDOWS

__all__ = ["Result", "RunError", "run"]


def run(
    *overrides: str, model: Any = None, data: Any = None, callbacks: Iterable[Any] = ()
) -> Result:
    """Does what `python -m trainer_app OVERRIDES` does, and returns how that ended.

    One rank runs in this process, and several are spawned. An interrupt saves and stops the run.

    Args:
        overrides: The command line's arguments, one per string, such as "trainer.devices=2".
        model: A LightningModule, in place of the config's. It ends up with the trained weights.
        data: A LightningDataModule, a DataLoader or a Dataset, in place of the config's. For
            several splits, give a dict such as {"train": ..., "val": ...}.
        callbacks: Lightning callbacks, in addition to the config's.

    Raises:
        RunError: Where the command would exit with 1 or 2.
    """
    if sys.platform == "win32":
        raise RunError(NOT_ON_WINDOWS, exit_status=2)
    with warnings.catch_warnings():  # importing Lightning adds a filter
        from trainer_app.api import call  # late, since it imports torch and needs POSIX

    return call.run(overrides, model, data, callbacks)
