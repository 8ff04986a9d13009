"""The launcher that stands in for Hydra's basic and submitit launchers.

Hydra takes a launcher only from the package hydra_plugins. Every Hydra application imports that
package, so this module imports nothing of trainer_app until it is used.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class SweepLauncher(Launcher):
    """Hands a sweeper's jobs to the current `Sweep`."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        """Keeps Hydra's config loader. Hydra calls this before `launch`."""
        self.loader = hydra_context.config_loader

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        """Runs a batch of jobs, and returns their objectives."""
        from trainer_app.commands.sweep import Sweep

        assert Sweep.current is not None
        batch = [list(overrides) for overrides in job_overrides]
        return Sweep.current.launch(self.loader, batch, initial_job_idx)
