"""command=evaluate and command=predict."""

from dataclasses import asdict, replace
from pathlib import Path

from trainer_app.commands import memory_advice, trained_model
from trainer_app.commands.claim import Claim, claimed
from trainer_app.commands.job import Job
from trainer_app.commands.results import Rows, metric_rows
from trainer_app.config import secrets
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.ranks.preload import preloading
from trainer_app.plan.plan import table
from trainer_app.protocol import signals
from trainer_app.protocol.messages import EvaluateResult, EvaluateTask, PredictResult, PredictTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs import evaluations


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
    checkpoint, job = trained_model.agree_on(agent, job)
    with claimed(agent, job) as claim:
        job = job.in_folder(claim.main_folder.path)
        outcome = score(agent, job, claim, checkpoint)
        _keep_folder_unless_refused(agent, claim, outcome)

        if outcome.status == "stopped":
            return replace(outcome, text=table([_stopped_row(outcome)]))
        return replace(outcome, text=table(score_rows("result", job.config.split, claim, outcome)))


def score(agent: Agent, job: Job, claim: Claim, checkpoint: str, trusted: bool = False) -> Outcome:
    """Has the ranks score a checkpoint on the job's split, and the first agent write the scores."""
    config = job.config
    task = EvaluateTask(str(claim.node_folder.path), checkpoint, trusted)
    outcome = agent.ranks.run(
        load_evaluate_entry(), task, config, agent.console, log_folder=claim.node_folder.logs
    )
    if agent.first and isinstance(outcome.result, EvaluateResult):
        origin = {
            "checkpoint": secrets.mask(checkpoint),
            "command": job.as_typed,
            "source": evaluations.source(config, config.split, Path(checkpoint)),
        }
        try:
            evaluations.record(claim.main_folder, config.split, asdict(outcome.result) | origin)
        except OSError as error:
            where = claim.main_folder.location()
            text = f"cannot write the scores to {where}: {error.strerror}."
            return replace(outcome, status="failed", cause="error", error=text)
    return memory_advice.for_inference(outcome, config.trainer, agent.ranks.layout)


def score_rows(title: str, split: str, claim: Claim, outcome: Outcome) -> Rows:
    """Returns the closing lines for an outcome of `score`, which are none without scores."""
    if not isinstance(outcome.result, EvaluateResult):
        return []
    text = f"{outcome.result.samples:,} samples"
    if outcome.status == "finished":
        text += f" · {claim.main_folder.location() / evaluations.latest_name(split)}.json"
    return [(title, text), *metric_rows(outcome.metrics)]


def predict(agent: Agent, job: Job) -> Outcome:
    """Does one agent's part of writing a checkpoint's predictions."""
    checkpoint, job = trained_model.agree_on(agent, job)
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
        return memory_advice.for_inference(outcome, job.config.trainer, agent.ranks.layout)


def _stopped_row(outcome: Outcome) -> tuple[str, str]:
    return "result", f"stopped by {signals.name(outcome.signal)}"


def _keep_folder_unless_refused(agent: Agent, claim: Claim, outcome: Outcome) -> None:
    claim.unused = outcome.status == "refused"
    if agent.first and not claim.unused:
        claim.main_folder.identity()  # marks the folder as ours
