"""command=evaluate and command=predict."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trainer_app.commands.claim import Claim, claimed, existing_file
from trainer_app.commands.job import Job
from trainer_app.commands.results import metric_rows
from trainer_app.config import saved
from trainer_app.errors import Refused
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.ranks.preload import preloading
from trainer_app.plan.plan import table
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.messages import EvaluateResult, EvaluateTask, PredictResult, PredictTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs import checkpoints, start
from trainer_app.runs.folder import RunFolder


def load_evaluate_entry() -> EntryFunction:
    """Imports and returns the function that the ranks evaluate with."""
    with preloading():
        from trainer_app.training import inference
    return inference.evaluate


def load_predict_entry() -> EntryFunction:
    """Imports and returns the function that the ranks predict with."""
    with preloading():
        from trainer_app.training import inference
    return inference.predict


def evaluate(agent: Agent, job: Job) -> Outcome:
    """Does one agent's part of scoring a checkpoint. The first agent writes the scores."""
    checkpoint, job = _agree_on_model(agent, job)
    with claimed(agent, job) as claim:
        job = job.in_folder(claim.main_folder.path)
        task = EvaluateTask(str(claim.node_folder.path), checkpoint)
        outcome = agent.ranks.run(
            load_evaluate_entry(),
            task,
            job.config,
            agent.console,
            log_folder=claim.node_folder.logs,
        )
        _keep_folder_unless_refused(agent, claim, outcome)

        if outcome.status == "stopped":
            return replace(outcome, text=table([_stopped_row(outcome)]))
        if agent.first and isinstance(outcome.result, EvaluateResult):
            name = f"evaluate-{job.config.split}"
            claim.main_folder.write(name, asdict(outcome.result))
            text = (
                f"{outcome.result.samples:,} samples · {claim.main_folder.location() / name}.json"
            )
            return replace(outcome, text=table([("result", text), *metric_rows(outcome.metrics)]))
        return outcome


def predict(agent: Agent, job: Job) -> Outcome:
    """Does one agent's part of writing a checkpoint's predictions."""
    checkpoint, job = _agree_on_model(agent, job)
    with claimed(agent, job) as claim:
        job = job.in_folder(claim.main_folder.path)
        folder = claim.node_folder
        task = PredictTask(str(folder.path), checkpoint, shard_folder=str(folder.predictions))
        outcome = agent.ranks.run(
            load_predict_entry(),
            task,
            job.config,
            agent.console,
            log_folder=folder.logs,
            saves=True,
        )
        _keep_folder_unless_refused(agent, claim, outcome)

        if outcome.status == "stopped":
            command = job.command(run_dir=claim.main_folder.location())
            return replace(outcome, text=table([_stopped_row(outcome), ("continue", command)]))
        if isinstance(outcome.result, PredictResult):
            text = f"{claim.main_folder.location()}/predictions"
            if outcome.result.already_done:
                text += f" · {outcome.result.already_done:,} were there already"
            return replace(outcome, text=table([("result", text)]))
        return outcome


def _stopped_row(outcome: Outcome) -> tuple[str, str]:
    return "result", f"stopped by {signals.name(outcome.signal)}"


def _keep_folder_unless_refused(agent: Agent, claim: Claim, outcome: Outcome) -> None:
    claim.unused = outcome.status == "refused"
    if agent.first and not claim.unused:
        claim.main_folder.identity()  # marks the folder as ours


@dataclass(frozen=True)
class _Model:
    """A checkpoint, and the config to use it with."""

    checkpoint: str
    config: dict[str, Any]


def _agree_on_model(agent: Agent, job: Job) -> tuple[str, Job]:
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
    checkpoint = existing_file("ckpt_path", config.ckpt_path) or _newest_checkpoint(job, console)
    candidates = []
    if config.run_dir:
        candidates.append(RunFolder(Path(config.run_dir).expanduser()))
    if source_run := _run_that_holds(Path(checkpoint)):
        candidates.append(source_run)
    runs = (folder for folder in candidates if folder.read("plan"))
    saved_config = next((folder.read_config() for folder in runs), None)
    if not saved_config:
        return _Model(checkpoint, config.raw)
    return _Model(checkpoint, saved.adopt(saved_config, config.raw, job.arguments))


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


def _run_that_holds(checkpoint: Path) -> RunFolder | None:
    """Returns the run folder that a checkpoint lies in, also if it has been set aside."""
    parent = checkpoint.resolve().parent
    if parent.name.startswith(checkpoints.SET_ASIDE):
        parent = parent.parent
    if parent.name != "checkpoints":
        return None
    return RunFolder(parent.parent)
