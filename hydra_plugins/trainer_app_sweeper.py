"""The sweeper that stands in for Hydra's basic one, which composes every job before it starts any.

Every Hydra application imports this package, so this module imports nothing of trainer_app until
it is used.
"""

from collections.abc import Mapping
from typing import Any

from hydra.plugins.sweeper import Sweeper


class GridSweeper(Sweeper):
    """Hands a grid to the current `Sweep`. It takes the arguments of Hydra's basic sweeper."""

    def __init__(self, max_batch_size: int | None, params: Mapping[str, str] | None = None) -> None:
        self.max_batch_size = max_batch_size
        self.params = params or {}

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        """Keeps Hydra's config loader. Hydra calls this before `sweep`."""
        self.loader = hydra_context.config_loader

    def sweep(self, arguments: list[str]) -> None:
        """Runs the grid of `hydra.sweeper.params` and of the command line, which comes later."""
        from trainer_app.commands.sweep import Sweep

        assert Sweep.current is not None
        from_config = [f"{key}={value}" for key, value in self.params.items()]
        Sweep.current.run_grid(self.loader, from_config + arguments, self.max_batch_size)
