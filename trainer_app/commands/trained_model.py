"""Finds the checkpoint to evaluate, predict with or export, and the config that goes with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_app.commands.job import Job
from trainer_app.commands.starting_point import given_checkpoint
from trainer_app.config import saved
from trainer_app.errors import Refused
from trainer_app.launch.agent import Agent
from trainer_app.protocol.console import Console
from trainer_app.runs import checkpoints, exports, start
from trainer_app.runs.folder import RunFolder


@dataclass(frozen=True)
class _Model:
    """A checkpoint, and the config to use it with."""

    checkpoint: str
    config: dict[str, Any]


def agree_on(agent: Agent, job: Job) -> tuple[str, Job]:
    """Returns the checkpoint that node 0 has found, and the job with that model's config."""
    model = agent.rounds.share(
        "the checkpoint", lambda: _find_model(job, agent.console), as_type=_Model
    )
    raw = model.config
    if "data.path" in job.overridden:  # it may differ between nodes
        raw = saved.with_path(raw, raw["data"]["path"], job.config.data.path)
    return model.checkpoint, job.with_config(**raw | {"run_dir": job.config.run_dir})


def _find_model(job: Job, console: Console) -> _Model:
    """Returns the checkpoint, with the config of the run in run_dir or of the one that wrote it.

    The config never comes from inside the checkpoint, because it names code to run.
    """
    config = job.config
    checkpoint = given_checkpoint(config, console) or _newest_checkpoint(job, console)
    candidates = []
    if config.run_dir:
        candidates.append(RunFolder(Path(config.run_dir).expanduser()))
    if source_run := run_that_holds(Path(checkpoint)):
        candidates.append(source_run)
    if config.command == "export":  # Its run_dir only says where the files go.
        candidates.reverse()
    runs = (folder for folder in candidates if folder.read("plan"))
    saved_config = next((folder.read_config() for folder in runs), None)
    if not saved_config:
        return _Model(checkpoint, config.raw)
    return _Model(checkpoint, job.adopt(saved_config))


def _newest_checkpoint(job: Job, console: Console) -> str:
    config = job.config
    if not config.run_dir:
        raise Refused(f"command={config.command} needs weights.\nGive run_dir, or ckpt_path.")
    folder = RunFolder(Path(config.run_dir).expanduser())
    folder.check()
    newest = start.newest(folder, console.warn)
    if not newest:
        raise Refused(
            f"run_dir={config.run_dir} holds no checkpoint.\n"
            "Give the folder of a run, or ckpt_path."
        )
    return str(newest)


def run_that_holds(checkpoint: Path) -> RunFolder | None:
    """Returns the run folder that a checkpoint lies in, in any of the places for one."""
    parent = checkpoint.resolve().parent
    if parent.name == exports.FOLDER:
        return RunFolder(parent.parent)
    if parent.name.startswith(checkpoints.SET_ASIDE) or parent.name == "ModelCheckpoint":
        parent = parent.parent
    if parent.name != "checkpoints":
        return None
    return RunFolder(parent.parent)
