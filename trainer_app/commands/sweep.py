"""Sweeps: one folder per job, every job run whatever the others do, and a table at the end.

Hydra's sweeper chooses the jobs. Its basic and submitit launchers hand them to `Sweep.launch`.
"""

import math
import os
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override

from trainer_app.commands import dispatch, plan
from trainer_app.commands.claim import unwritable
from trainer_app.commands.job import Job, key_of, split
from trainer_app.config import compose
from trainer_app.config.schema import Config
from trainer_app.control.console import Console, Quiet
from trainer_app.control.outcome import Ended, Outcome
from trainer_app.errors import Failed, Refused
from trainer_app.launch import resources
from trainer_app.plan.topology import detect
from trainer_app.runs import naming
from trainer_app.runs.folder import RunFolder, remove

_LAUNCHER = "hydra_plugins.trainer_app_launcher.SweepLauncher"
_ADOPTED = {"BasicLauncher": "basic", "SlurmLauncher": "submitit_slurm", "LocalLauncher": "submitit_local"}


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
    layout: Any = None

    current: ClassVar["Sweep | None"] = None

    def _compose(self, loader: Any, overrides: list[str], number: int) -> tuple[str, Job]:
        composed = loader.load_sweep_config(self.master, overrides)
        with flag_override(composed, ["readonly", "struct"], False):
            composed.hydra.job.num = composed.hydra.job.id = number
            HydraConfig.instance().set_config(composed)
            hydra = composed.pop("hydra")
        typed = OverridesParser.create().parse_overrides(list(self.master.hydra.overrides.task))
        fixed = {each.key_or_group for each in typed if not each.is_sweep_override()}
        swept = {key_of(o): o.partition("=")[2] for o in overrides if key_of(o).partition("@")[0] not in fixed}
        job = Job(compose.load(composed, hydra), split(sys.argv[1:])[0] + overrides)
        if self.launcher != "basic":
            self._check_one_layout(job.config)
            kind = "slurm" if self.launcher == "submitit_slurm" else "local"
            job = job.with_config(launcher=job.config.raw["launcher"] | {"kind": kind})
        if job.config.launcher.kind == "slurm" and not (job.config.launcher.wait or self._is_grid):
            raise Refused("this sweeper needs each job's objective, but launcher.wait=false.\nLeave that out.")
        return naming.job_name(swept), job

    @property
    def _is_grid(self) -> bool:
        return bool(self.master.hydra.sweeper._target_.endswith(".BasicSweeper"))

    def _open(self, config: Config, first_node: bool) -> None:
        """With no folder stated, other nodes learn each job's from node 0."""
        stated = config.run_dir or (self.stated_folder if self.stated_folder != "." else None)
        self.folder = Path(stated).expanduser() if stated else None
        try:
            if config.command == "plan":
                self.folder = self.folder or naming.OUTPUTS / naming.safe(config.name) / "DATE"
            elif self.folder and RunFolder(self.folder).read("plan"):
                raise Refused(f"run_dir={stated} is one run's folder.\nWith -m, give the folder above the jobs'.")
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
        return replace(job.with_config(run_dir=str(self.folder / name)), sweep=f"{folder.parent.name}/{folder.name}")

    def launch(self, loader: Any, batch: list[list[str]], first: int) -> list[JobReturn]:
        """Checks every job of the batch before any starts."""
        named = [self._compose(loader, overrides, first + number) for number, overrides in enumerate(batch)]
        if detect(named[0][1].config, os.environ).index:  # another node of a sweep that a launcher started everywhere
            self.console = Quiet()
        if not self.rows:
            self._open(named[0][1].config, not isinstance(self.console, Quiet))
        queued = {}
        for name, job in named:
            if name in self.rows:
                continue
            job = self._placed(name, job)
            submitted = self.launcher != "basic" or job.config.launcher.kind == "slurm"
            if submitted and job.config.command != "plan":
                queued[name] = job
            else:
                self._run_here(name, job)
        self._queue(queued)
        self._heed_signals()
        return [self._job_return(name, overrides) for (name, _), overrides in zip(named, batch, strict=True)]

    def _run_here(self, name: str, job: Job) -> None:
        if job.config.format != "json":
            self.console.line(f"\njob {len(self.rows) + 1}: {name}")
        if self.launcher == "submitit_slurm":  # only a plan comes here
            self.rows[name] = job, plan.run(job, dispatch.check(job, self.console), self.console, self._parameters)
        else:
            self.rows[name] = job, dispatch.execute(job, Console())
        self._heed_signals()

    def _heed_signals(self) -> None:
        if signal := max((outcome.signal for _, outcome in self.rows.values()), default=0):
            raise Ended(Outcome("stopped", signal=signal))

    def _check_one_layout(self, config: Config) -> None:
        layout = config.trainer.num_nodes or 1, config.trainer.devices or 1
        self.layout = self.layout or layout
        if layout != self.layout:
            raise Refused(
                f"hydra/launcher={self.launcher} holds one set of resources, but the jobs differ in "
                "trainer.devices or trainer.num_nodes.\nUse launcher=slurm, which asks for each job's own."
            )
        if config.launcher.kind != "auto":
            raise Refused(f"launcher={config.launcher.kind} and hydra/launcher={self.launcher} are both set.\nUse one.")
        self._parameters(config)

    def _parameters(self, config: Config) -> dict[str, Any]:
        if self.launcher == "basic":
            return resources.from_launcher(config)
        typed = {key_of(o).removeprefix("hydra.launcher.") for o in self.master.hydra.overrides.hydra}
        settings = {
            name: value
            for name, value in self.settings.items()
            if name != "submitit_folder" and (name != "name" or name in typed)
        }
        resolved = OmegaConf.to_container(OmegaConf.create(settings, parent=self.master), resolve=True)
        parameters = resources.from_hydra(config, {"signal_delay_s": 120} | cast(dict[str, Any], resolved), typed)
        if self.launcher == "submitit_local":
            return {"timeout_min": parameters["time"], "stderr_to_stdout": True}
        return parameters

    def _queue(self, jobs: dict[str, Job]) -> None:
        from trainer_app.commands import queue

        valid = {}
        for name, job in jobs.items():
            try:
                dispatch.check(job, self.console)
                valid[name] = job
            except Failed as error:
                self.rows[name] = job, Outcome.of(error)
                self.console.conclude(self.rows[name][1])
        outcomes = queue.run(list(valid.values()), self.console, dispatch.in_queue, self._parameters)
        self.rows |= {name: (job, outcome) for (name, job), outcome in zip(valid.items(), outcomes, strict=True)}

    def _job_return(self, name: str, overrides: list[str]) -> JobReturn:
        job, outcome = self.rows[name]
        value = objective(job, outcome)
        result = JobReturn(overrides=overrides, status=JobStatus.COMPLETED)
        result.return_value = value
        # Sweepers end at the first job that is marked as failed, so Optuna gets the worst value for it instead.
        if value is not None or self._is_grid:
            return result
        direction = self.master.hydra.sweeper.get("direction")
        worst = {"minimize": math.inf, "maximize": -math.inf}.get(getattr(direction, "name", direction))
        name, metrics = job.config.objective or "val/loss", outcome.value.get("metrics", {})
        if worst and (outcome.error or name in metrics or job.config.command == "plan"):
            result.return_value = worst
        else:
            logged = f"Name one that is: {', '.join(metrics)}." if metrics else "Log it in the model."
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
                (self.folder / file.name).write_bytes(file.read_bytes())
        self.scratch.cleanup()
        if command != "plan":
            self.console.line("\n" + self._table())
        return 0 if not any(outcome.error for outcome in outcomes) else 1 if ran else 2

    def _table(self) -> str:
        name = next(iter(self.rows.values()))[0].config.objective or "val/loss"
        lines = [["job", "status", "step", name]]
        for folder, (job, outcome) in self.rows.items():
            value, status = objective(job, outcome), "submitted" if outcome.value.get("submitted") else outcome.status
            lines.append(
                [folder, status, str(outcome.value.get("step", "-")), "-" if value is None else f"{value:.6g}"]
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        kept = self.folder is not None and self.folder.exists()
        return "\n".join(table + [f"in {self.folder}; give that as run_dir to continue or to report"] * kept)


def objective(job: Job, outcome: Outcome) -> float | None:
    value: float | None = outcome.value.get("metrics", {}).get(job.config.objective or "val/loss")
    return None if outcome.error else value
