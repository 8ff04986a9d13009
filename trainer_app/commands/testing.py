"""test=true: scores the test split once a run has finished."""

import os
from dataclasses import dataclass, replace

from trainer_app.commands import inference, results
from trainer_app.commands.claim import Claim
from trainer_app.commands.job import Job
from trainer_app.launch.agent import Agent
from trainer_app.plan.plan import table
from trainer_app.protocol.console import Console
from trainer_app.protocol.messages import RunSummary, TrainResult
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.runs import checkpoints, start
from trainer_app.runs.folder import RunFolder


@dataclass(frozen=True)
class _Checkpoint:
    path: str
    trusted: bool


def after_training(
    agent: Agent, job: Job, claim: Claim, trained: Outcome, process_id: str
) -> Outcome:
    """Returns the outcome of a finished run with its test scores added. Every agent calls it.

    result.json has been written by now, so the run stays finished whatever becomes of the test.
    """
    folder = claim.main_folder
    try:
        checkpoint = agent.rounds.share(
            "the checkpoint to test",
            lambda: _checkpoint_to_test(job, folder, trained, process_id, agent.console),
            as_type=_Checkpoint | None,
        )
        if checkpoint is None:
            return trained
        test_job = job.with_config(split="test").in_folder(folder.path)
        tested = inference.score(agent, test_job, claim, checkpoint.path, checkpoint.trusted)
        if agent.first and tested.status == "finished":
            results.add_test(folder, tested.metrics, job.lost_nodes)
    except Ended as ended:
        tested = ended.outcome

    assert isinstance(trained.result, TrainResult | RunSummary)
    summary = RunSummary(trained.result.step, {**trained.metrics, **tested.metrics})
    if tested.status == "finished":
        rows = inference.score_rows("test", "test", claim, tested)
        text = f"{trained.text}\n{table(rows)}"
        return replace(trained, result=summary, text=text)

    rows = [("test", "no scores yet")]
    if not job.sweep and tested.status != "refused":
        rows.append(("continue", job.command(run_dir=folder.location())))
    outcome = replace(tested, result=summary, text=f"{trained.text}\n{table(rows)}")
    if outcome.status == "refused":  # which would say that nothing has been done
        return replace(outcome, status="failed", cause="error")
    return outcome


def _checkpoint_to_test(
    job: Job, folder: RunFolder, trained: Outcome, process_id: str, console: Console
) -> _Checkpoint | None:
    """Returns None if the result could not be written, or if it has these scores already."""
    config = job.config
    if trained.status != "finished" or not results.needs_test(job, folder):
        return None
    path = start.checkpoint_to_test(config, folder, console.warn)
    if config.checkpoint.monitor and path.name != checkpoints.BEST:
        console.warn(
            f"no checkpoint was the best by checkpoint.monitor={config.checkpoint.monitor}, "
            "so the last one is tested."
        )
    job_id = start.job_identity(folder, os.environ, process_id)
    shown_path = folder.location() / "checkpoints" / path.name
    return _Checkpoint(str(shown_path), start.was_saved_by(job_id, path, folder))
