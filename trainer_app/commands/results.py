"""A run's result: reads and writes result.json, and words the closing lines."""

from collections.abc import Mapping
from dataclasses import replace

from trainer_app.commands.job import Job
from trainer_app.config import secrets
from trainer_app.errors import Failed, Refused
from trainer_app.launch.ranks.facts import RunFacts
from trainer_app.plan.lost_nodes import LostNode, added_to
from trainer_app.plan.plan import table
from trainer_app.protocol import signals
from trainer_app.protocol.messages import RunSummary, TrainResult
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs import changes, checkpoints, evaluations, start
from trainer_app.runs.folder import RunFolder

Rows = list[tuple[str, str]]

_MAX_METRICS_ON_ONE_LINE = 4


def already_finished(job: Job, folder: RunFolder) -> Outcome | None:
    """Returns the outcome of a job that has nothing to train or to test, and otherwise None."""
    outcome = already_trained(job, folder)
    if outcome and needs_test(job, folder):
        return None
    return outcome


def already_trained(job: Job, folder: RunFolder) -> Outcome | None:
    """Returns the outcome of a job whose run needs no more training, and otherwise None.

    It refuses a config that changes what a run with a checkpoint trains, or that cannot start.
    """
    if job.config.test and not job.config.trainer.extra.get("enable_checkpointing", True):
        raise Refused(
            "test=true scores a checkpoint, but trainer.enable_checkpointing is false.\n"
            "Leave one of the two out."
        )
    saved_config = folder.read_config()
    result = folder.read("result")
    finished = result.get("status") == "finished"
    if saved_config is not None and (finished or checkpoints.candidates(folder.checkpoints)):
        changes.check(saved_config, job.config, folder.read("plan"), folder.path)
        if (
            finished
            and not changes.is_longer(saved_config, job.config)
            and not start.goes_back(job.config, folder)
        ):
            summary = RunSummary(result["global_step"], result["metrics"])
            return _nothing_to_do(job, summary, folder)
    start.check_checkpoints_exist(job.config, folder)
    if start.nickname(job.config) and not checkpoints.candidates(folder.checkpoints):
        start.by_nickname(job.config, warn=lambda text: None)  # refuses before a job is queued
    return None


def needs_test(job: Job, folder: RunFolder) -> bool:
    """Returns whether test=true asks for scores that a finished run's files do not have yet."""
    if not job.config.test:
        return False
    checkpoint = start.checkpoint_to_test(job.config, folder, warn=lambda text: None)
    scores = folder.read(evaluations.latest_name("test"))
    if scores.get("source") != evaluations.source(job.config, "test", checkpoint):
        return True
    return not scores["metrics"].items() <= folder.read("result").get("metrics", {}).items()


def add_test(
    folder: RunFolder, metrics: Mapping[str, float | None], lost: tuple[LostNode, ...]
) -> None:
    """Adds a test's scores to result.json, and any node that was lost during it to plan.json."""
    result = folder.read("result")
    try:
        if lost:
            plan = folder.read("plan")
            folder.write("plan", plan | {"lost_nodes": added_to(plan, lost)})
        folder.write("result", result | {"metrics": {**result.get("metrics", {}), **metrics}})
    except OSError as error:
        raise Failed(f"cannot write the result to {folder.location()}: {error.strerror}.") from None


def _nothing_to_do(job: Job, summary: RunSummary, folder: RunFolder) -> Outcome:
    text = (
        f"{folder.path} has already finished, at step {summary.step:,}. "
        "Raise trainer.max_steps or trainer.max_epochs to go on."
    )
    if job.lost_nodes:  # it may be this very job that has trained it
        text = f"finished at step {summary.step:,} · {folder.path}"
    rows = [("result", text), *metric_rows(summary.metrics)]
    return Outcome("finished", result=summary, text=table(rows))


def metric_rows(metrics: Mapping[str, float | None]) -> Rows:
    """Returns the row that shows the metrics, or no row if there are none."""
    parts = [f"{name} {value:.6g}" for name, value in metrics.items() if value is not None]
    if not parts:
        return []
    if len(parts) <= _MAX_METRICS_ON_ONE_LINE:
        return [("metrics", " · ".join(parts))]
    return [("metrics", "\n".join(parts))]


def record(
    job: Job, folder: RunFolder, outcome: Outcome, facts: RunFacts, sequel: str | None = None
) -> Outcome:
    """Writes result.json, and returns the outcome with its closing lines and its summary.

    `sequel` is a line for the file's error, which the caller shows by itself.
    """
    result = _latest_result(folder, outcome, facts)
    location = folder.location()
    try:
        error_text = "\n".join(filter(None, [outcome.error, sequel])) or None
        _write_result(job, folder, replace(outcome, error=error_text), result)
    except OSError as error:
        text = outcome.error or f"cannot write the result to {location}: {error.strerror}."
        outcome = replace(outcome, status="failed", error=text)

    rows = _result_rows(outcome, result, str(location))
    can_continue = outcome.status != "finished" and checkpoints.candidates(folder.checkpoints)
    if can_continue and not job.sweep:
        rows.append(("continue", job.command(run_dir=location)))
    return replace(outcome, text=table(rows), result=RunSummary(result.step, dict(result.metrics)))


def _latest_result(folder: RunFolder, outcome: Outcome, facts: RunFacts) -> TrainResult:
    """Returns where the run stands.

    A rank that failed returned no result, so its last reports stand in, or else the job before.
    """
    if isinstance(outcome.result, TrainResult):
        return outcome.result
    if facts.step:
        return TrainResult(facts.step, facts.samples, facts.metrics, saved=False)
    earlier = folder.read("result")
    step = earlier.get("global_step", 0)
    samples = earlier.get("samples_seen", 0)
    return TrainResult(step, samples, facts.metrics, saved=False)


def _write_result(job: Job, folder: RunFolder, outcome: Outcome, result: TrainResult) -> None:
    folder.identity()
    if folder.read_config() is None:
        folder.write_config(job.config.raw)
    content = {
        "status": "failed" if outcome.error else outcome.status,
        "global_step": result.step,
        "samples_seen": result.samples,
        "metrics": result.metrics,
        "error": secrets.mask(outcome.error),
    }
    folder.write("result", content)


def _result_rows(outcome: Outcome, result: TrainResult, location: str) -> Rows:
    if outcome.status == "finished":
        text = f"finished at step {result.step:,} · {result.samples:,} samples · {location}"
    elif outcome.status == "stopped":
        reason = "trainer.max_time"
        if outcome.signal:
            reason = signals.name(outcome.signal)
        saved = "saved" if result.saved else "not saved"
        text = f"stopped by {reason} at step {result.step:,} · {saved} · {location}"
    else:
        return []
    return [("result", text), *metric_rows(result.metrics)]
