"""Turns the overrides of a sweep's job into its name, its config and its request to Slurm."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from trainer_app.commands.job import Job, key_of, split
from trainer_app.config import saved, verbatim
from trainer_app.config.schema import Config
from trainer_app.config.variants import Variants
from trainer_app.errors import Refused
from trainer_app.launch.slurm import options
from trainer_app.runs import naming

HydraLauncherName = Literal["basic", "submitit_slurm", "submitit_local"]
# The `launcher.kind` that each of Hydra's submitit launchers stands for.
_LAUNCHER_KINDS = {"submitit_slurm": "slurm", "submitit_local": "local"}


@dataclass(frozen=True)
class HydraLauncher:
    """The launcher that `hydra/launcher` chose, and the unresolved keys under `hydra.launcher`."""

    name: HydraLauncherName
    settings: dict[str, Any]

    @property
    def uses_submitit(self) -> bool:
        """Whether it is one of Hydra's submitit launchers."""
        return self.name in _LAUNCHER_KINDS


@dataclass(frozen=True)
class JobSpec:
    """A job as a sweeper asks for it: its number in the sweep, and its overrides."""

    number: int
    overrides: list[str]


class SweepJobs:
    """Names, checks and builds the jobs of one sweep.

    Args:
        loader: Hydra's config loader.
        master: The config that Hydra composed for the sweep as a whole.
        launcher: The Hydra launcher that the user chose.
        command_line: The command line as it was typed.
        arguments: Its arguments, with the quotes that Hydra needs.
        needs_objective: Whether the sweeper chooses later jobs by the results of earlier ones.
    """

    def __init__(
        self,
        loader: Any,
        master: DictConfig,
        launcher: HydraLauncher,
        command_line: str,
        arguments: list[str],
        needs_objective: bool,
    ) -> None:
        self._master = master
        self._launcher = launcher
        self._command_line = command_line
        self._arguments = arguments
        self._needs_objective = needs_objective
        self._variants = Variants(loader, master)
        self._first_layout: tuple[int, object] | None = None

        # These stay unresolved: an override may interpolate a swept key, which only the jobs have.
        typed = cast(dict[str, list[str]], OmegaConf.to_container(master.hydra.overrides))
        task_overrides = OverridesParser.create().parse_overrides(typed["task"])
        self._fixed_keys = {
            override.key_or_group for override in task_overrides if not override.is_sweep_override()
        }
        self._typed_settings = {
            key_of(override).removeprefix("hydra.launcher.") for override in typed["hydra"]
        }

    def name(self, spec: JobSpec) -> str:
        """Returns the name of a job's folder, which is made of the swept keys and their values."""
        swept = {}
        for override in spec.overrides:
            key = key_of(override)
            if key.partition("@")[0] not in self._fixed_keys:
                value = override.partition("=")[2]
                swept[key] = verbatim.without_added_quotes(value, self._command_line)
        return naming.job_name(swept)

    def warnings(self, spec: JobSpec) -> list[str]:
        """Returns the warnings about the YAML files that a job is composed from."""
        return self._variants.warnings(spec.overrides)

    def build(self, spec: JobSpec) -> Job:
        """Returns a job, with the arguments that would run it alone."""
        config = self._variants.load(spec.overrides, spec.number)
        kind = self._check_launcher(config).launcher.kind
        flags, _ = split(self._arguments)
        job = Job(config, flags + saved.as_typed(spec.overrides, self._arguments))
        if kind == config.launcher.kind:
            return job
        return job.with_config(launcher=config.raw["launcher"] | {"kind": kind})

    def check(self, spec: JobSpec) -> Config:
        """Refuses what `build` would, in less time. The config is fit only for `is_submitted`."""
        return self._check_launcher(self._variants.check(spec.overrides, spec.number))

    def is_submitted(self, config: Config) -> bool:
        """Returns whether a job goes through submitit, and does not run in this process."""
        if config.command == "plan":
            return False
        return self._launcher.uses_submitit or config.launcher.kind == "slurm"

    def parameters(self, config: Config) -> dict[str, Any]:
        """Returns what to ask submitit's executor for."""
        if not self._launcher.uses_submitit:
            return options.from_launcher(config)
        parameters = options.from_hydra(config, self._resolved_settings, self._typed_settings)
        if self._launcher.name == "submitit_local":
            return {"timeout_min": parameters["time"], "stderr_to_stdout": True}
        return parameters

    def _check_launcher(self, config: Config) -> Config:
        """Refuses a job that cannot be launched as asked.

        Returns its config, with the `launcher.kind` that Hydra's launcher stands for.
        """
        if self._launcher.uses_submitit:
            self._check_same_layout(config)
            self._check_only_one_launcher(config)
            kind = _LAUNCHER_KINDS[self._launcher.name]
            config = replace(config, launcher=replace(config.launcher, kind=kind))
        if self._launcher.uses_submitit or self.is_submitted(config):
            self.parameters(config)  # This refuses resources that contradict the config.
        if self._needs_objective and config.launcher.kind == "slurm" and not config.launcher.wait:
            raise Refused(
                "this sweeper needs each job's objective, but launcher.wait=false.\nLeave that out."
            )
        return config

    def _check_same_layout(self, config: Config) -> None:
        layout = (config.trainer.num_nodes or 1, config.trainer.devices or 1)
        if self._first_layout is None:
            self._first_layout = layout
        if layout != self._first_layout:
            raise Refused(
                f"hydra/launcher={self._launcher.name} holds one set of resources, "
                "but the jobs differ in trainer.devices or trainer.num_nodes.\n"
                "Use launcher=slurm, which asks for each job's own."
            )

    def _check_only_one_launcher(self, config: Config) -> None:
        if config.launcher.kind != "auto":
            raise Refused(
                f"launcher={config.launcher.kind} and hydra/launcher={self._launcher.name} "
                "are both set.\nUse one."
            )

    @functools.cached_property
    def _resolved_settings(self) -> dict[str, Any]:
        """The settings of Hydra's launcher, less those that follow from each job."""
        settings = dict(self._launcher.settings)
        settings.pop("submitit_folder", None)
        if "name" not in self._typed_settings:
            settings.pop("name", None)
        node = OmegaConf.create(settings, parent=self._master)
        resolved = cast(dict[str, Any], OmegaConf.to_container(node, resolve=True))
        return {"signal_delay_s": 120} | resolved
