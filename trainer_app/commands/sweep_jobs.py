"""From the overrides of one job of a sweep to its name, its checked config and its request to Slurm."""

import functools
import sys
from dataclasses import replace
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from trainer_app.commands.job import Job, key_of, split
from trainer_app.config import verbatim
from trainer_app.config.schema import Config
from trainer_app.config.variants import Variants
from trainer_app.errors import Refused
from trainer_app.launch.slurm import options
from trainer_app.runs import naming


class SweepJobs:
    """`launcher` and `settings` are those of Hydra's launcher."""

    def __init__(
        self,
        loader: Any,
        master: DictConfig,
        launcher: str | None,
        settings: dict[str, Any],
        needs_objective: bool,
    ) -> None:
        self.master, self.launcher, self.settings = master, launcher, settings
        self.needs_objective = needs_objective
        self._variants = Variants(loader, master)
        self._layout: Any = None
        # Unresolved: an override may interpolate a swept key, which only the jobs have.
        given = cast(dict[str, list[str]], OmegaConf.to_container(master.hydra.overrides))
        typed = OverridesParser.create().parse_overrides(given["task"])
        self._fixed = {each.key_or_group for each in typed if not each.is_sweep_override()}
        self._typed_settings = {
            key_of(each).removeprefix("hydra.launcher.") for each in given["hydra"]
        }

    def name(self, overrides: list[str], typed: str) -> str:
        """The job's folder, after the swept keys. `typed` is the command line."""
        swept = {
            key_of(override): verbatim.without_added_quotes(override.partition("=")[2], typed)
            for override in overrides
            if key_of(override).partition("@")[0] not in self._fixed
        }
        return naming.job_name(swept)

    def warnings(self, overrides: list[str]) -> list[str]:
        return self._variants.warnings(overrides)

    def build(self, overrides: list[str], number: int) -> Job:
        job = Job(self._variants.load(overrides, number), split(sys.argv[1:])[0] + overrides)
        kind = self._checked(job.config).launcher.kind
        if kind != job.config.launcher.kind:
            return job.with_config(launcher=job.config.raw["launcher"] | {"kind": kind})
        return job

    def check(self, overrides: list[str], number: int) -> Config:
        """Refuses what `build` would, in less time. The config is fit only for `is_submitted`."""
        return self._checked(self._variants.check(overrides, number))

    def is_submitted(self, config: Config) -> bool:
        return config.command != "plan" and (
            self.launcher != "basic" or config.launcher.kind == "slurm"
        )

    def _checked(self, config: Config) -> Config:
        """The config, with the launcher that Hydra's launcher stands for."""
        if self.launcher != "basic":
            self._check_one_layout(config)
            kind = "slurm" if self.launcher == "submitit_slurm" else "local"
            config = replace(config, launcher=replace(config.launcher, kind=kind))
        if self.launcher != "basic" or self.is_submitted(config):
            self.parameters(config)
        if self.needs_objective and config.launcher.kind == "slurm" and not config.launcher.wait:
            raise Refused(
                "this sweeper needs each job's objective, but launcher.wait=false.\nLeave that out."
            )
        return config

    def _check_one_layout(self, config: Config) -> None:
        layout = config.trainer.num_nodes or 1, config.trainer.devices or 1
        self._layout = self._layout or layout
        if layout != self._layout:
            raise Refused(
                f"hydra/launcher={self.launcher} holds one set of resources, but the jobs differ in "
                "trainer.devices or trainer.num_nodes.\nUse launcher=slurm, which asks for each job's own."
            )
        if config.launcher.kind != "auto":
            raise Refused(
                f"launcher={config.launcher.kind} and hydra/launcher={self.launcher} are both set.\nUse one."
            )

    @functools.cached_property
    def _resolved_settings(self) -> dict[str, Any]:
        settings = {
            name: value
            for name, value in self.settings.items()
            if name != "submitit_folder" and (name != "name" or name in self._typed_settings)
        }
        resolved = OmegaConf.to_container(
            OmegaConf.create(settings, parent=self.master), resolve=True
        )
        return {"signal_delay_s": 120} | cast(dict[str, Any], resolved)

    def parameters(self, config: Config) -> dict[str, Any]:
        """What to ask submitit's executor for."""
        if self.launcher == "basic":
            return options.from_launcher(config)
        parameters = options.from_hydra(config, self._resolved_settings, self._typed_settings)
        if self.launcher == "submitit_local":
            return {"timeout_min": parameters["time"], "stderr_to_stdout": True}
        return parameters
