"""Sweeps: one folder per job, every job run whatever the others do, and a table at the end.

`Sweep.run_grid` stands in for Hydra's basic sweeper. Any other sweeper hands its jobs to `Sweep.launch`, which
stands in for Hydra's basic and submitit launchers.
"""

import math
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, cast

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override

from trainer_app.commands import dispatch, grid, plan
from trainer_app.commands.claim import unwritable
from trainer_app.commands.job import Job
from trainer_app.commands.sweep_jobs import SweepJobs
from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.errors import Failed, Refused
from trainer_app.plan.batch import count
from trainer_app.plan.topology import detect
from trainer_app.protocol.console import Console, Quiet
from trainer_app.protocol.messages import JobSubmitted, RunSummary
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.runs import naming
from trainer_app.runs.folder import RunFolder, remove

FOREIGN_LAUNCHER = (
    "this Hydra launcher cannot start ranks.\n"
    "Leave hydra/launcher out, or use launcher=slurm, submitit_slurm or submitit_local."
)
_LAUNCHER = "hydra_plugins.trainer_app_launcher.SweepLauncher"
_SWEEPER = "hydra_plugins.trainer_app_sweeper.GridSweeper"
_ADOPTED = {
    "BasicLauncher": "basic",
    "SlurmLauncher": "submitit_slurm",
    "LocalLauncher": "submitit_local",
}


class Adopt(Callback):
    """Runs before Hydra makes its launcher and its folder."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        hydra, target = config.hydra, str(config.hydra.launcher._target_)
        known = target.startswith(("hydra._internal.", "hydra_plugins.hydra_submitit_launcher."))
        # Hydra writes multirun.yaml before any job is checked. A sweep that is refused must leave nothing.
        Sweep.current = sweep = Sweep(
            config, _ADOPTED.get(target.rpartition(".")[2]) if known else None, hydra.sweep.dir
        )
        with flag_override(hydra, ["readonly", "struct"], False):
            if sweep.launcher:
                sweep.settings = cast(dict[str, Any], OmegaConf.to_container(hydra.launcher))
                hydra.sweep.dir, hydra.launcher = sweep.scratch.name, {"_target_": _LAUNCHER}
            if hydra.sweeper._target_.endswith(".BasicSweeper"):
                hydra.sweeper._target_ = _SWEEPER


@dataclass
class Sweep:
    master: DictConfig
    launcher: str | None  # None for one that is not Hydra's basic or submitit one
    stated_folder: str
    settings: dict[str, Any] = field(default_factory=dict)
    scratch: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)
    folder: Path | None = None
    made: list[Path] = field(default_factory=list)
    console: Console = field(default_factory=Console)
    rows: dict[str, tuple[Job, Outcome]] = field(default_factory=dict)
    _jobs: SweepJobs | None = None

    current: ClassVar["Sweep | None"] = None
    typed: ClassVar[str] = ""  # the command line, before any value was quoted for Hydra

    @property
    def _is_grid(self) -> bool:
        return bool(self.master.hydra.sweeper._target_ == _SWEEPER)

    def _open(self, config: Config, first_node: bool) -> None:
        """With no folder stated, other nodes learn each job's from node 0."""
        stated = config.run_dir or (self.stated_folder if self.stated_folder != "." else None)
        self.folder = Path(stated).expanduser() if stated else None
        try:
            if config.command == "plan":
                self.folder = self.folder or naming.OUTPUTS / naming.safe(config.name) / "DATE"
            elif self.folder and RunFolder(self.folder).read("plan"):
                raise Refused(
                    f"run_dir={stated} is one run's folder.\nWith -m, give the folder above the jobs'."
                )
            elif first_node and self.folder:
                self.made = naming.make(self.folder)
            elif first_node and config.command not in ("verify", "doctor"):
                self.folder, self.made = naming.new_folder(config.name, sys.argv[1:], os.environ)
        except OSError as error:
            raise unwritable(error) from None

    def _placed(self, name: str, job: Job) -> Job:
        if self.folder is None:
            return replace(job, sweep="sweep")
        folder = self.folder.absolute()
        return replace(
            job.with_config(run_dir=str(self.folder / name)),
            sweep=f"{folder.parent.name}/{folder.name}",
        )

    def run_grid(self, loader: Any, arguments: list[str], batch_size: int | None) -> None:
        """Runs every combination. With `batch_size`, no more than that many are in the queue at once."""
        if self.launcher is None:
            raise Refused(FOREIGN_LAUNCHER)
        if batch_size is not None and batch_size < 1:
            raise Refused(
                f"hydra.sweeper.max_batch_size={batch_size} is not valid.\nIt must be from 1 up, or null."
            )
        combinations = grid.expand(arguments, loader)
        OmegaConf.save(self.master, Path(self.scratch.name, "multirun.yaml"))
        self._run(loader, combinations, 0, batch_size or len(combinations))

    def launch(self, loader: Any, batch: list[list[str]], first: int) -> list[JobReturn]:
        """Runs a sweeper's jobs, numbered from `first`, and returns their objectives."""
        names = self._run(loader, batch, first, len(batch))
        return [
            self._job_return(name, overrides) for name, overrides in zip(names, batch, strict=True)
        ]

    def _run(self, loader: Any, batch: list[list[str]], first: int, at_once: int) -> list[str]:
        """Checks every job before any starts, builds each when its turn comes, and returns their names."""
        if self._jobs is None:
            self._jobs = SweepJobs(
                loader, self.master, self.launcher, self.settings, not self._is_grid
            )
        jobs = self._jobs
        config = jobs.build(batch[0], first).config
        if not self.rows:
            self._announce(config, len(batch), jobs.warnings(batch[0]))
        numbered = list(enumerate(batch, first))
        submitted = set()
        for number, overrides in numbered:
            checked = jobs.check(overrides, number)
            if jobs.is_submitted(checked):
                submitted.add(number)
        if not self.rows:
            self._open(config, not isinstance(self.console, Quiet))
        names = [jobs.name(overrides, self.typed) for overrides in batch]
        for start in range(0, len(batch), at_once):
            queued = {}
            for number, overrides in numbered[start : start + at_once]:
                name = names[number - first]
                if name in self.rows:
                    continue
                if number in submitted:
                    queued[name] = overrides, number
                else:
                    self._run_here(name, jobs.build(overrides, number), jobs)
            if queued:
                self._queue(queued, jobs)
        return names

    def _announce(self, config: Config, jobs: int, warnings: list[str]) -> None:
        if detect(
            config, os.environ
        ).index:  # another node of a sweep that a launcher started everywhere
            self.console = Quiet()
        if self._is_grid and config.format != "json":
            self.console.line(f"a sweep of {count(jobs, 'job')}")
        for warning in warnings:
            self.console.warn(warning)

    def _run_here(self, name: str, job: Job, jobs: SweepJobs) -> None:
        job = self._placed(name, job)
        if job.config.format != "json":
            self.console.line(f"\njob {len(self.rows) + 1}: {name}")
        if self.launcher == "submitit_slurm":  # only a plan comes here
            outcome = plan.run(
                job, dispatch.check(job, self.console), self.console, jobs.parameters
            )
        else:
            outcome = dispatch.execute(job, Console())
        self.rows[name] = job, outcome
        _heed_signals([outcome])

    def _queue(self, queued: dict[str, tuple[list[str], int]], jobs: SweepJobs) -> None:
        from trainer_app.commands import queue

        taken: dict[str, Job] = {}

        def valid() -> Iterator[Job]:
            for name, (overrides, number) in queued.items():
                job = self._placed(name, jobs.build(overrides, number))
                try:
                    dispatch.check(job, self.console)
                except Failed as error:
                    self.rows[name] = job, Outcome.of(error)
                    self.console.conclude(self.rows[name][1])
                    continue
                taken[name] = job
                yield job

        outcomes = queue.run(valid(), self.console, dispatch.in_queue, jobs.parameters)
        self.rows |= {
            name: (job, outcome)
            for (name, job), outcome in zip(taken.items(), outcomes, strict=True)
        }
        _heed_signals(outcomes)

    def _job_return(self, name: str, overrides: list[str]) -> JobReturn:
        job, outcome = self.rows[name]
        value = objective(job, outcome)
        result = JobReturn(overrides=overrides, status=JobStatus.COMPLETED)
        result.return_value = value
        # Sweepers end at the first job that is marked as failed, so Optuna gets the worst value for it instead.
        if value is not None:
            return result
        direction = self.master.hydra.sweeper.get("direction")
        worst = {"minimize": math.inf, "maximize": -math.inf}.get(
            getattr(direction, "name", direction)
        )
        name, metrics = job.config.objective or "val/loss", outcome.metrics
        if worst and (outcome.error or name in metrics or job.config.command == "plan"):
            result.return_value = worst
        else:
            logged = (
                f"Name one that is: {', '.join(metrics)}." if metrics else "Log it in the model."
            )
            why = outcome.error or f"objective={name} is not logged.\n{logged}"
            result.status, result.return_value = JobStatus.FAILED, Failed(why)
        return result

    def conclude(self) -> int:
        """Shows the table, keeps what the sweeper wrote, and gives the exit status."""
        outcomes = [outcome for _, outcome in self.rows.values()]
        ran = [outcome for outcome in outcomes if outcome.status != "refused"]
        command = next((job.config.command for job, _ in self.rows.values()), "plan")
        if self.made and not any(path.is_dir() for path in self.made[0].iterdir()):
            remove(self.made)
        elif ran and self.folder and command == "train" and not isinstance(self.console, Quiet):
            for file in Path(self.scratch.name).glob("*.yaml"):
                (self.folder / file.name).write_text(secrets.mask(file.read_text("utf-8")), "utf-8")
        self.scratch.cleanup()
        if command != "plan":
            self.console.line("\n" + self._table())
        return 0 if not any(outcome.error for outcome in outcomes) else 1 if ran else 2

    def _table(self) -> str:
        name = next(iter(self.rows.values()))[0].config.objective or "val/loss"
        lines = [["job", "status", "step", name]]
        for folder, (job, outcome) in self.rows.items():
            value, status = (
                objective(job, outcome),
                "submitted" if outcome.result == JobSubmitted() else outcome.status,
            )
            lines.append(
                [
                    folder,
                    status,
                    str(outcome.result.step) if isinstance(outcome.result, RunSummary) else "-",
                    "-" if value is None else f"{value:.6g}",
                ]
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        kept = self.folder is not None and self.folder.exists()
        return "\n".join(
            table + [f"in {self.folder}; give that as run_dir to continue or to report"] * kept
        )


def _heed_signals(outcomes: list[Outcome]) -> None:
    if signal := max((outcome.signal for outcome in outcomes), default=0):
        raise Ended(Outcome("stopped", signal=signal))


def objective(job: Job, outcome: Outcome) -> float | None:
    value: float | None = outcome.metrics.get(job.config.objective or "val/loss")
    return None if outcome.error else value
