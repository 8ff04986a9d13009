"""Runs a sweep: one folder per job, every job whatever the others do, and a table at the end.

With `-m`, Hydra first calls `Adopt`, which makes the `Sweep` and puts the two plugins of
hydra_plugins/ in the place of Hydra's. `Sweep.run_grid` then stands in for Hydra's basic sweeper.
Any other sweeper hands its jobs to `Sweep.launch`, which stands in for Hydra's basic and submitit
launchers.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.utils import JobReturn
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override

from trainer_app.commands import dispatch, grid, plan, sweep_results
from trainer_app.commands.job import Job
from trainer_app.commands.sweep_folder import SweepFolder
from trainer_app.commands.sweep_jobs import HydraLauncher, HydraLauncherName, JobSpec, SweepJobs
from trainer_app.commands.sweep_results import JobResult
from trainer_app.compat.hydra import BASIC_LAUNCHER, BASIC_SWEEPER
from trainer_app.config.composed import as_written
from trainer_app.config.schema import Config
from trainer_app.errors import Failed, Refused
from trainer_app.phrases import count
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.plan.topology import detect
from trainer_app.protocol.console import Console, QuietConsole
from trainer_app.protocol.outcome import Ended, Outcome

FOREIGN_LAUNCHER = (
    "this Hydra launcher cannot start ranks.\n"
    "Leave hydra/launcher out, or use launcher=slurm, submitit_slurm or submitit_local."
)
_LAUNCHER_PLUGIN = "hydra_plugins.trainer_app_launcher.SweepLauncher"
_SWEEPER_PLUGIN = "hydra_plugins.trainer_app_sweeper.GridSweeper"
_SUBMITIT_PLUGIN = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
_SUPPORTED_LAUNCHERS: dict[str, HydraLauncherName] = {
    BASIC_LAUNCHER: "basic",
    f"{_SUBMITIT_PLUGIN}.SlurmLauncher": "submitit_slurm",
    f"{_SUBMITIT_PLUGIN}.LocalLauncher": "submitit_local",
}


class Adopt(Callback):
    """Takes a sweep over from Hydra, before Hydra makes its launcher and its folder."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Makes the `Sweep`, and points Hydra's config at the plugins that lead to it."""
        hydra = config.hydra
        launcher = _supported_launcher(hydra.launcher)
        is_grid = hydra.sweeper["_target_"] in (BASIC_SWEEPER, _SWEEPER_PLUGIN)
        sweep = Sweep(config, launcher, hydra.sweep.dir, is_grid)
        Sweep.current = sweep

        with flag_override(hydra, ["readonly", "struct"], False):
            if launcher is not None:
                hydra.launcher = {"_target_": _LAUNCHER_PLUGIN}
                hydra.sweep.dir = str(sweep.scratch_folder)
            if is_grid:
                hydra.sweeper["_target_"] = _SWEEPER_PLUGIN


def _supported_launcher(node: DictConfig) -> HydraLauncher | None:
    """Returns the launcher in `hydra.launcher`, or None if `Sweep` cannot stand in for it."""
    name = _SUPPORTED_LAUNCHERS.get(str(node["_target_"]))
    if name is None:
        return None
    return HydraLauncher(name, settings=as_written(node))


class Sweep:
    """Runs the jobs of one sweep, in as many batches as its sweeper gives, and keeps their results.

    The first batch decides the sweep's folder, and whether this node prints.

    Args:
        master: The config that Hydra composed for the sweep as a whole.
        launcher: The Hydra launcher that the user chose, or None if it is not supported.
        hydra_sweep_dir: `hydra.sweep.dir`, as the user set it.
        is_grid: Whether the sweeper is Hydra's basic one.
    """

    # Hydra makes the callback and the plugins itself, so they can only meet through the class.
    current: ClassVar["Sweep | None"] = None
    typed: ClassVar[str] = ""  # The command line, before any value was quoted for Hydra.
    arguments: ClassVar[list[str]] = []  # Its arguments, quoted, and before `saved.deferred`.

    def __init__(
        self,
        master: DictConfig,
        launcher: HydraLauncher | None,
        hydra_sweep_dir: str,
        is_grid: bool,
    ) -> None:
        self._master = master
        self._launcher = launcher
        self._hydra_sweep_dir = hydra_sweep_dir
        self._is_grid = is_grid
        self._scratch = tempfile.TemporaryDirectory()
        self._console = Console()
        self._is_first_node = True
        self._lost_nodes: tuple[LostNode, ...] = ()  # by the jobs so far
        self._folder = SweepFolder()
        self._jobs: SweepJobs | None = None
        self._results: dict[str, JobResult] = {}

    @property
    def scratch_folder(self) -> Path:
        """The temporary folder in which Hydra's sweeper writes its files.

        It writes multirun.yaml before any job is checked, and a refused sweep must leave nothing.
        """
        return Path(self._scratch.name)

    @property
    def _direction(self) -> object:
        """The sweeper's "minimize" or "maximize", if it has one."""
        direction = self._master.hydra.sweeper.get("direction")
        return getattr(direction, "name", direction)  # Optuna's is an enum.

    def run_grid(self, loader: Any, arguments: list[str], batch_size: int | None) -> None:
        """Runs every combination, with no more than `batch_size` jobs in the queue at once."""
        jobs = self._get_jobs(loader)
        if batch_size is not None and batch_size < 1:
            raise Refused(
                f"hydra.sweeper.max_batch_size={batch_size} is not valid.\n"
                "It must be from 1 up, or null."
            )
        combinations = grid.expand(arguments, loader)
        OmegaConf.save(self._master, self.scratch_folder / "multirun.yaml")
        specs = [JobSpec(number, overrides) for number, overrides in enumerate(combinations)]
        self._run_batch(jobs, specs, max_queued=batch_size or len(specs))

    def launch(self, loader: Any, batch: list[list[str]], first_number: int) -> list[JobReturn]:
        """Runs a sweeper's jobs, given as their overrides, and returns their objectives."""
        jobs = self._get_jobs(loader)
        specs = [JobSpec(number, overrides) for number, overrides in enumerate(batch, first_number)]
        self._run_batch(jobs, specs, max_queued=len(specs))

        returns = []
        for spec in specs:
            result = self._results[jobs.name(spec)]
            returns.append(sweep_results.job_return(result, spec.overrides, self._direction))
        return returns

    def conclude(self) -> int:
        """Keeps what the sweeper wrote, shows the table, and returns the exit status."""
        results = list(self._results.values())
        command = None
        if results:
            command = results[0].job.config.command
        any_job_ran = not all(result.was_refused for result in results)

        if self._folder.is_unused():
            self._folder.remove()
        elif any_job_ran and command == "train" and self._is_first_node:
            self._folder.keep_sweeper_files(self.scratch_folder)
        self._scratch.cleanup()

        if results and command != "plan":
            self._show_table()
        return sweep_results.exit_status(results)

    def _get_jobs(self, loader: Any) -> SweepJobs:
        """Returns the builder of jobs. It needs Hydra's loader, which only the plugins get."""
        if self._launcher is None:
            raise Refused(FOREIGN_LAUNCHER)
        if self._jobs is None:
            self._jobs = SweepJobs(
                loader,
                self._master,
                self._launcher,
                self.typed,
                self.arguments,
                needs_objective=not self._is_grid,
            )
        return self._jobs

    def _run_batch(self, jobs: SweepJobs, specs: list[JobSpec], max_queued: int) -> None:
        """Checks every job before any starts, and builds each when its turn comes."""
        is_first_batch = not self._results
        first_config = jobs.build(specs[0]).config
        if is_first_batch:
            self._announce(first_config, len(specs), jobs.warnings(specs[0]))

        numbers_to_submit = set()
        for spec in specs:
            config = jobs.check(spec)
            if jobs.is_submitted(config):
                numbers_to_submit.add(spec.number)

        if is_first_batch:
            self._folder = SweepFolder.prepare(
                first_config, self._hydra_sweep_dir, self._is_first_node
            )
        for start in range(0, len(specs), max_queued):
            self._run_group(jobs, specs[start : start + max_queued], numbers_to_submit)

    def _announce(self, config: Config, num_jobs: int, warnings: list[str]) -> None:
        """Prints the sweep's first lines, or silences it on any node but the first."""
        # A launcher such as srun starts the same sweep on every node.
        self._is_first_node = detect(config, os.environ).index == 0
        if not self._is_first_node:
            self._console = QuietConsole()
        if self._is_grid and config.format != "json":
            self._console.line(f"a sweep of {count(num_jobs, 'job')}")
        for warning in warnings:
            self._console.warn(warning)

    def _run_group(
        self, jobs: SweepJobs, specs: list[JobSpec], numbers_to_submit: set[int]
    ) -> None:
        """Runs the local jobs one after another, and then the submitted ones side by side."""
        to_submit = {}
        for spec in specs:
            name = jobs.name(spec)
            if name in self._results:
                continue  # The sweeper has asked for the same values before.
            if spec.number in numbers_to_submit:
                to_submit[name] = spec
            else:
                self._run_here(jobs, name, spec)
        if to_submit:
            self._submit(jobs, to_submit)

    def _run_here(self, jobs: SweepJobs, name: str, spec: JobSpec) -> None:
        job = replace(self._folder.place(jobs.build(spec), name), lost_nodes=self._lost_nodes)
        if job.config.format != "json":
            self._console.line(f"\njob {len(self._results) + 1}: {name}")
        if self._launcher is not None and self._launcher.name == "submitit_slurm":
            # Only command=plan comes here. It shows the resources of Hydra's launcher.
            topology = dispatch.check(job, self._console)
            outcome = plan.run(job, topology, self._console, jobs.parameters)
        else:
            outcome = dispatch.execute(job, Console())
            self._lost_nodes = outcome.lost
        self._results[name] = JobResult(job, outcome)
        _stop_if_signalled([outcome])

    def _submit(self, jobs: SweepJobs, specs: dict[str, JobSpec]) -> None:
        """Submits jobs, given by name, and waits for them unless the config says not to."""
        from trainer_app.commands import queue

        accepted: dict[str, Job] = {}

        def accepted_jobs() -> Iterator[Job]:
            # The queue takes jobs one by one, and takes no more once a signal has come.
            for name, spec in specs.items():
                job = self._folder.place(jobs.build(spec), name)
                try:
                    dispatch.check(job, self._console)
                except Failed as error:
                    outcome = Outcome.of(error)
                    self._results[name] = JobResult(job, outcome)
                    self._console.conclude(outcome)
                else:
                    accepted[name] = job
                    yield job

        outcomes = queue.run(accepted_jobs(), self._console, dispatch.in_queue, jobs.parameters)
        for name, outcome in zip(accepted, outcomes, strict=True):
            self._results[name] = JobResult(accepted[name], outcome)
        _stop_if_signalled(outcomes)

    def _show_table(self) -> None:
        text = "\n" + sweep_results.format_table(self._results, self._direction)
        path = self._folder.path
        if path is not None and path.exists():
            text += f"\nin {path}; give that as run_dir to continue or to report"
        self._console.line(text)


def _stop_if_signalled(outcomes: list[Outcome]) -> None:
    """Ends the whole sweep if a signal has stopped one of its jobs."""
    signal = max((outcome.signal for outcome in outcomes), default=0)
    if signal:
        raise Ended(Outcome("stopped", signal=signal))
