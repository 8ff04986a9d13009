"""Stands in for Hydra's basic sweeper, which composes every job before it starts one.

Every Hydra application imports this package, so it imports nothing of ours until it is used.
"""

from collections.abc import Mapping
from typing import Any

from hydra.plugins.sweeper import Sweeper


class GridSweeper(Sweeper):
    def __init__(self, max_batch_size: int | None, params: Mapping[str, str] | None = None) -> None:
        self.max_batch_size = max_batch_size
        self.params = params or {}

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.loader = hydra_context.config_loader

    def sweep(self, arguments: list[str]) -> None:
        from trainer_app.commands.sweep import Sweep

        assert Sweep.current is not None
        from_config = [f"{key}={value}" for key, value in self.params.items()]
        Sweep.current.run_grid(self.loader, from_config + arguments, self.max_batch_size)
