"""Hydra takes a launcher only from this package. Every Hydra application imports it, so it imports nothing of ours."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class SweepLauncher(Launcher):
    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.loader = hydra_context.config_loader

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from trainer_app.commands.sweep import Sweep

        assert Sweep.current is not None
        return Sweep.current.launch(
            self.loader, [list(overrides) for overrides in job_overrides], initial_job_idx
        )
